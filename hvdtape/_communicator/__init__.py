"""Communicators: they order, check, count and watch the calls that pass over an engine."""
