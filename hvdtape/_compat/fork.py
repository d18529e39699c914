"""Keeps hvdtape out of forked children, such as a data loader's workers."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

undo_in_child: list[Callable[[], object]] = []
"""Functions that a forked child runs, to remove the handlers and hooks that hvdtape installed."""
_handled: list[int] = []
_forking = threading.local()
_no_fork = threading.RLock()


@contextlib.contextmanager
def handling(number: int, handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handles a signal, but not in a child: a data loader ends its workers by SIGTERM."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            _handled.append(number)
            stack.callback(_handled.remove, number)
            restore = functools.partial(signal.signal, number, signal.signal(number, handler))
            stack.callback(restore)
            undo_in_child.append(restore)
            stack.callback(undo_in_child.remove, restore)
        yield


def holding_off() -> contextlib.AbstractContextManager[object]:
    """Blocks forks while a thread holds a library's lock, which a child would inherit locked."""
    return _no_fork


def _hold_signals() -> None:
    """Blocks signals during a fork. One that reached the child before its handler had been restored
    would be lost."""
    _no_fork.acquire()
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _handled)


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)
    _no_fork.release()


def _undo_all() -> None:
    while undo_in_child:
        undo_in_child.pop()()
    _release_signals()


os.register_at_fork(
    before=_hold_signals, after_in_parent=_release_signals, after_in_child=_undo_all
)
