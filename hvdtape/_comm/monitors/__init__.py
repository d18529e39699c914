"""Checks that run beside the training: for stalls, drift, late ranks and unequal data."""
