"""Calls a step that is one program straight from Python.

`hvd.function` traces a graph around the program, which holds its header. Running that graph costs
a few tenths of a millisecond, mostly to pass between TensorFlow's threads. So a call from Python
only traces it, and launches the program by itself.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._compat.traces import Traced, Traces
from hvdtape._compat.types import Nest
from hvdtape._training.xla.plans import Plan

_PLAN = "hvdtape_plan"


def note_plan(plan: Plan) -> None:
    """Says that the graph being traced does nothing but follow this plan."""
    tf.compat.v1.add_to_collection(_PLAN, plan)


class FunctionWithShortcuts(tf_compat.function_class()):  # type: ignore[misc]
    def __call__(self, *args: Nest, **kwargs: Nest) -> Nest:
        tensors: list[tf.Tensor] = []
        if kwargs or not _is_plain_call() or (signature := _describe(args, tensors)) is None:
            return super().__call__(*args, **kwargs)
        known: list[Plan | None] = self._plans.get(signature, list)
        if not known:  # If the first call went through the graph, XLA would compile twice.
            known.append(_plan_of(self.get_concrete_function(*args), tensors))
        if known[0] and (shortcut := known[0].shortcut(tensors)):
            tf_compat.count_call_without_tracing(self)
            return shortcut()
        return super().__call__(*args)

    @property
    def _plans(self) -> Traces:
        if not hasattr(self, tf_compat.DERIVED):
            setattr(self, tf_compat.DERIVED, Traces(capacity=64))
        return getattr(self, tf_compat.DERIVED)


def _is_plain_call() -> bool:
    return tf.executing_eagerly() and not (
        tf.config.functions_run_eagerly()
        or tf_compat.a_tape_is_recording()
        or tf.distribute.has_strategy()
    )


def _describe(value: Nest, tensors: list[tf.Tensor]) -> tuple[object, ...] | None:
    """Returns what a trace depends on, and collects the tensors in the order of its inputs. Returns
    None if the value has a part that only TensorFlow knows how to compare."""
    kind = type(value)
    if kind is np.ndarray or isinstance(value, tf.Tensor):
        tensors.append(tensor := tf.convert_to_tensor(value) if kind is np.ndarray else value)
        return None if tensor.dtype in (tf.resource, tf.variant) else (tensor.dtype, tensor.shape)
    if value is None or kind in (bool, int, float, str):
        return kind, value
    if kind is dict and all(isinstance(key, str) for key in value):
        value = sorted(value.items())
    elif kind not in (tuple, list):
        return None
    parts = [_describe(part, tensors) for part in value]
    return None if None in parts else (kind, *parts)


def _plan_of(traced: Traced, tensors: Sequence[tf.Tensor]) -> Plan | None:
    # An input signature or a default may have made a tensor of something else, or changed a dtype.
    inputs = traced.inputs[: len(traced.inputs) - len(traced.captured_inputs)]
    fits = [tensor.dtype for tensor in inputs] == [tensor.dtype for tensor in tensors]
    return next(iter(traced.graph.get_collection(_PLAN)), None) if fits else None
