"""Undoes what a trial run of a step has changed."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from hvdtape._compat import keras_compat
from hvdtape._compat.types import Variable
from hvdtape._compat.variables import VariableSet, as_rows, is_seed, local_copies

_EFFECTS = ("WriteFile", "Iterator", "Queue", "LookupTableInsert", "Save")
_PLAIN = (bool, int, float, np.number)


def lasting_effect(graph: tf.Graph) -> str | None:
    """Describes an effect of a traced step that cannot be undone, such as writing a file."""
    definition = graph.as_graph_def()
    bodies = [f.node_def for f in definition.library.function if "hvdtape" not in f.signature.name]
    nodes = (node for body in (definition.node, *bodies) for node in body)
    found = (n.op for n in nodes if n.op.startswith(_EFFECTS) and "hvdtape" not in n.name)
    return next((f"running it again would repeat its {kind} op" for kind in found), None)


@contextlib.contextmanager
def without_traces() -> Iterator[None]:
    """Runs functions eagerly, so that none of the user's keeps a trace that was made for a
    trial."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


@contextlib.contextmanager
def undoing(
    variables: Sequence[Variable], holders: Sequence[object]
) -> Iterator[Callable[[], None]]:
    """Yields a function that undoes one run. Seeds are restored only on exit, so randomness shows.

    It also restores the numbers and lists among the attributes of `holders`, in which an eager step
    may count.
    """
    small = VariableSet(v for v in variables if as_rows(v) is None)  # A trial changes no table.
    kept = [(v, c, c.read_value()) for v in small for c in local_copies(v)]
    attributes = [
        (vars(holder), name, value)
        for holder in holders
        for name, value in vars(holder).items()
        if isinstance(value, (*_PLAIN, list)) and not name.startswith("_") and name != "built"
    ]
    lists = [(value, len(value)) for *_, value in attributes if isinstance(value, list)]

    def undo(with_seeds: bool = False) -> None:
        for variable, own, value in kept:
            if with_seeds or not is_seed(variable):
                own.assign(value, read_value=False)
        for held, name, value in attributes:
            held[name] = value
        for items, length in lists:
            if len(items) > length and all(map(_is_a_number, items)):
                del items[length:]

    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(keras_compat.keeping_global_seeds())
        stack.enter_context(tf.summary.record_if(False))
        stack.callback(undo, with_seeds=True)
        yield undo


def _is_a_number(value: object) -> bool:
    return isinstance(value, (*_PLAIN, np.ndarray, tf.Tensor))
