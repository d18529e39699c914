"""What the ranks tell each other before a step. Reading it takes no loop over them."""

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvdtape._comm.notes import Notes
from hvdtape._compat.types import Json
from hvdtape._data.batches import choose_counts

_HEAD = np.dtype(
    [("samples", np.int64, 2), ("row_shapes", np.uint32), ("alike", np.uint32), ("stop", np.bool_)]
)


class StepNote(NamedTuple):
    samples: Sequence[int]
    """The batch's `row_counts`, or -1 twice if this rank has none."""
    row_shapes: int
    """A digest of the shapes of its rows, or 0."""
    alike: int
    """How many batches of the execution, from this one on, can run in one call."""
    stop: bool
    proposals: Sequence[Json]

    def encode(self) -> bytes:
        return np.array(self[:-1], _HEAD).tobytes() + json.dumps(self.proposals).encode()


class StepNotes:
    """Every rank's `StepNote`."""

    def __init__(self, notes: Notes) -> None:
        heads, self.encoded = notes.heads(_HEAD), notes
        self.samples: np.ndarray = choose_counts(*heads["samples"].T)
        """Each rank's number of samples, or -1 if it has no batch."""
        self.counts = np.maximum(self.samples, 0)
        self.stop = bool(heads["stop"].any())
        self.steps = int(heads["alike"].min()) if self.counts.all() else 1
        """The number of steps for which all of this holds."""
        has_batch, shapes = self.samples >= 0, heads["row_shapes"]
        self.leader = int(has_batch.argmax()) if has_batch.any() else None
        self.rows_match = bool(((shapes == shapes.max()) | (shapes == 0)).all())

    @functools.cached_property
    def proposals(self) -> list[dict[int, Json]]:
        """For each decision, the leader's proposal and each other distinct one, by rank."""
        texts = self.encoded.distinct(_HEAD.itemsize)
        if self.leader is not None:
            texts[self.leader] = self.encoded[self.leader][_HEAD.itemsize :]
        columns = zip(*map(json.loads, texts.values()), strict=True)
        return [dict(zip(texts, column, strict=True)) for column in columns]
