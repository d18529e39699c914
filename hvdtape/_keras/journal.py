"""How far the calls of `fit` inside one `elastic.run` have come.

After a change the user's function starts again from its top. Its n-th `fit` then goes on from the
n-th place that the rank which was furthest has noted here.
"""

import contextvars
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hvdtape._codecs.state import drop_residuals
from hvdtape._job.changes import Changes
from hvdtape._keras.snapshot import Camera, Snapshot
from hvdtape._keras.state import ModelState
from hvdtape._types import Json


class Place(NamedTuple):
    """The same on all ranks that have come equally far. It travels as JSON."""

    is_finished: bool = False
    epoch: int = 0
    steps: int = 0
    position: int = 0
    """The executions that are done in this epoch."""
    samples: int = 0
    """The same place in samples of all ranks, divided by `steps_per_execution`."""
    ranks: int = 0
    is_in_epoch: bool = False
    """Whether the callbacks have begun the epoch."""
    is_settled: bool = False
    """Whether every rank holds the mean of all ranks' residuals."""
    is_stopped: bool = False
    history: Sequence[tuple[int, Mapping[str, Json]]] = ()
    callback_memory: dict[str, Json] = {}  # noqa: RUF012
    build_config: Json = None


@dataclasses.dataclass
class Entry:
    place: Place
    state: ModelState
    snapshot: Snapshot | None
    """None once a later `fit` has taken the model over."""
    best_weights: dict[str, np.ndarray]
    write_backup: Callable[[int, int], str] | None
    """Takes the epoch and the batch, and returns the folder."""


class Journal:
    def __init__(self, changes: Changes) -> None:
        self.changes = changes
        self.entries: dict[int, Entry] = {}
        """Those that this rank has the state for."""
        self.plan: list[tuple[Place, bool]] = []
        """The places to go on from, and whether `root` has a snapshot for each."""
        self.root = 0
        self.fits_begun = 0
        self.is_kept = True
        """A program that commits its state has taken over."""
        self.has_restarted = False

    @property
    def progress(self) -> list[int]:
        """Compares greater on a rank that has come further."""
        return [max(self.entries), *self._last.place[:3]] if self.entries else []

    @property
    def steps(self) -> int:
        return sum(place.steps for place, _ in self.plan)

    def write(self, number: int, entry: Entry) -> None:
        self.entries[number] = entry
        for earlier in (e for n, e in self.entries.items() if n < number):
            if earlier.state.model is entry.state.model:
                earlier.snapshot = None

    def close(self) -> None:
        self.is_kept, self.entries, self.plan = False, {}, []

    def places(self) -> Json:
        entries = (self.entries[number] for number in sorted(self.entries))
        return [(entry.place, entry.snapshot is not None) for entry in entries]

    def follow(self, places: Json, root: int) -> None:
        self.plan = [(Place(*place), has_snapshot) for place, has_snapshot in places]
        self.root, self.fits_begun = root, 0

    def rewind(self) -> None:
        """A step that failed may have updated some variables and not others."""
        if self.entries and (entry := self._last).snapshot:
            entry.snapshot.restore(entry.state)
            if not entry.place.is_settled:
                drop_residuals(entry.state.model.weights)

    def take_again(self) -> None:
        """Keeps what has been changed since `rewind`, such as the learning rate."""
        if self.entries:
            self._last.snapshot = Camera(self._last.state).take()

    def write_backup(self) -> str | None:
        """After `rewind`, and with no other rank. Returns the folder, if `fit` was given one."""
        entry = self._last if self.entries else None
        if entry is None or entry.write_backup is None or entry.place.is_finished:
            return None
        batch = entry.place.position * entry.state.model.steps_per_execution
        return entry.write_backup(entry.place.epoch, batch)

    @property
    def _last(self) -> Entry:
        return self.entries[max(self.entries)]


active_journal: contextvars.ContextVar[Journal | None] = contextvars.ContextVar(
    "hvdtape_journal", default=None
)
"""Set while `elastic.run` runs the user's function, which is what calls `fit`."""
