"""Has each rank draw its own random numbers, although all were given one seed."""

import contextlib
import secrets
from collections.abc import Iterator

import tensorflow as tf

from hvdtape._compat import private, tf_compat

SEED_STRIDE = 1_000_003
"""Between the seeds of two ranks."""


@contextlib.contextmanager
def seeded_by_rank(rank: int) -> Iterator[None]:
    """For `tf.random` in a step. Outside it, the ranks must still shuffle their data alike."""
    owner, entry = tf_compat.holder_of_seed()
    seed = own = private.get(owner, entry)
    if rank and seed is not None:
        own = seed + rank * SEED_STRIDE
    elif rank and tf.inside_function():  # An op may still have a seed of its own.
        own = secrets.randbits(30)
    private.replace(owner, entry, own)
    try:
        yield
    finally:
        if private.get(owner, entry) == own:  # Unless the step has set another.
            private.replace(owner, entry, seed)
