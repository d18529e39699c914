"""Errors that are both Python's usual kind and the kind that Horovod scripts catch."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

_HOROVOD_STYLE = "hvdtape_horovod_style"


class NotInitializedError(RuntimeError, ValueError):
    # AutoGraph keeps an error's class only if it has this `__init__`.
    __init__ = Exception.__init__


class BadArgumentError(tf.errors.InvalidArgumentError, ValueError):
    pass


def bad_argument(message: str) -> BadArgumentError:
    return BadArgumentError(None, None, message)


@contextlib.contextmanager
def raising_interrupts() -> Iterator[None]:
    """Turns a cancelled native op back into a `KeyboardInterrupt`. The op cannot raise that
    itself."""
    try:
        yield
    except tf.errors.CancelledError as error:
        if "Ctrl-C has ended a wait" in error.message:
            raise KeyboardInterrupt from None
        raise


def use_horovod_style() -> None:
    """In the graph being traced, a mismatch is from now on a `FailedPreconditionError`."""
    if tf.inside_function() and not is_horovod_style():
        tf.compat.v1.add_to_collection(_HOROVOD_STYLE, True)  # Nested graphs inherit collections.


def is_horovod_style() -> bool:
    return tf.inside_function() and bool(tf.compat.v1.get_collection(_HOROVOD_STYLE))
