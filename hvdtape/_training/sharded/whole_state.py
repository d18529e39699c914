"""Saves and loads sharded variables as the whole ones that stock Keras has, a block at a time."""

import abc
import contextlib
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import EllipsisType
from typing import Protocol, TypeAlias

import numpy as np
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._comm.consensus import require_same, run_on_all
from hvdtape._compat.placement import HOST
from hvdtape._compat.temporary import TemporaryFolderFull
from hvdtape._compat.types import Variable
from hvdtape._compat.variables import as_rows
from hvdtape._ops.collectives.tensors import broadcast
from hvdtape._training.sharded.spill import Spill, Spilled, as_bytes

Span: TypeAlias = slice | EllipsisType


class Sliceable(Protocol):
    """An array that need not be in memory, such as a dataset of HDF5."""

    def __getitem__(self, span: Span, /) -> np.ndarray: ...


class Whole(abc.ABC):
    """A variable as files hold it, of which each rank has only a part."""

    remedy: str
    """The message for a user who reads it while it is not gathered."""
    spans: Sequence[Span] = (...,)
    """The blocks of rows that travel together."""

    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(tf.as_dtype(dtype).as_numpy_dtype)
        self.spilled: Spilled | None = None
        """The value, on a rank that has gathered it, or has loaded it for the others."""
        self.is_gathering = False
        """Whether the ranks are within `gathered`, whether or not this one receives."""
        self.load_into: Spill | None = None
        self.ignores_loads = False
        self.assigned = 0
        """A digest of the value that was assigned since the ranks last compared this."""

    @property
    @abc.abstractmethod
    def processes(self) -> Communicator: ...

    @abc.abstractmethod
    def gather(self, span: Span) -> np.ndarray:
        """Returns these rows, on all ranks together."""

    @abc.abstractmethod
    def take_own(self, span: Span, values: np.ndarray) -> None:
        """Assigns this rank's part of these rows."""

    def require_gathered(self) -> Spilled:
        if self.spilled is None:
            raise RuntimeError(self.remedy)
        return self.spilled

    def assign(self, values: Sliceable) -> None:
        """Takes this rank's part of the whole value."""
        if self.ignores_loads:
            return
        blocks = (np.asarray(values[span], self.dtype) for span in self.spans)
        if spill := self.load_into or (self.spilled and self.spilled.spill):
            self.forget_value()
            spilled = self.spilled = spill.add(blocks, self.shape, self.dtype)
            blocks = (spilled.read()[span] for span in self.spans)
        if not self.load_into:
            for span, block in zip(self.spans, blocks, strict=True):
                self.take_own(span, block)
            self.assigned = 1 + zlib.crc32(as_bytes(block)[:1024])

    def forget_value(self) -> None:
        self.spilled = None


def whole_of(variable: Variable) -> Whole | None:
    """Returns the whole that a variable stands for, or None if it is not sharded."""
    known = getattr(variable, "hvdtape_whole", None)
    return known or getattr(as_rows(variable), "hvdtape_whole", None)


def wholes_of(variables: Iterable[Variable]) -> list[Whole]:
    return list(dict.fromkeys(filter(None, map(whole_of, variables))))


def require_gathered(wholes: Iterable[Whole]) -> None:
    for whole in wholes:
        whole.require_gathered()


def require_loaded_alike(wholes: Sequence[Whole]) -> None:
    """Raises on all ranks unless all or none have assigned these. A broadcast cannot send a rank
    its part."""
    if wholes:
        require_same(
            wholes[0].processes.exchange_json,
            "the loaded state",
            sum(whole.assigned for whole in wholes),
            "Only some ranks have loaded the sharded state of an optimizer or a ShardedEmbedding. "
            "Each takes its own part, so load the file, or restore the weights, on every rank.",
        )
    for whole in wholes:
        whole.assigned = 0


@contextlib.contextmanager
def gathered(wholes: Sequence[Whole], receivers: Collection[int] | None = None) -> Iterator[None]:
    """Gathers into a temporary file on `receivers`, or on every rank. All ranks enter."""
    if not (wholes := [whole for whole in wholes if not whole.is_gathering]):
        yield
        return
    processes = wholes[0].processes

    def gather() -> None:
        spill = Spill() if receivers is None or processes.rank in receivers else None
        failure = None
        for whole in wholes:
            whole.is_gathering, blocks = True, map(whole.gather, whole.spans)
            try:
                if spill and not failure:
                    whole.spilled = spill.add(blocks, whole.shape, whole.dtype)
            except TemporaryFolderFull as error:
                failure = error
            for _ in blocks:  # The other ranks still expect this one's parts.
                pass
        if failure:
            raise failure

    try:
        exchange, prefix = processes.exchange_json, "On rank {}: "
        run_on_all(exchange, "gathered_state", gather, TemporaryFolderFull, prefix=prefix)
        yield
    finally:
        for whole in wholes:
            whole.is_gathering = False
            whole.forget_value()


@contextlib.contextmanager
def loading_on(root: int, wholes: Sequence[Whole]) -> Iterator[None]:
    """Lets the root load a file. On exit, which all ranks must reach, each gets its part of it."""
    if not wholes:
        yield
        return
    processes, spill = wholes[0].processes, Spill()
    try:
        for whole in wholes:
            whole.load_into = spill
        yield
        loaded = [whole.spilled is not None for whole in wholes]
        loaded = processes.exchange_json("the loaded state", loaded)[root]
        for whole, has_values in zip(wholes, loaded, strict=True):
            zeros = np.broadcast_to(np.zeros((), whole.dtype), whole.shape)
            for span in whole.spans if has_values else ():
                with tf.device(HOST):
                    own = tf.constant((whole.spilled.read() if whole.spilled else zeros)[span])
                    values = broadcast(processes, own, root)
                whole.take_own(span, np.asarray(values))
    finally:
        for whole in wholes:
            whole.load_into, whole.assigned = None, 0
            whole.forget_value()
