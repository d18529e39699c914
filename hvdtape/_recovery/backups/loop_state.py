"""Presents what a custom loop trains as one model, so that the code for `fit` serves it too."""

import random
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm.job import current
from hvdtape._compat import keras2, keras_compat, tf_compat
from hvdtape._compat.types import Nest, Variable
from hvdtape._compat.variables import VariableSet, is_variable, label
from hvdtape._fit.callbacks.states import UsersState, keeps_state
from hvdtape._fit.options import FitOptions
from hvdtape._fit.state import ModelState
from hvdtape._fit.trainer import is_unchecked, process_set_of
from hvdtape._recovery.backups.weights_file import Saved
from hvdtape._training.hook import hook_of
from hvdtape._training.marks import is_trained_locally
from hvdtape._training.optimizers import optimizers_of
from hvdtape._training.state.inventory import Entry, Inventory, Placement, Stateful

_GENERATORS = (keras.random.SeedGenerator, tf.random.Generator)


class LoopState:
    def __init__(self, parts: Sequence[object]) -> None:
        for part in parts:
            _require_usable(part)
        layers = [part for part in parts if isinstance(part, keras.Layer)]
        given = [part for part in parts if isinstance(part, keras.Optimizer)]
        metrics = [part for part in parts if isinstance(part, keras.Metric)]
        held = (part.state if isinstance(part, _GENERATORS) else part for part in parts)
        self.variables: list[Variable] = list(filter(is_variable, held))
        """The variables that were passed on their own. They may or may not be equal on all
        ranks."""
        models = [layer for layer in layers if isinstance(layer, keras.Model)]
        strategies = [
            *map(keras_compat.optimizer_strategy, given),
            *(m.distribute_strategy for m in models),
        ]
        with next(iter(strategies), tf.distribute.get_strategy()).scope():
            whole = _Whole(layers, given, metrics, self.variables)
            first = models[0] if models else _Whole([], [], [], [])
        optimizers = optimizers_of(whole)
        sets = [hook.options.process_set for hook in map(hook_of, optimizers) if hook]
        process_set = next(filter(None, [*sets, *map(process_set_of, models)]), None)
        self.state = ModelState(whole, current.members(whole.distribute_strategy, process_set))
        self.state.options = FitOptions(verify=not any(map(is_unchecked, models)))
        inside = set(map(id, [*keras_compat.layers_of(first), *optimizers_of(first)]))
        self.saved = Saved(
            first, [part for part in (*layers, *optimizers) if id(part) not in inside]
        )
        holders: list[Stateful] = [
            _GlobalGenerators(),
            *map(UsersState, filter(keeps_state, parts)),
        ]
        self._entries = [
            Entry(f"callback.loop.{place}", Placement.PER_RANK, holder)
            for place, holder in enumerate(holders)
        ]

    def inventory(self) -> Inventory:
        for variable in filter(is_trained_locally, self.state.model.weights):
            self.state.local.add(variable)
        return self.state.inventory(self._entries)

    def outline(self) -> dict[str, Nest]:
        """Describes the state. A backup fits only state with the same outline."""
        model = self.state.model
        return {
            "weights": len(model.weights),
            "optimizers": [type(found).__name__ for found in optimizers_of(model)],
            "metrics": [len(metric.variables) for metric in model.metrics],
            "other objects": len(self._entries) - 1,
        }

    def slots(self) -> list[int]:
        """How many variables each optimizer has, or 0 if it is not built."""
        return [len(found.variables) * found.built for found in optimizers_of(self.state.model)]

    def require_complete(self) -> None:
        known = VariableSet(self.state.model.weights)
        for optimizer in optimizers_of(self.state.model):
            for variable in keras_compat.optimized_variables(optimizer):
                if variable not in known:
                    raise ValueError(
                        f"The optimizer trains {label(variable)!r}, which no backup would hold. "
                        "Pass its model, or the variable, to hvd.Backup."
                    )


class _Whole(keras.Model):
    def __init__(
        self,
        layers: list[keras.Layer],
        optimizers: list[keras.Optimizer],
        metrics: list[keras.Metric],
        variables: list[Variable],
    ) -> None:
        super().__init__(name="hvdtape_state")
        self.parts, self.built = layers, True
        # Set past Keras's tracking, which would adopt these.
        self.__dict__.update(
            optimizers=optimizers, given_metrics=metrics, given_variables=variables
        )

    @property
    def weights(self) -> list[Variable]:
        return list(VariableSet([*super().weights, *self.given_variables]))

    @property
    def metrics(self) -> list[keras.Metric]:
        return list(self.given_metrics)


class _GlobalGenerators:
    """The global random generators of Python, of NumPy, and of TensorFlow's eager ops."""

    def get_training_state(self) -> Nest:
        eager = tf_compat.eager_generator()
        return [random.getstate(), np.random.get_state(), eager and eager.getstate()]

    def set_training_state(self, state: Nest) -> None:
        random.setstate(state[0])
        np.random.set_state(state[1])
        if (eager := tf_compat.eager_generator()) and state[2]:
            eager.setstate(state[2])


def _require_usable(part: object) -> None:
    keras2.refuse(part, "hvd.Backup")
    kinds = (keras.Layer, keras.Optimizer, keras.Metric, *_GENERATORS)
    if not (isinstance(part, kinds) or is_variable(part) or keeps_state(part)):
        raise TypeError(
            f"hvd.Backup cannot keep a {type(part).__name__}. Pass models, optimizers, metrics, "
            "variables, and objects with get_training_state and set_training_state. `every` is a "
            "keyword."
        )
    is_unbuilt = isinstance(part, keras.Layer) and not (part.built or part.weights)
    if is_unbuilt or (isinstance(part, keras.Metric) and not part.variables):
        raise ValueError(
            f"{getattr(part, 'name', part)!r} has no variables yet, so nothing could be restored. "
            "Build it, or call it once, before hvd.Backup."
        )
