"""What a rank says it is about to do, and the error when ranks say different things."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Sequence

from hvdtape._types import Json


@dataclasses.dataclass(frozen=True)
class Call:
    """One collective operation, which may send many messages."""

    name: str
    settings: tuple[tuple[str, str], ...] = ()
    tensors: tuple[str, ...] = ()
    """The shape and dtype of each tensor."""
    kinds: str = ""
    """A letter for each gradient: dense, sparse or none."""
    labels: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    """Names for messages alone: they differ between ranks and repeat within a model."""

    @functools.cached_property
    def digest(self) -> int:
        facts = json.dumps([self.name, self.settings, self.tensors, self.kinds])
        return int.from_bytes(hashlib.sha256(facts.encode()).digest()[:6], "little")

    @property
    def slug(self) -> str:
        return self.name.replace(" ", "_")

    @property
    def key(self) -> str:
        """Horovod caches its negotiation by key, so a call that recurs gets keys of its own."""
        return f"{self.slug}_{self.digest:x}"

    def to_json(self) -> Json:
        return [self.name, self.settings, self.tensors, self.kinds, self.labels]

    @classmethod
    def from_json(cls, fields: Json) -> "Call":
        name, settings, tensors, kinds, labels = fields
        return cls(name, tuple(map(tuple, settings)), tuple(tensors), kinds, tuple(labels))


SHUTDOWN = Call("shutdown")
_KINDS = {"d": "a dense gradient", "s": "a sparse gradient", "n": "no gradient"}


class MismatchError(RuntimeError):
    """The ranks asked for different collectives. Raised on all of them; nothing was reduced."""

    __init__ = Exception.__init__  # Only then does AutoGraph raise it again as this class.
    kinds: Sequence[str] = ()
    """Each rank's kinds of gradient, if nothing else differs and all of them can adapt."""

    @classmethod
    def between(cls, calls: Sequence[Call], all_eager: bool) -> "MismatchError":
        other = next(rank for rank, call in enumerate(calls) if call != calls[0])
        error = cls(_explain(calls[0], calls[other], other))
        if all_eager and len({dataclasses.replace(call, kinds="") for call in calls}) == 1:
            error.kinds = [call.kinds for call in calls]
        return error


def _explain(first: Call, second: Call, rank: int) -> str:
    if SHUTDOWN in (first, second):
        left, stayed, call = (0, rank, second) if first == SHUTDOWN else (rank, 0, first)
        return (
            f"Rank {left} exited early, while rank {stayed} is still in {call.name}. Every rank "
            "must make the same calls; iterate with hvd.lockstep if their data differs in length."
        )
    subject, ours, theirs, remedy = _first_difference(first, second)
    return f"Ranks disagree on {subject}: rank 0 has {ours}, rank {rank} has {theirs}. {remedy}"


def _first_difference(first: Call, second: Call) -> tuple[str, str, str, str]:
    if first.name != second.name:
        remedy = "Every rank must call the same collectives in the same order."
        return "the next collective", first.name, second.name, remedy
    remedy = "Use the same model and options on every rank."
    for ours, theirs in itertools.zip_longest(first.settings, second.settings, fillvalue=("", "")):
        if ours != theirs:
            return f"the settings of {first.name}", "=".join(ours), "=".join(theirs), remedy
    pairs = itertools.zip_longest(first.tensors, second.tensors)
    for index, (our_tensor, their_tensor) in enumerate(pairs):
        if our_tensor != their_tensor:
            subject = f"tensor {index} of {first.name}"
            return subject, _tensor(first, index), _tensor(second, index), remedy
    index = next(i for i, kind in enumerate(first.kinds) if kind != second.kinds[i])
    return (
        f"the gradient of {first.labels[index]!r}",
        _KINDS[first.kinds[index]],
        _KINDS[second.kinds[index]],
        'A traced graph cannot adapt to that. Pass unconnected_gradients="zero" to '
        "tape.gradient, and sparse_as_dense=True if the gradient is sparse on any rank.",
    )


def _tensor(call: Call, index: int) -> str:
    if index >= len(call.tensors):
        return f"only {len(call.tensors)} tensors"
    return f"{call.labels[index]!r} {call.tensors[index]}" if call.labels else call.tensors[index]
