"""Which callbacks run on which rank, what they keep, and our own."""
