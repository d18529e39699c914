"""Makes `fit` and `evaluate` distributed."""
