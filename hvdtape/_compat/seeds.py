"""Has each rank draw its own random numbers, although all were given one seed."""

import contextlib
import secrets
from collections.abc import Iterator

import tensorflow as tf

from hvdtape._compat import private, tf_compat

SEED_STRIDE = 1_000_003
"""The distance between the seeds of two ranks."""


@contextlib.contextmanager
def seeded_by_rank(rank: int) -> Iterator[None]:
    """Gives `tf.random` a different seed on each rank, within a step only. Outside the step the
    seeds stay equal, because the ranks must shuffle their data alike."""
    owner, entry = tf_compat.holder_of_seed()
    seed = own = private.get(owner, entry)
    if rank and seed is not None:
        own = seed + rank * SEED_STRIDE
    # With no graph seed, an op's own seed would give all ranks the same draws.
    elif rank and tf.inside_function():
        own = secrets.randbits(30)
    private.replace(owner, entry, own)
    try:
        yield
    finally:
        if private.get(owner, entry) == own:  # Keep a seed that the step has set itself.
            private.replace(owner, entry, seed)
