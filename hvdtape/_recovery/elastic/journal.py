"""How far the calls of `fit` inside one `elastic.run` have come.

After a change the user's function starts again from its top. Its n-th `fit` then goes on from the
n-th record of the rank that was furthest.
"""

import contextvars
import dataclasses
from collections.abc import Callable, Mapping, Sequence

from hvdtape._compat.types import Json
from hvdtape._fit.state import ModelState
from hvdtape._ops.codecs.state import drop_residuals
from hvdtape._recovery.elastic.changes import Changes
from hvdtape._recovery.resumption import Progress
from hvdtape._training.state.inventory import Kind
from hvdtape._training.state.snapshot import Snapshot, SnapshotsInPlace, only, restore


@dataclasses.dataclass(frozen=True)
class ElasticProgress(Progress):
    """The progress of one `fit`. It is equal on all ranks that have come equally far."""

    is_finished: bool = False
    steps: int = 0
    is_settled: bool = False
    """Whether every rank holds the mean of all ranks' residuals."""
    history: Sequence[tuple[int, Mapping[str, Json]]] = ()


@dataclasses.dataclass
class JournalEntry:
    progress: ElasticProgress
    state: ModelState
    snapshot: Snapshot | None
    """The model's state, or None once a later `fit` has taken the model over."""
    write_backup: Callable[[Progress, Snapshot], str | None] | None = None
    """Writes a backup, and returns its folder, if this rank has one."""


class Journal:
    def __init__(self, changes: Changes) -> None:
        self.changes = changes
        self.records: dict[int, JournalEntry] = {}
        """The entries for which this rank has the state, by the number of their `fit`."""
        self.plan: list[tuple[ElasticProgress, bool]] = []
        """Where each `fit` goes on, and whether `root` has a snapshot for it."""
        self.root = 0
        self.fits_begun = 0
        self.is_kept = True
        """False once a program that commits its state has taken over."""
        self.has_restarted = False
        self.follows_fits = True
        """False during the reset callbacks. A `fit` in those matches one that a new worker runs
        before it enters `elastic.run`."""

    @property
    def progress(self) -> list[int]:
        """A key that compares greater on a rank that has come further."""
        if not self.records:
            return []
        last = self._last.progress
        return [max(self.records), last.is_finished, last.epoch, last.steps]

    @property
    def steps(self) -> int:
        return sum(progress.steps for progress, _ in self.plan)

    def write(self, number: int, record: JournalEntry) -> None:
        self.records[number] = record
        for earlier in (found for n, found in self.records.items() if n < number):
            if earlier.state.model is record.state.model:
                earlier.snapshot = None

    def close(self) -> None:
        self.is_kept, self.records, self.plan = False, {}, []

    def summary(self) -> Json:
        records = (self.records[number] for number in sorted(self.records))
        return [(vars(record.progress), record.snapshot is not None) for record in records]

    def follow(self, summary: Json, root: int) -> None:
        self.plan = [(ElasticProgress(**fields), has_snapshot) for fields, has_snapshot in summary]
        self.root, self.fits_begun = root, 0

    def rewind(self) -> None:
        """Restores the last snapshot, since a step that failed may have updated only some
        variables."""
        if self.records and (record := self._last).snapshot:
            restore(record.state.inventory(), record.snapshot)
            if not record.progress.is_settled:
                drop_residuals(record.state.model.weights)

    def take_again(self) -> None:
        """Retakes the last snapshot, to keep changes since `rewind`, such as to the learning
        rate."""
        if self.records and (record := self._last).snapshot:
            record.snapshot |= SnapshotsInPlace(record.state.inventory()).take()

    def write_backup(self) -> str | None:
        """Writes a backup after `rewind`, with no other rank. Returns its folder, if `fit` has
        one."""
        record = self._last if self.records else None
        if record is None or record.write_backup is None or record.progress.is_finished:
            return None
        return record.write_backup(record.progress, only(record.snapshot or {}, Kind.CALLBACK))

    @property
    def _last(self) -> JournalEntry:
        return self.records[max(self.records)]


active_journal: contextvars.ContextVar[Journal | None] = contextvars.ContextVar(
    "hvdtape_journal", default=None
)
"""Set while `elastic.run` runs the user's function."""
