"""What a rank says it is about to do, and the error when ranks say different things."""

import dataclasses
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdtape._compat.types import Json


def digest_of(facts: Json) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(facts).encode()).digest()[:6], "little")


def without_numbers(name: str) -> str:
    """Strips the numbers that Keras appends to names, since ranks may have counted differently."""
    return re.sub(r"_?\d+", "", name)


class TensorOrder(NamedTuple):
    """Digests that show when ranks pass the same tensors in different orders.

    Names and the order of creation may each differ between ranks for harmless reasons. So two
    orders contradict only if `members` is equal, and both other digests differ.
    """

    members: int = 0
    by_creation: int = 0
    by_name: int = 0

    @classmethod
    def of_variables(cls, labels: Sequence[str], creation: Sequence[int]) -> "TensorOrder":
        places = range(len(labels))
        return cls(
            digest_of(sorted(labels)),
            digest_of(sorted(places, key=creation.__getitem__)),
            digest_of(sorted(places, key=lambda place: (labels[place], creation[place]))),
        )

    def contradicts(self, other: "TensorOrder") -> bool:
        return [a == b for a, b in zip(self, other, strict=True)] == [True, False, False]

    def then(self, name: str) -> "TensorOrder":
        """Returns the order of the user's named calls, once the call with this name has been
        added."""
        own = digest_of(name)
        return TensorOrder((self.members + own) % 2**48, own, own)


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
    """The tensors' names, for error messages only. They differ between ranks, and may repeat."""
    given_name: str | None = dataclasses.field(default=None, compare=False)
    order: TensorOrder = dataclasses.field(default=TensorOrder(), compare=False)
    join_plan: str | None = dataclasses.field(default=None, compare=False)
    """What a rank that has joined must send. It is empty if nothing, and None if joining is an
    error."""

    is_static: bool = dataclasses.field(default=False, compare=False)
    """Whether a trace knows the length of every message, so that XLA could send them."""
    on_host: bool = dataclasses.field(default=False, compare=False)
    """Whether its tensors stay in host memory, also in a job with GPUs."""
    parts: tuple["Call", ...] = ()
    """If this stands for a whole XLA program, the calls in it."""
    turns: tuple[int, ...] = ()
    """For each op of the program that sends or waits, the index of its part."""

    @classmethod
    def of_program(cls, calls: Sequence["Call"], turns: Sequence[int]) -> "Call":
        """Combines a program's calls into one, on which the ranks agree before the program
        starts."""
        if len(calls) == 1:
            return calls[0]
        order = TensorOrder(*map(digest_of, zip(*(call.order for call in calls), strict=True)))
        can_be_joined = all(call.join_plan for call in calls)
        plan = "that of each part" if can_be_joined else None
        return cls("a compiled step", order=order, join_plan=plan, parts=(*calls,), turns=(*turns,))

    def named(self, name: str | None) -> "Call":
        if name is None:
            return self
        settings = (*self.settings, ("name", without_numbers(str(name))))
        return dataclasses.replace(self, settings=settings, given_name=str(name))

    @functools.cached_property
    def digest(self) -> int:
        parts = [part.digest for part in self.parts]
        return digest_of([self.name, self.settings, self.tensors, self.kinds, *parts, *self.turns])

    @property
    def slug(self) -> str:
        """The name, in the characters that TensorFlow allows for an op."""
        return re.sub(r"\W", "_", self.name, flags=re.ASCII)

    @property
    def key(self) -> str:
        """A name that is unique to this call, under which Horovod can cache its negotiation."""
        return f"{self.slug}_{self.digest:x}"

    def to_json(self) -> Json:
        return dataclasses.astuple(self)

    @classmethod
    def from_json(cls, fields: Json) -> "Call":
        name, settings, tensors, kinds, labels, given_name, order, *others, parts, turns = fields
        described = (tuple(map(tuple, settings)), tuple(tensors), kinds, tuple(labels), given_name)
        call = cls(name, *described, TensorOrder(*order), *others)
        return dataclasses.replace(call, parts=tuple(map(cls.from_json, parts)), turns=(*turns,))


SHUTDOWN, JOIN = Call("shutdown"), Call("join")
JOIN_WITH_ZEROS = Call("join", given_name="with zeros")
"""Horovod's `join`. It matches `JOIN`, but a rank that has joined still counts in an average."""
NEW_RATE = Call("a change of the learning rate", join_plan="")
_KINDS = {"d": "a dense gradient", "s": "a sparse gradient", "n": "no gradient"}


class MismatchError(tf.errors.FailedPreconditionError, RuntimeError):
    """The ranks asked for different collectives. Raised on all of them; nothing was reduced."""

    kinds: Sequence[str] = ()
    """Each rank's `Call.kinds`, if nothing else differs, and all ranks are eager and so can
    retry."""


class RefusalError(MismatchError, ValueError):
    """A check in an earlier step has failed on the GPU. Raised on all ranks, at their next call."""


def find_mismatch(calls: Mapping[int, Call], all_eager: bool) -> MismatchError | None:
    """Compares the calls, each given under one rank that makes it. `JOIN` agrees with any call that
    has a `join_plan`."""
    active = {rank: call for rank, call in calls.items() if call != JOIN}
    (rank, first), *others = active.items()
    for other, second in others:
        if second != first:
            error = MismatchError(None, None, _explain(first, second, rank, other))
            if all_eager and len({dataclasses.replace(c, kinds="") for c in calls.values()}) == 1:
                error.kinds = [call.kinds for call in calls.values()]
            return error
    for other, second in others:
        if second.order.contradicts(first.order):
            return MismatchError(None, None, _explain_order(first, second, rank, other))
    if first.join_plan is not None:
        return None
    joined = min(calls.keys() - active.keys())
    return MismatchError(None, None, _explain(JOIN, first, joined, rank))


def _explain(first: Call, second: Call, rank: int, other: int) -> str:
    if SHUTDOWN in (first, second):
        left, stayed, call = (rank, other, second) if first == SHUTDOWN else (other, rank, first)
        return (
            f"Rank {left} exited early, while rank {stayed} is still in {call.name}. Every rank "
            "must make the same calls; iterate with hvd.lockstep if their data differs in length."
        )
    if first == JOIN:
        return (
            f"Rank {rank} has joined, while rank {other} is in {second.name}. Until every rank "
            "has called hvd.join, the others may only allreduce tensors and gradients."
        )
    if NEW_RATE in (first, second):
        changed, same = (rank, other) if first == NEW_RATE else (other, rank)
        return (
            f"The learning rate has changed on rank {changed} but not on rank {same}, so their "
            "weights would part. Change it on every rank, or broadcast the optimizer's variables."
        )
    if first.parts or second.parts:
        programs = [call.parts or (call,) for call in (first, second)]
        for part, other_part in zip(*programs, strict=False):
            if part != other_part:
                return _explain(part, other_part, rank, other)
        return (
            f"Ranks disagree on the number or the order of a step's collectives: rank {rank} makes "
            f"{len(programs[0])} in one program, rank {other} makes {len(programs[1])}. Run the "
            "same step on every rank, and compile it on all or none. If a trace may lose the shape "
            "of a tensor that is reduced, give it with tf.ensure_shape."
        )
    subject, ours, theirs, remedy = _first_difference(first, second)
    return (
        f"Ranks disagree on {subject}: rank {rank} has {ours}, rank {other} has {theirs}. {remedy}"
    )


def _explain_order(first: Call, second: Call, rank: int, other: int) -> str:
    for part, other_part in zip(first.parts, second.parts, strict=True):
        if part.order != other_part.order:
            return _explain_order(part, other_part, rank, other)
    pairs = [(first.given_name, second.given_name), *zip(first.labels, second.labels, strict=True)]
    ours, theirs = next((pair for pair in pairs if pair[0] != pair[1]), (None, None))
    where = f": where rank {rank} has {ours!r}, rank {other} has {theirs!r}" if ours else ""
    return (
        f"Ranks disagree on the order of the tensors of {first.name}{where}. Pass them in the "
        "same order on every rank, and not from a set."
    )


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
