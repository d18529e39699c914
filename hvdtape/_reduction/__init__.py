"""Reduces a set of tensors over every group, in buckets, with or without compression."""
