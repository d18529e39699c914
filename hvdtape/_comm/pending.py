"""A collective that has been started."""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")
Next = TypeVar("Next")


class Pending(Generic[Result]):
    """The handle of a started collective. Whatever is computed before `done` overlaps with it."""

    def __init__(
        self, finish: Callable[[], Result], advance: Callable[[], object] = lambda: None
    ) -> None:
        self.done = functools.cache(finish)
        """Waits, and returns the result."""
        self.advance = advance
        """Starts the second message of a collective that has two. `done` does so if this was not
        called."""

    def then(self, decode: Callable[[Result], Next]) -> "Pending[Next]":
        return Pending(lambda: decode(self.done()), self.advance)

    def followed_by(self, start: "Callable[[Result], Pending[Next]]") -> "Pending[Next]":
        second = functools.cache(lambda: start(self.done()))
        return Pending(lambda: second().done(), second)


def finished(result: Result) -> Pending[Result]:
    return Pending(lambda: result)
