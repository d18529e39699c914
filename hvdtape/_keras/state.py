"""What a model holds on each rank, and how it is brought into agreement."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from hvdtape import _compat
from hvdtape._collectives.preprocessing import (
    caching_layers,
    is_adapted,
    refresh,
    require_same_state,
)
from hvdtape._collectives.variables import assign_from, checksums, differing, require_equal
from hvdtape._keras.layer_variables import has_aggregation, layer_variables
from hvdtape._log import logger
from hvdtape._ops import Sum
from hvdtape._reduction.options import Options
from hvdtape._reduction.reducer import reduce_tensors
from hvdtape._runtime.calls import Call
from hvdtape._runtime.communicator import Communicator, Route
from hvdtape._runtime.processes import ProcessCommunicator
from hvdtape._runtime.weights import Weight
from hvdtape._training.hook import Hook, hook_of
from hvdtape._training.optimizers import leaves, slots_of
from hvdtape._training.settle import settle_window
from hvdtape._types import Ranks, Variable
from hvdtape._variables import (
    assign_locally,
    identity,
    is_seed,
    local_copies,
)

BuiltFor = list[list[int | None]]
"""For each optimizer, the places of its variables among the model's weights."""


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """The outermost optimizers among the model's attributes, such as the two of a GAN."""
    found = {id(model.optimizer): model.optimizer} if model.optimizer is not None else {}
    for value in vars(model).values():
        held = value.values() if isinstance(value, dict) else value
        for item in held if isinstance(value, dict | list | tuple) else [value]:
            if isinstance(item, keras.optimizers.Optimizer):
                found[id(item)] = item
    inner = {id(leaf) for outer in found.values() for leaf in leaves(outer) if leaf is not outer}
    return [optimizer for key, optimizer in found.items() if key not in inner]


class ModelState:
    def __init__(self, model: keras.Model, members: Route) -> None:
        self.model = model
        self.members = members
        self.process_set: Ranks | None = None
        self.root = 0
        self.extra_local: list[Variable] = []
        self.samples_since_averaging = 0
        self.generation = 0
        """Grows when a broadcast changes values that traces hold as constants."""
        self._has_warned_of_drift = False

    @property
    def hooks(self) -> list[Hook]:
        return [hook for hook in map(hook_of, optimizers_of(self.model)) if hook]

    @property
    def hosts(self) -> Communicator | None:
        return self.members.hosts

    @property
    def processes(self) -> ProcessCommunicator | None:
        return self.hosts if isinstance(self.hosts, ProcessCommunicator) else None

    def aggregated_variables(self) -> list[keras.Variable]:
        """A strategy aggregates its own, so only a launcher's ranks have any."""
        found = self._shared(layer_variables(self.model)) if self.processes else []
        return list(filter(has_aggregation, found))

    def local_variables(self) -> list[Variable]:
        return [*self.extra_local, *(v for hook in self.hooks for v in hook.local_variables)]

    def per_rank(self, slots: Sequence[Variable] | None = None) -> list[Variable]:
        """The seeds, the local variables and the optimizers' state for those, or these `slots`."""
        local = self.local_variables()
        if slots is None:
            slots = [v for found in optimizers_of(self.model) for v in slots_of(found, local)]
        return [*filter(is_seed, self.model.variables), *local, *slots]

    def window_variables(self) -> list[tf.Variable]:
        """Accumulation state that is in no Keras file."""
        return [v for hook in self.hooks if hook.window for v in hook.window.own_state]

    def broadcast(self, training: bool) -> None:
        if self.hosts is None:
            return
        variables = list(self.model.weights)
        if training:
            # The root may have loaded optimizer state for which the others have no variables yet.
            ranks = self.hosts.exchange_json("optimizers", self.built_for())
            self.build_optimizers(ranks[self.root])
            self.settle_windows()
            self._separate_seeds(self.hosts)
            variables += [*self.optimizer_variables(), *self.window_variables()]
        layers = _compat.layers_of(self.model)
        adapted = list(filter(is_adapted, layers))
        assign_from(self.hosts, self._shared(variables), self.root)
        for layer in filter(refresh, caching_layers(layers)):
            self.generation += 1
            self.model.predict_function = None
            if layer in adapted:
                logger.warning(
                    "The layer %r was adapted to other data here than on rank %d, whose values "
                    "now count. Call `adapt` on all of the data, before hvd.shard.",
                    layer.name,
                    self.hosts.members[self.root],
                )
        require_same_state(self.hosts, layers)

    def require_same_executions(self) -> None:
        """Ranks meet once per execution, so theirs must be equally long."""
        own = int(self.model.steps_per_execution)
        steps = self.hosts.exchange_json("steps_per_execution", own) if self.hosts else [own]
        if len(set(steps)) > 1:
            raise ValueError(
                f"The ranks compiled the model with steps_per_execution={steps}. Pass the same on "
                "every rank."
            )

    def end_epoch(self) -> None:
        self.average_moving_statistics()
        self.settle_windows()
        require_equal(self.hosts, self._shared(self.model.trainable_weights))
        if self.processes:
            self.processes.finite_check.look_everywhere()
            self._warn_of_drift(self.processes)

    def _warn_of_drift(self, processes: ProcessCommunicator) -> None:
        variables = [v for v in self._shared(layer_variables(self.model)) if not has_aggregation(v)]
        if self._has_warned_of_drift or not variables:
            return
        names = differing(processes, variables, checksums(variables)).numpy().decode()
        self._has_warned_of_drift = bool(names)
        if names and processes.rank == 0:
            logger.warning(
                "Each rank has updated these non-trainable variables in its own way: %s. `fit` "
                "ends with the first rank's values. To combine them, pass aggregation='sum' or "
                "'mean' to add_weight.",
                names,
            )

    def moving_statistics(self) -> list[Variable]:
        """Those of plain batch norm, which each rank learns from its own batches."""
        return [
            variable
            for layer in _compat.layers_of(self.model)
            if isinstance(layer, keras.layers.BatchNormalization)
            if layer.built and layer.trainable and not layer.synchronized
            for variable in layer.non_trainable_weights
        ]

    def average_moving_statistics(self) -> None:
        variables = self.moving_statistics()
        if self.hosts is None or not variables:
            return
        counts = self.hosts.exchange_json("moving statistics", self.samples_since_averaging)
        if any(counts):
            weight = Weight(tf.constant(self.samples_since_averaging / sum(counts)))
            values = [local_copies(variable)[0].read_value() for variable in variables]
            means = reduce_tensors(Route(hosts=self.hosts), values, Options(Sum), weight)
            for variable, mean in zip(variables, means, strict=True):
                assign_locally(variable, mean)
        self.samples_since_averaging = 0

    def settle_windows(self) -> None:
        """Gives every replica the mean of a half-filled window's sums, which keeps their total.

        Then any one rank's copy can be saved or broadcast. If only some ranks have sums, they
        come from a file and are that mean already.
        """
        for window in (hook.window for hook in self.hooks if hook.window):
            empty = window.is_empty()
            if not any(self.hosts.exchange_json("windows", empty) if self.hosts else [empty]):
                settle_window(self.hosts, window, self._shared(window.variables))

    def optimizer_variables(self) -> list[Variable]:
        return [v for optimizer in optimizers_of(self.model) for v in optimizer.variables]

    def _shared(self, variables: list[Variable]) -> list[Variable]:
        own = set(map(identity, self.per_rank()))
        return [variable for variable in variables if identity(variable) not in own]

    def built_for(self) -> BuiltFor:
        places = {identity(variable): index for index, variable in enumerate(self.model.weights)}
        return [
            [places.get(identity(v)) for v in _compat.optimized_variables(optimizer)]
            for optimizer in optimizers_of(self.model)
        ]

    def build_optimizers(self, built_for: BuiltFor) -> None:
        weights = self.model.weights
        with self.model.distribute_strategy.scope():
            for optimizer, indices in zip(optimizers_of(self.model), built_for, strict=False):
                known = [index for index in indices if index is not None and index < len(weights)]
                if indices and known == indices and not optimizer.built:
                    optimizer.build([weights[index] for index in known])

    def _separate_seeds(self, hosts: Communicator) -> None:
        """Ranks that were given one seed would draw the same dropout masks."""
        seeds = [local_copies(v) for v in self.model.variables if is_seed(v)]
        own = b"".join(copies[0].numpy().tobytes() for copies in seeds)
        rank = int(hosts.engine.rank)
        if own in hosts.exchange(Call("seeds"), own)[:rank]:
            for copy in (copy for copies in seeds for copy in copies):
                copy.assign_add(tf.constant([rank * 1_000_003, 0], copy.dtype))
