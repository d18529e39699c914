"""Settings for property tests, which are seeded so that they never flake."""

from hypothesis import settings

quick = settings(max_examples=80, deadline=None, derandomize=True, database=None)
