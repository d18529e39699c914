"""Backups, for `fit` and for custom loops."""
