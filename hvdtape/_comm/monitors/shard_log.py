"""Stops a job whose ranks have divided different data, so that their parts overlap or leave gaps.

`hvd.shard` is no collective, and a dataset is read in other threads. So each rank only notes
digests of the data before the shard, and the ranks compare them when they meet anyway.
"""

import collections
import json
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from hvdtape._comm.calls import Call
from hvdtape._comm.notes import Notes
from hvdtape._compat.types import Json

_CALL = Call("the check of the data", join_plan="")
_MOST_ENTRIES, _MOST_TWINS = 256, 8


class DataDigest(NamedTuple):
    """What one stretch of a stream of data looked like."""

    digests: Sequence[int]
    """One digest for each tensor in an element."""
    telling: Sequence[int] | None = None
    """If some tensors may be augmented at random, the indices of those that would reveal a
    different order. The data then counts as different only if all of these differ."""
    may_be_endless: bool = False
    """Endless data cannot miss rows, so a difference in it counts only if the data does end."""
    is_last: bool = False


class _Communicator(Protocol):
    def exchange(self, call: Call, note: bytes) -> Notes: ...


class _Findings:
    def __init__(self) -> None:
        self.different: set[int] = set()
        self.telling: set[int] = set()
        self.is_strict = self.is_finite = False

    def add(self, entries: Sequence[DataDigest]) -> None:
        columns = enumerate(zip(*(entry.digests for entry in entries), strict=False))
        self.different |= {place for place, digests in columns if len(set(digests)) > 1}
        for entry in entries:
            self.telling.update(entry.telling or ())
            self.is_strict |= entry.telling is None
            self.is_finite |= entry.is_last or not entry.may_be_endless

    @property
    def differs(self) -> bool:
        return bool(self.different) and (self.is_strict or self.telling <= self.different)


class ShardLog:
    def __init__(self, ranks: _Communicator) -> None:
        self.verify: bool | None = None
        """The `verify` option of the model that was last distributed or fitted."""
        self.is_due = True
        """Whether to compare before a variable's first update. It is set when training starts."""
        self.era = 0
        """Counts the loops that the ranks have begun together. Passes are numbered within one."""
        self.readers: weakref.WeakValueDictionary[str, Callable[[], None]] = (
            weakref.WeakValueDictionary()
        )
        """Functions that add their entries just before a comparison."""
        self.twins: collections.deque[int] = collections.deque(maxlen=_MOST_TWINS)
        """Digests of the first rows of sharded arrays whose parts happen to begin alike."""
        self._ranks = ranks
        self._streams: collections.Counter[str] = collections.Counter()
        self._joins = self._comparisons = 0
        self._arrays = collections.defaultdict[str, collections.deque[int]](_latest)
        self._entries: dict[tuple[str, str], DataDigest] = {}
        self._findings: dict[str, _Findings] = {}

    def name_stream(self, description: str) -> str:
        """Returns a name for a stream that is the same on all ranks. If only some ranks shard a
        dataset, that shifts only the names with its description, and only until the next
        comparison."""
        self._streams[description] += 1
        return f"{description}#{self.moment}.{self._streams[description]}"

    @property
    def moment(self) -> str:
        """A label that is the same on all ranks, and changes with each comparison."""
        return f"{self._joins}.{self._comparisons}"

    def begin_loop(self) -> None:
        self.era += 1
        self._findings.clear()

    def restart(self) -> None:
        """Starts the names again, after a rank that had joined has missed comparisons."""
        self._joins, self._comparisons, self.is_due = self._joins + 1, 0, False
        self._streams.clear()

    def add_array(self, description: str, digest: int) -> None:
        self._arrays[description].append(digest)

    def add(self, stream: str, stretch: str, entry: DataDigest) -> None:
        """Records a digest. Any thread may call this."""
        self._entries[stream, stretch] = entry
        if len(self._entries) > _MOST_ENTRIES:
            self._entries.pop(list(self._entries)[_MOST_ENTRIES // 2], None)

    def compare(self, is_finite: bool = False) -> None:
        """Compares all ranks' digests. `is_finite` says that the stream being read is known to
        end."""
        self.is_due = False
        arrays, self._arrays = self._arrays, collections.defaultdict(_latest)
        if self.verify is False:
            self._entries.clear()
            return
        for read in list(self.readers.values()):
            read()
        own = [{k: sorted(set(v)) for k, v in arrays.items()}, sorted(self._entries.copy().items())]
        notes = self._ranks.exchange(_CALL, json.dumps(own, sort_keys=True).encode())
        self._streams.clear()
        self._comparisons += 1
        digests, entries = zip(
            *map(json.loads, notes.without_empty().distinct().values()), strict=True
        )
        if culprit := _differing_array(digests) or self._differing_stream(entries, is_finite):
            self._findings.clear()
            self._entries.clear()
            raise RuntimeError(
                f"The ranks' data differ before hvd.shard, in {culprit.partition('#')[0]}, so some "
                "rows would be used twice and others never. Give each shuffle, split, list_files "
                "and loader the same seed on all ranks, and read it equally often on each. Or "
                "shuffle and augment after hvd.shard."
            )

    def _differing_stream(self, entries: Sequence[Json], is_finite: bool) -> str | None:
        ranks = [{tuple(key): DataDigest(*entry) for key, entry in found} for found in entries]
        for key in sorted(set.intersection(*map(set, ranks))):
            self._entries.pop(key, None)
            self._findings.setdefault(key[0], _Findings()).add([rank[key] for rank in ranks])
        self._findings = {name: found for name, found in self._findings.items() if found.different}
        faults = (n for n, f in self._findings.items() if f.differs and (is_finite or f.is_finite))
        return next(faults, None)


def _differing_array(digests: Sequence[dict[str, list[int]]]) -> str | None:
    """Describes the arrays that differ, if any. A rank may have sharded more arrays than another,
    but not different ones."""
    for description in digests[0]:
        sets = sorted((set(own.get(description, ())) for own in digests), key=len)
        if not all(found <= sets[-1] for found in sets):
            return description
    return None


def _latest() -> collections.deque[int]:
    return collections.deque(maxlen=_MOST_ENTRIES)
