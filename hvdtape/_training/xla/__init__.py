"""Compiles a step with XLA, around its collectives."""
