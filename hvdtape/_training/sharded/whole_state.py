"""Saves and loads sharded state as stock Keras's, one tensor at a time."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._comm.consensus import require_same, run_on_all
from hvdtape._compat import keras_compat
from hvdtape._compat.placement import HOST
from hvdtape._compat.temporary import TemporaryFolderFull
from hvdtape._compat.types import Variable
from hvdtape._ops.collectives.tensors import allgather, broadcast
from hvdtape._training.sharded.shards import Shards
from hvdtape._training.sharded.stock_view import ONLY_A_PART, Spill, ViewVariable


class WholeState:
    def __init__(self, processes: Callable[[], Communicator]) -> None:
        self._processes = processes
        self._all: list[Shards] = []
        self._spill: Spill | None = None
        """The file that holds loaded values until they have been sent to the other ranks."""
        self._loaded_step = 0
        self.is_gathered = False

    def add(self, shards: Shards) -> None:
        """Takes over an optimizer's shards. From now on, its `variables` are those of its stock
        view."""
        self._all.append(shards)
        for whole in shards.split:
            whole.take = functools.partial(self._take, shards, whole)
            whole.hvdtape_whole_state = self
        keras_compat.show_variables_of(shards.leaf, shards.view)

    def require_whole(self) -> None:
        if not self.is_gathered and any(shards.split for shards in self._all):
            raise RuntimeError(ONLY_A_PART)

    def require_loaded_alike(self) -> None:
        """Raises on all ranks unless all or none have loaded a file. A broadcast cannot send a rank
        its shard."""
        require_same(
            self._processes().exchange_json,
            "the loaded state",
            self._loaded_step,
            "Only some ranks have loaded the optimizer's state. With shard_optimizer_state, each "
            "takes its own part from the file, so load it on every rank.",
        )

    @contextlib.contextmanager
    def gathered(self, receivers: Collection[int] | None = None) -> Iterator[None]:
        """Gathers the state into a temporary file on `receivers`, or on every rank. All ranks
        enter."""
        processes = self._processes()
        if processes.exchange_json("gathered_state", self.is_gathered)[0]:
            yield
            return
        is_receiver = receivers is None or processes.rank in receivers

        def gather() -> None:
            spill, failure = Spill() if is_receiver else None, None
            for shards, whole in self._split():
                with tf.device(HOST):
                    (vector,), _ = allgather(processes, [tf.identity(shards.own_values(whole))])
                try:
                    if spill and not failure:
                        whole.spilled = spill.add(np.asarray(vector).reshape(whole.shape))
                except TemporaryFolderFull as error:  # The others still expect this rank's parts.
                    failure = error
            if failure:
                raise failure

        try:
            exchange, prefix = processes.exchange_json, "On rank {}: "
            run_on_all(exchange, "gathered_state", gather, TemporaryFolderFull, prefix=prefix)
            self.is_gathered = is_receiver
            yield
        finally:
            self.is_gathered = False
            for _, whole in self._split():
                whole.spilled = None

    @contextlib.contextmanager
    def loading_on(self, root: int) -> Iterator[None]:
        """Lets the root load a file. On exit, which all ranks must reach, each gets its part of
        it."""
        processes, self._spill = self._processes(), Spill()
        try:
            yield
            loaded = [whole.spilled is not None for _, whole in self._split()]
            loaded = processes.exchange_json("the loaded state", loaded)[root]
            for (shards, whole), has_values in zip(self._split(), loaded, strict=True):
                if has_values:
                    with tf.device(HOST):
                        own = whole.spilled.read() if whole.spilled else None
                        sent = tf.zeros(whole.shape, whole.dtype) if own is None else own
                        values = broadcast(processes, tf.convert_to_tensor(sent), root)
                    shards.take_own(whole, np.asarray(values))
        finally:
            self._spill, self._loaded_step = None, 0
            for _, whole in self._split():
                whole.spilled = None

    def stock_places(self, leaf: keras.Optimizer) -> Sequence[tuple[int, Variable]] | None:
        """Returns the variables that are not sharded, each with its index in stock Keras's list."""
        for shards in (shards for shards in self._all if shards.leaf is leaf):
            listed = enumerate(shards.view.variables)
            return [(place, v.kept) for place, v in listed if v.kept is not None]
        return None

    def _split(self) -> list[tuple[Shards, ViewVariable]]:
        return [(shards, whole) for shards in self._all for whole in shards.split]

    def _take(self, shards: Shards, whole: ViewVariable, values: np.ndarray) -> None:
        if self._spill:
            whole.spilled = self._spill.add(values)
            return
        shards.take_own(whole, values)
        whole.spilled = whole.spilled and whole.spilled.spill.add(values)
        self._loaded_step = int(keras_compat.call_counter(shards.leaf))


def whole_state_of(variable: Variable) -> WholeState | None:
    """Returns the sharded state that the variable belongs to, or None if it is an ordinary one."""
    return getattr(variable, "hvdtape_whole_state", None)
