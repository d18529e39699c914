"""Engines move tensors between the members of a group. They know nothing of training."""
