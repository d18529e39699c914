"""`Backup`, for custom loops."""

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
import tensorflow as tf

from hvdtape._comm.job import current
from hvdtape._compat import tf_compat
from hvdtape._compat.numbers import whole_number
from hvdtape._compat.types import Json
from hvdtape._data.feed import Feed
from hvdtape._data.lockstep import in_turns
from hvdtape._data.records import reading_together
from hvdtape._recovery.backups.files import BackupFiles
from hvdtape._recovery.backups.keeper import Keeper
from hvdtape._recovery.backups.loop_data import LoopData
from hvdtape._recovery.backups.loop_state import LoopState
from hvdtape._recovery.backups.storage import BackupError
from hvdtape._training.state.inventory import Kind
from hvdtape._training.state.snapshot import Snapshot, copy_to_host, restore

Element = TypeVar("Element")
_AT_START = "callback.at_start"
"""The key for the state of the loop's objects at the epoch's start, from which its data may
come."""


class Backup:
    """Saves a custom loop, and resumes it after a crash or a SIGTERM as if nothing had happened.

    Every rank makes it, which restores the state from the folder's newest backup. Rank 0 keeps the
    files. They stay when the loop has ended, so a finished script does not train again.

    Args:
        folder: A path, or a URL that `tf.io.gfile` takes. No other job may be writing there.
        *state: Built models, optimizers, metrics, variables, and objects with `get_training_state`
            and `set_training_state`. Pass them in the same order each time.
        every: After how many batches a backup is written. By default, after each epoch.

    Examples:
        >>> steps = tf.Variable(0)
        >>> for count in (1, 3):  # The second turn stands for a new job.
        ...     backup = hvd.Backup("backups", steps)
        ...     for epoch in backup.epochs(count):
        ...         for batch in backup.batches(hvd.shard(range(4))):
        ...             _ = steps.assign_add(1)
        >>> int(steps)
        6
    """

    def __init__(
        self, folder: str | os.PathLike[str], *state: object, every: int | None = None
    ) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise TypeError(f"folder={folder!r} is no path. Pass the folder first, then the state.")
        if current.in_elastic_job():
            raise ValueError(
                "hvd.Backup cannot follow the changes of an elastic job. Use hvd.elastic's states, "
                "or fit with BackupAndRestore."
            )
        self._every = every if every is None else whole_number("every", every)
        self._parts = parts = LoopState(tf.nest.flatten(list(state)))
        self._state, self._data = parts.state, LoopData(parts.state)
        self._keeper = Keeper(parts.state, parts.saved, BackupFiles(os.fspath(folder)), rank=0)
        weakref.finalize(self, self._keeper.close)
        # A *lap* is an epoch, or a pass outside `epochs`. A restart skips those that are done.
        self._epoch = self._lap = self._steps_since_saving = self._loop_began = 0
        self._call: int | None = None
        """How often this lap has called `batches`, or None between two laps."""
        self._breaks: list[int] = []
        """The laps in which the script has left `epochs`."""
        self._at_start = copy_to_host(parts.inventory().of(Kind.CALLBACK))
        self._stored: Json = None
        """The backup's place in the loop, until the loop has reached it."""
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._keeper.close)
            if record := self._keeper.find():
                self._require_fitting(record)
                self._own = self._restore()
                self._stored, self._breaks = record["loop"], record["loop"]["breaks"]
            else:
                self._keeper.claim()
            on_error.pop_all()

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs that are left, of `count` in all."""
        count = whole_number("count", count, 0)
        if self._call is not None:
            raise RuntimeError("backup.epochs is already under way. Its loops cannot be nested.")
        with self._running():
            while self._epoch < count:
                self._epoch += 1
                if not self._skip_lap():
                    with self._in_lap(is_last=self._epoch == count):
                        yield self._epoch - 1
                elif self._lap - 1 in self._breaks:
                    break

    def batches(self, data: Iterable[Element]) -> Iterator[Element]:
        """As `hvd.lockstep(data)`, without the batches that were done before a restart."""
        if tf.inside_function():
            raise RuntimeError("backup.batches is a Python loop. Use it outside the tf.function.")
        with contextlib.ExitStack() as stack:
            if self._call is None:
                stack.enter_context(self._running(is_new_loop=not self._loop_began))
                if self._skip_lap():
                    return
                stack.enter_context(self._in_lap(is_last=True))
            assert self._call is not None
            call, self._call = self._call, self._call + 1
            if not self._stored or call >= self._stored["call"]:
                stack.enter_context(reading_together(data))
                yield from self._pass(call, data)

    def _pass(self, call: int, data: Iterable[Element]) -> Iterator[Element]:
        feeds: list[Feed] = []

        def open_data() -> Iterator[Element]:
            feed, reader = self._data.open(call, data, self._stored and self._stored["data"])
            feeds.append(feed)
            return reader

        def before_turn(proposals: dict[int, int], rows: np.ndarray) -> None:
            # This undoes what the script has repeated on its way here, such as resetting a metric.
            self._arrive()
            if (rows >= 0).any():
                is_due = self._steps_since_saving >= (self._every or np.inf)
                self._keeper.act(proposals, is_due, lambda: self._save(call, feeds[0]))
                self._steps_since_saving += 1
                feeds[0].count(rows)

        try:
            yield from in_turns(
                data, open_data, self._state.workers, self._keeper.propose, before_turn
            )
        except GeneratorExit:
            self._data.end_pass(feeds[0])
            raise
        self._data.end_pass(feeds[0])

    @contextlib.contextmanager
    def _running(self, is_new_loop: bool = True) -> Iterator[None]:
        if is_new_loop:
            self._loop_began = tf_compat.time_of(tf.data.Dataset.range(0))
        with contextlib.closing(self._keeper), self._keeper.handling_sigterm():
            yield
            self._keeper.wait()

    def _skip_lap(self) -> bool:
        """Skips the next lap if it was done before the restart, and returns whether it was."""
        if not self._stored or self._lap >= self._stored["lap"]:
            return False
        self._lap += 1
        if self._lap == self._stored["lap"] and self._stored["call"] is None:
            self._data.restore(self._stored["passes"], self._own, self._loop_began)
            self._arrive()
        return True

    @contextlib.contextmanager
    def _in_lap(self, is_last: bool) -> Iterator[None]:
        self._keeper.claim()
        objects = self._parts.inventory().of(Kind.CALLBACK)
        if self._stored:
            self._data.restore(self._stored["passes"], self._own, self._loop_began)
            restore(objects, self._own[_AT_START])
        self._call, self._at_start = 0, copy_to_host(objects)
        try:
            yield
        except GeneratorExit:
            self._breaks.append(self._lap)
            raise
        finally:
            self._lap, self._call = self._lap + 1, None
        self._stored = None
        proposals = dict(enumerate(self._state.exchange("backup", self._keeper.propose())))
        self._keeper.act(proposals, is_last or not self._every, self._save)

    def _arrive(self) -> None:
        if self._stored:
            self._restore()
            self._stored, self._own = None, {}
            self._keeper.forget_found()

    def _restore(self) -> Snapshot:
        record = self._keeper.record
        self._state.build_optimizers(record["built_for"])
        # Keras would only warn, and leave the optimizer as it is.
        for then, now in zip(record["slots"], self._parts.slots(), strict=True):
            if then not in (0, now):
                raise BackupError(
                    f"The backup in {self._keeper.folder} has {then} variables for an optimizer "
                    f"that now has {now}. Give it the options of before, or choose another folder."
                )
        return self._state.restore(self._parts.inventory(), self._keeper.load, record["ranks"])

    def _save(self, call: int | None = None, feed: Feed | None = None) -> None:
        """Writes a backup within that call of `batches` or, if it is None, between two laps."""
        self._parts.require_complete()
        state, self._steps_since_saving = self._state, 0
        loop: Json = {"lap": self._lap, "call": call, "breaks": list(self._breaks)}
        loop |= {"passes": dict(self._data.passes), "data": feed and vars(feed.place)}
        record = {
            "epoch": max(self._epoch - (call is not None), 0),
            "ranks": state.workers.size,
            "built_for": state.built_for(),
            "slots": self._parts.slots(),
            "outline": self._parts.outline(),
            "loop": loop,
        }
        own = self._data.iterators() | {_AT_START: self._at_start}
        self._keeper.save(self._parts.inventory(), record, own, self._parts.variables)

    def _require_fitting(self, record: Json) -> None:
        folder, outline = self._keeper.folder, self._parts.outline()
        if "loop" not in record:
            raise BackupError(f"The backup in {folder} is that of a `fit`. Choose another folder.")
        for kind in (kind for kind in outline if outline[kind] != record["outline"][kind]):
            raise BackupError(
                f"The backup in {folder} has other {kind} than hvd.Backup was given: "
                f"{record['outline'][kind]} and {outline[kind]}. Pass the same state as before, or "
                "choose another folder."
            )
