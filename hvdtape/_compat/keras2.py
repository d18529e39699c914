"""Recognises Keras 2, which is the package `tf_keras`, and uses its private names."""

import os
from collections.abc import Sequence

import keras
import tensorflow as tf

from hvdtape._compat.private import attribute_name, get


def owns(value: object) -> bool:
    return any(kind.__module__.startswith("tf_keras.") for kind in type(value).__mro__)


def is_tf_keras() -> bool:
    """Whether `tf.keras` is Keras 2 in this process."""
    return os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")


def refuse(value: object, feature: str) -> None:
    if owns(value):
        raise TypeError(
            f"{feature} needs Keras 3, and this {type(value).__name__} is of Keras 2 (tf_keras). "
            "Use hvd.DistributedOptimizer and Horovod's callbacks, or make the model with "
            "`import keras`, as docs/porting.md describes."
        )


class AlsoForKeras2:
    """Adds to a Keras 3 callback the private methods that Keras 2's `fit` calls."""

    _supports_tf_logs = True

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks


def adopt_state(adapter: keras.Optimizer, variables: Sequence[tf.Variable], rate: object) -> None:
    """Marks a Keras 3 optimizer as built for `variables`, with `rate` as its learning rate."""
    vars(adapter)[attribute_name("Optimizer._trainable_variables")] = list(variables)
    vars(adapter)[attribute_name("Optimizer._learning_rate")] = rate


def adopt_counter(adapter: keras.Optimizer, counter: tf.Variable) -> None:
    vars(adapter)[attribute_name("Optimizer._iterations")] = counter


def legacy_slots(optimizer: object) -> dict[str, dict[str, tf.Variable]]:
    """Returns the slots of an optimizer from `optimizers.legacy`, by variable key and slot name."""
    return get(optimizer, "LegacyOptimizer2._slots")


def slots_in_keras_2(optimizer: object, variable: tf.Variable) -> list[tf.Variable]:
    key = get(variable, "Variable._unique_id")
    if hasattr(optimizer, "get_slot"):
        return list(legacy_slots(optimizer).get(key, {}).values())
    places = get(optimizer, "Optimizer2._index_dict")
    lists = [
        held
        for name, held in vars(optimizer).items()
        if isinstance(held, list) and len(held) == len(places) and key in places
        if name != attribute_name("Optimizer._variables") and not name.startswith("_self_")
    ]
    return [held[places[key]] for held in lists if isinstance(held[places[key]], tf.Variable)]
