"""Runs a step on the ranks and in one process, and compares."""
