"""Carries training on after a crash, a signal or a change of workers."""
