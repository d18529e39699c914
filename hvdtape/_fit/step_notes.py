"""What the ranks tell each other before a step. Reading it takes no loop over them."""

import json
from collections.abc import Sequence

import numpy as np

from hvdtape._comm.notes import Notes
from hvdtape._compat.types import Json
from hvdtape._data.batches import choose_counts

_HEAD = np.dtype([("samples", np.int64, 2), ("row_shapes", np.uint32), ("stop", np.bool_)])


def step_note(
    samples: Sequence[int], row_shapes: int, stop: bool, proposals: Sequence[Json]
) -> bytes:
    """`samples` are the batch's `row_counts`, or -1 twice, and `row_shapes` is a digest or 0."""
    head = np.array((samples, row_shapes, stop), _HEAD)
    return head.tobytes() + json.dumps(proposals).encode()


class StepNotes:
    def __init__(self, notes: Notes) -> None:
        heads, self._notes = notes.heads(_HEAD), notes
        self.samples: np.ndarray = choose_counts(*heads["samples"].T)
        """Each rank's number of samples, or -1 if it has no batch."""
        self.stop = bool(heads["stop"].any())
        has_batch, shapes = self.samples >= 0, heads["row_shapes"]
        self.leader = int(has_batch.argmax()) if has_batch.any() else None
        self.rows_match = bool(((shapes == shapes.max()) | (shapes == 0)).all())

    def proposals(self) -> list[dict[int, Json]]:
        """Returns, for each decision, the leader's proposal and each other distinct one, by
        rank."""
        texts = self._notes.distinct(_HEAD.itemsize)
        if self.leader is not None:
            texts[self.leader] = self._notes[self.leader][_HEAD.itemsize :]
        columns = zip(*map(json.loads, texts.values()), strict=True)
        return [dict(zip(texts, column, strict=True)) for column in columns]
