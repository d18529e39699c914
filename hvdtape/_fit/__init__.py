"""`distribute`, which runs `fit` and `evaluate` on all ranks together, and `verify`."""
