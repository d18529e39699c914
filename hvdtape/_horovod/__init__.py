"""Horovod's signatures and conventions, on top of the public functions."""
