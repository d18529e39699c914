"""Divides data between the ranks, and keeps the place in it."""
