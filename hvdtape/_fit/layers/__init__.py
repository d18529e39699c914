"""Layers that learn from the batches of all ranks."""
