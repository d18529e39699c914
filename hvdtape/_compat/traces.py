"""Keeps what is costly to make, such as traced graphs, for as long as its owner is open."""

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias, TypeVar, cast

import tensorflow as tf

Traced: TypeAlias = tf.types.experimental.ConcreteFunction
_Value = TypeVar("_Value")


class Traces:
    """A cache that drops its least recently used entry when it exceeds `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: collections.OrderedDict[Hashable, object] = collections.OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        value = self._entries[key] = self._entries.pop(key) if key in self._entries else make()
        if len(self._entries) > self._capacity:
            self._entries.popitem(last=False)
        return cast(_Value, value)

    def clear(self) -> None:
        self._entries.clear()


def with_stack_room(work: Callable[[], _Value]) -> _Value:
    """Runs `work` with a large block of Python stack, which makes tracing up to twice as fast.

    CPython allocates frames in chunks of 16 KB, and maps and unmaps a chunk each time that a call
    crosses into it. This function's frame is so large that its chunk holds all of a trace's frames.
    """
    return work()


with_stack_room.__code__ = with_stack_room.__code__.replace(co_stacksize=1 << 16)


def trace(
    function: Callable[..., object],
    specs: Sequence[tf.TensorSpec],
    jit_compile: bool = False,
    attributes: Mapping[str, bool] | None = None,
) -> Traced:
    """Traces a function as a separate graph, with no device or scope from the one being traced."""
    with tf.init_scope(), tf.device(None):
        wrapped = tf.function(
            function, autograph=False, jit_compile=jit_compile, experimental_attributes=attributes
        )
        return wrapped.get_concrete_function(*specs)


def call_as_op(function: Traced, arguments: Sequence[tf.Tensor] = ()) -> tf.Operation:
    """Adds a call to the current graph, as one op that counts as writing all its variables."""
    function.add_to_graph()
    found = tf.raw_ops.StatefulPartitionedCall(
        args=[*arguments, *function.captured_inputs],
        Tout=[output.dtype for output in function.outputs],
        f=function,
    )
    return found[0].op if function.outputs else found
