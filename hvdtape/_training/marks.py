"""Remembers which gradients need no more reducing, for as long as they exist."""

import weakref
from typing import Any


class _Marks:
    def __init__(self) -> None:
        self._marked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add(self, gradient: Any) -> None:
        if gradient is not None:
            self._marked[id(gradient)] = gradient

    def __contains__(self, gradient: Any) -> bool:
        return id(gradient) in self._marked


reduced = _Marks()
local = _Marks()
"""Gradients of variables that each rank trains alone."""
