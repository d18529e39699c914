"""A model's training state at one moment, kept where the variables live."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from hvdtape import _compat
from hvdtape._codecs.state import load_parts, named_parts
from hvdtape._keras.rates import rate_variables
from hvdtape._keras.state import BuiltFor, ModelState, optimizers_of
from hvdtape._traces import trace
from hvdtape._types import Variable
from hvdtape._variables import assign_locally, identity, is_seed, local_copies

RATE, SEED = "rate.", "seed."


class Snapshot(NamedTuple):
    """Values go by their variables' places, so they also fit a model that was made anew."""

    values: dict[str, tf.Tensor]
    built_for: BuiltFor

    def restore(self, state: ModelState, chosen: Callable[[str], bool] = bool) -> None:
        """Sets those variables whose names are `chosen`."""
        values = {name: value for name, value in self.values.items() if chosen(name)}
        if any(name.startswith("optimizer.") for name in values):
            state.build_optimizers(self.built_for)
        for name, variable in _named_variables(state).items():
            if name in values:
                assign_locally(variable, values[name])
        load_parts(state.model.weights, values)


class Camera:
    """A snapshot shares each variable's memory, and TensorFlow copies that at its next update."""

    def __init__(self, state: ModelState) -> None:
        variables = _named_variables(state) | named_parts(state.model.weights)
        self._names, self._built_for = list(variables), state.built_for()
        self._variables = [local_copies(variable)[0] for variable in variables.values()]
        self._shots = 0

    def take(self) -> Snapshot:
        self._shots += 1  # Tracing pays only for a camera that is used again.
        values = self._read() if self._shots == 1 else self._traced_read()
        return Snapshot(dict(zip(self._names, values, strict=True)), self._built_for)

    def _read(self) -> list[tf.Tensor]:
        return list(map(tf.convert_to_tensor, self._variables))

    @functools.cached_property
    def _traced_read(self) -> Callable[[], list[tf.Tensor]]:
        variables = self._variables
        graph = trace(lambda: list(map(tf.convert_to_tensor, variables)), [])
        return functools.partial(_compat.call_flat, graph, [])


def _named_variables(state: ModelState) -> dict[str, Variable]:
    model: keras.Model = state.model
    rates = rate_variables(model)
    groups = {
        "model.": model.weights,
        RATE: rates,
        SEED: list(filter(is_seed, model.variables)),
        "window.": state.window_variables(),
    }
    named_rates = set(map(identity, rates))
    for place, optimizer in enumerate(optimizers_of(model)):
        found = optimizer.variables if optimizer.built else []
        groups[f"optimizer.{place}."] = [v for v in found if identity(v) not in named_rates]
    return {f"{kind}{i}": v for kind, found in groups.items() for i, v in enumerate(found)}
