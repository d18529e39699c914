"""What a model holds on each rank, and how it is brought into agreement."""

from typing import Any

import keras
import tensorflow as tf

from hvdtape import _compat
from hvdtape._collectives.variables import assign_from, require_equal
from hvdtape._ops import Average, Max, Sum
from hvdtape._reduction.options import Options
from hvdtape._reduction.tensors import reduce_tensors
from hvdtape._runtime.calls import Call
from hvdtape._runtime.groups import Group
from hvdtape._training.hook import Hook, hook_of
from hvdtape._training.optimizers import leaves
from hvdtape._variables import (
    assign_locally,
    identity,
    is_overwritten,
    is_seed,
    label,
    local_copies,
)


def optimizers_of(model: Any) -> list[Any]:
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
    def __init__(self, model: Any, group: Group | None) -> None:
        self.model = model
        self.group = group
        self.root = 0
        self.extra_local: list[Any] = []
        self.samples_since_averaging = 0

    @property
    def hooks(self) -> list[Hook]:
        return [hook for hook in map(hook_of, optimizers_of(self.model)) if hook]

    def per_rank(self) -> list[Any]:
        """The seeds, the local variables and the optimizers' state for those."""
        local = [*self.extra_local, *(v for hook in self.hooks for v in hook.local.values())]
        prefixes = tuple(label(variable).replace("/", "_") + "_" for variable in local)
        slots = [v for v in self._optimizer_variables() if v.name.startswith(prefixes)]
        return [*filter(is_seed, self.model.variables), *local, *slots]

    def window_variables(self) -> list[tf.Variable]:
        """Accumulation state that is in no Keras file."""
        return [v for hook in self.hooks if hook.window for v in hook.window.own_state]

    def broadcast(self, training: bool) -> None:
        if self.group is None:
            return
        variables = list(self.model.weights)
        if training:
            self._build_optimizers_like_root(self.group)
            self.settle_windows()
            self._separate_seeds(self.group)
            variables += [*self._optimizer_variables(), *self.window_variables()]
        assign_from(self.group, self._shared(variables), self.root)

    def require_in_sync(self) -> None:
        require_equal(self.group, self._shared(self.model.trainable_weights))

    def moving_statistics(self) -> list[Any]:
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
        if self.group is None or not variables:
            return
        counts = self.group.exchange_json("moving statistics", self.samples_since_averaging)
        if any(counts):
            weight = tf.constant(self.samples_since_averaging / sum(counts))
            values = [local_copies(variable)[0].read_value() for variable in variables]
            means = reduce_tensors(values, Options(Sum), weight, [self.group])
            for variable, mean in zip(variables, means, strict=True):
                assign_locally(variable, mean)
        self.samples_since_averaging = 0

    def settle_windows(self) -> None:
        """Gives every replica the mean of a half-filled window's sums, which keeps their total.

        Then any one rank's copy can be saved or broadcast. If only some ranks have sums, they
        come from a file and are that mean already.
        """
        groups = [self.group] if self.group else []
        for window in (hook.window for hook in self.hooks if hook.window):
            empty = window.is_empty()
            if any(self.group.exchange_json("windows", empty) if self.group else [empty]):
                continue
            for variable in self._shared(window.variables):
                total = window.sums[identity(variable)]
                op, combine = (
                    (Max, tf.reduce_max) if is_overwritten(variable) else (Average, tf.reduce_mean)
                )
                local = combine(tf.stack(local_copies(total)), axis=0)
                assign_locally(total, reduce_tensors([local], Options(op), None, groups)[0])

    def _optimizer_variables(self) -> list[Any]:
        return [v for optimizer in optimizers_of(self.model) for v in optimizer.variables]

    def _shared(self, variables: list[Any]) -> list[Any]:
        own = set(map(identity, self.per_rank()))
        return [variable for variable in variables if identity(variable) not in own]

    def _build_optimizers_like_root(self, group: Group) -> None:
        """The root may have loaded optimizer state for which the others have no variables yet."""
        weights, optimizers = self.model.weights, optimizers_of(self.model)
        places = {identity(variable): index for index, variable in enumerate(weights)}
        built_for = [
            [places.get(identity(v)) for v in _compat.optimized_variables(optimizer)]
            for optimizer in optimizers
        ]
        wanted = group.exchange_json("optimizers", built_for)[self.root]
        with self.model.distribute_strategy.scope():
            for optimizer, indices in zip(optimizers, wanted, strict=False):
                if indices and not optimizer.built and set(indices) <= set(places.values()):
                    optimizer.build([weights[index] for index in indices])

    def _separate_seeds(self, group: Group) -> None:
        """Ranks that were given one seed would draw the same dropout masks."""
        seeds = [local_copies(v) for v in self.model.variables if is_seed(v)]
        own = b"".join(copies[0].numpy().tobytes() for copies in seeds)
        rank = int(group.engine.rank)
        if own in group.exchange(Call("seeds"), own)[:rank]:
            for copy in (copy for copies in seeds for copy in copies):
                copy.assign_add(tf.constant([rank * 1_000_003, 0], copy.dtype))
