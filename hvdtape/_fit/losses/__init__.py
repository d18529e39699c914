"""Makes the ranks' losses stand for that of the combined batch."""
