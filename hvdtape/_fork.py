"""Keeps hvdtape out of forked children, such as a data loader's workers."""

import os
from collections.abc import Callable

undo_in_child: list[Callable[[], object]] = []
"""Whoever changes the process, by a handler or a hook, lists here how to take that back."""


def _undo_all() -> None:
    while undo_in_child:
        undo_in_child.pop()()


os.register_at_fork(after_in_child=_undo_all)
