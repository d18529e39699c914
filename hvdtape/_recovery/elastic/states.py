"""Horovod's elastic states: what a program keeps through a change of its workers."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import keras

from hvdtape._comm.job import current
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._compat import keras2
from hvdtape._compat.types import Keyword, Nest, Variable
from hvdtape._ops.codecs.state import drop_residuals
from hvdtape._ops.objects import broadcast_object
from hvdtape._recovery.elastic.changes import HostsUpdatedInterrupt
from hvdtape._recovery.elastic.journal import active_journal
from hvdtape._training.hook import hook_of
from hvdtape._training.state.inventory import Inventory, Kind, take_inventory
from hvdtape._training.state.snapshot import copy_to_host, restore
from hvdtape._training.state.sync import (
    broadcast_snapshot,
    settle_residuals,
    settle_windows,
    shared_variables,
)
from hvdtape._training.variables import broadcast_variables


class Handover(NamedTuple):
    """What the workers have agreed on as they met."""

    world: ProcessCommunicator
    holders: list[int]
    """The ranks that hold the commit to go on from. The first of them sends it to all."""
    commits: int
    follows_change: bool


class ObjectState:
    """Holds its keyword arguments as attributes, and can save, restore and broadcast them.

    Args:
        bcast_object: Returns rank 0's object. It defaults to `hvd.broadcast_object`.
        get_rank: Horovod's; it changes nothing.
        **kwargs: The attributes, and their first values.

    Examples:
        >>> state = hvd.elastic.ObjectState(epoch=1)
        >>> state.epoch = 2
        >>> state.restore()
        >>> state.epoch
        1
    """

    def __init__(
        self,
        bcast_object: Callable[[Nest], Nest] = broadcast_object,
        get_rank: Callable[[], int] | None = None,
        **kwargs: Keyword,
    ) -> None:
        self._broadcast = bcast_object
        self._commits = self._root = 0
        self._reset_callbacks: list[Callable[[], object]] = []
        self._saved = copy.deepcopy(kwargs)
        vars(self).update(kwargs)

    def save(self) -> None:
        """Keeps a copy in host memory."""
        self._saved = copy.deepcopy({name: getattr(self, name) for name in self._saved})

    def restore(self) -> None:
        """Goes back to that copy."""
        vars(self).update(copy.deepcopy(self._saved))

    def sync(self) -> None:
        """Gives every rank the state of rank 0."""
        # Rank 0 lacks the state only if the workers that were sending it have all left.
        send = functools.partial(broadcast_object, root_rank=self._root) if self._root else None
        self._saved = (send or self._broadcast)(self._saved)
        ObjectState.restore(self)

    def commit(self) -> None:
        """Saves, and then checks for host updates."""
        self.save()
        self._count_commit()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """If workers are about to leave or join, commits, and has `elastic.run` start again.

        Every rank calls it at the same point.
        """
        journal, world = active_journal.get(), current.job().communicator
        if journal is None or world is None:
            return
        if any(wishes := world.poll("check_host_updates", journal.changes.wish).values()):
            self._save_for_change(world)
            self._count_commit()
            raise HostsUpdatedInterrupt(wishes)

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Adds functions for `on_reset` to call."""
        self._reset_callbacks += callbacks

    def reset(self) -> None:
        """For a subclass to override."""

    def on_reset(self) -> None:
        """Calls `reset`, and then the reset callbacks."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def _count_commit(self) -> None:
        if journal := active_journal.get():
            self._commits += 1
            journal.close()

    def _save_for_change(self, world: ProcessCommunicator) -> None:
        """Saves while all ranks are still there, so that state which differs by rank can be
        averaged."""
        self.save()

    def _undo_training(self) -> None:
        """Goes back to the saved variables, but keeps the learning rate."""

    def _take_over(self, handover: Handover) -> None:
        self._root, self._commits = handover.holders[0], handover.commits
        try:
            self.sync()
        finally:
            self._root = 0


def commits_of(state: ObjectState | None) -> int:
    return state._commits if state else 0


def call_reset_callbacks(state: ObjectState, world: ProcessCommunicator) -> None:
    """Calls the reset callbacks, and undoes any training that they do.

    Horovod's recipe has them make a step, to match the one with which a new worker builds its
    optimizer. That step includes gradients from the new worker's random weights.
    """
    state.on_reset()
    if world.drift_check.has_seen_training:
        state._undo_training()


def take_over(state: ObjectState, handover: Handover) -> None:
    """Gives every worker the state, when they have met."""
    state._take_over(handover)


class TensorFlowState(ObjectState):
    """An `ObjectState` that also holds variables.

    Args:
        variables: Keras or TensorFlow variables.
        session: It belongs to TensorFlow 1, and must be None.
        **kwargs: As for `ObjectState`.

    Examples:
        >>> w = tf.Variable(hvd.rank() + 5)
        >>> hvd.elastic.TensorFlowState([w]).sync()
        >>> int(w)
        5
    """

    _optimizers: Sequence[keras.Optimizer] = ()
    _ranks = 0

    def __init__(
        self, variables: Iterable[Variable] | None = None, session: None = None, **kwargs: Keyword
    ) -> None:
        if variables is None or session is not None:
            raise ValueError("TensorFlow 2 has no global variables or sessions. Pass `variables`.")
        super().__init__(**kwargs)
        self.variables = list(variables)
        self._save_variables()

    def save(self) -> None:
        self._save_variables()
        super().save()

    def restore(self) -> None:
        # A codec that first met a variable after the commit starts again with nothing unsent.
        drop_residuals(self.variables)
        restore(self._inventory(), self._snapshot)
        super().restore()

    def sync(self) -> None:
        broadcast_variables(shared_variables(self._inventory()), self._root)
        self._save_variables()
        super().sync()

    def _inventory(self) -> Inventory:
        return take_inventory(self.variables, self._optimizers)

    def _undo_training(self) -> None:
        restore(self._inventory().without(Kind.RATE), self._snapshot)

    def _save_variables(self) -> None:
        self._snapshot, self._is_settled = copy_to_host(self._inventory()), False

    def _save_for_change(self, world: ProcessCommunicator) -> None:
        settle_windows(world, inventory := self._inventory(), root=0)
        settle_residuals(world, inventory)
        self.save()
        self._is_settled = True

    def _take_over(self, handover: Handover) -> None:
        """Also averages a half-filled window over the ranks that are left."""
        world, root, inventory = handover.world, handover.holders[0], self._inventory()
        for window in inventory.windows.values() if world.rank not in handover.holders else ():
            window.restart()
        settle_windows(world, inventory, root)
        ranks = world.exchange_json("the ranks before", self._ranks)[root] or world.size
        for hook in filter(None, map(hook_of, self._optimizers)):
            hook.carry_window(ranks, world.size)
        if handover.follows_change:
            if not self._is_settled:
                drop_residuals(self.variables)
            own = copy_to_host(inventory.of(Kind.CODEC))
            restore(inventory, broadcast_snapshot(world, own, root))
        super()._take_over(handover)
        self._ranks = world.size


class TensorFlowKerasState(TensorFlowState):
    """An `ObjectState` that also holds a model and its optimizer.

    Args:
        model: A built model.
        optimizer: It defaults to the model's.
        backend: Horovod's; it changes nothing.
        **kwargs: As for `ObjectState`.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
        >>> hvd.elastic.TensorFlowKerasState(model, epoch=0).sync()
        >>> hvd.assert_in_sync(model.weights)
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.Optimizer | None = None,
        backend: object = None,
        **kwargs: Keyword,
    ) -> None:
        self.model = model
        self.optimizer = optimizer or getattr(model, "optimizer", None)
        if not model.built or self.optimizer is None:
            raise ValueError("Build the model first, and compile it or pass its optimizer.")
        held = self.optimizer
        if keras2.owns(held):
            from hvdtape._training.keras2.hook import adapter_for

            held = adapter_for(held)
        if not held.built:
            held.build(model.trainable_variables)
        self._optimizers = [held]
        window = (hook := hook_of(held)) and hook.window
        sums = window.own_state if window else []
        super().__init__([*model.variables, *held.variables, *sums], **kwargs)


class KerasState(TensorFlowKerasState):
    """`TensorFlowKerasState`, under the name that Horovod's Keras modules give it.

    Args:
        model: A built model.
        optimizer: It defaults to the model's.
        backend: Horovod's; it changes nothing.
        **kwargs: As for `ObjectState`.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
        >>> hvd.elastic.KerasState(model, epoch=3).epoch
        3
    """
