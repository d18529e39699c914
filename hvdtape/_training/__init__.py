"""The optimizer hook, in three parts: accumulate, reduce, update."""
