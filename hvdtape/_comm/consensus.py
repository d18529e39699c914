"""Has all ranks raise together. One that raised alone would leave the others in a collective."""

from collections.abc import Callable

import tensorflow as tf

from hvdtape._compat.types import Json

Exchange = Callable[[str, Json], list[Json]]
"""Takes a name for error messages and this rank's note, and returns every rank's note."""


def run_on_all(
    exchange: Exchange,
    name: str,
    work: Callable[[], Json],
    *expected: type[Exception],
    prefix: str = "",
) -> list[Json]:
    """Runs `work` on each rank, and returns all ranks' results.

    If it raises one of the `expected` errors on any rank, every rank raises the first such error.
    `prefix` goes before the message, with that rank's number in place of `{}`.
    """
    result, failure, cause = None, None, None
    try:
        result = work()
    except expected as error:
        kind = next(place for place, kind in enumerate(expected) if isinstance(error, kind))
        failure, cause = [kind, getattr(error, "message", str(error))], error
    results, failures = zip(*exchange(name, [result, failure]), strict=True)
    for rank, found in enumerate(failures):
        if found:
            error_type, message = expected[found[0]], prefix.format(rank) + found[1]
            is_tensorflows = issubclass(error_type, tf.errors.OpError)
            raise error_type(*[None, None] * is_tensorflows, message) from cause
    return list(results)


def require_same(exchange: Exchange, name: str, value: Json, problem: str) -> None:
    """Raises a `ValueError` on every rank unless all have the same value.

    `problem` is the message, with the list of the ranks' values in place of `{}`.
    """
    values = exchange(name, value)
    if any(other != values[0] for other in values):
        raise ValueError(problem.format(values))
