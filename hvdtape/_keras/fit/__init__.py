"""Runs the steps of `fit` and `evaluate` on all ranks together."""
