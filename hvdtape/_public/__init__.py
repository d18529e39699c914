"""The public functions. Each finds the current communicators, and hands them down."""
