"""The tape and the optimizer hook."""
