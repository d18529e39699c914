"""Compiles a step whole, collectives and all, if those are reductions in shared memory.

XLA orders ops by their data alone, and uses a variable's memory for anything once it has read the
value. So a program that failed in a collective would leave garbage in variables. To prevent that,
the last call gets as inputs the old values of all that the step writes, and the results that are
computed from those. XLA may still copy a value and reuse its memory, as it does for counters.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import tensorflow as tf

from hvdtape._comm.engines.launcher import is_elastic
from hvdtape._compat import tf_compat
from hvdtape._compat.placement import is_outside_xla, runs_on_host
from hvdtape._compat.traces import Traced
from hvdtape._compat.types import Nest
from hvdtape._native import library
from hvdtape._native.custom_calls import ELEMENT_TYPES, MODULE_VERSION, Value, module

if TYPE_CHECKING:
    from tensorflow.core.framework.function_pb2 import FunctionDef

_AGREE, _SHARE, _REDUCTIONS = "HvdtapeAgree", "HvdtapeShare", ("HvdtapeAllreduce", "HvdtapeReduce")
_NATIVE = (_AGREE, *_REDUCTIONS, _SHARE, "HvdtapeEnd")
_BOOKKEEPING = ("Const", "Identity", "Placeholder", "ReadVariableOp", "AssignAddVariableOp")
_FIRST_TENSOR = 3  # The index of the first tensor among a reduction's inputs.
# XLA must copy what is written before the last collective. Beyond this, cutting the step is better.
_MOST_COPIED_BYTES = 4 << 20


class _Written(NamedTuple):
    argument: int
    spec: tf.TensorSpec
    writers: list[tf.Operation]


class OneProgram(NamedTuple):
    whole: Traced
    native: list[tf.Operation]
    written: list[_Written]

    def call(self) -> Nest:
        """Adds a call of the program to the current graph."""
        with tf_compat.stop_recording():
            results = self.whole()
        operations = tf.compat.v1.get_default_graph().get_operations()
        call = next(op for op in reversed(operations) if op.type == "StatefulPartitionedCall")
        tf_compat.redirect_call(call, self.whole, self._definition())
        return results

    def _definition(self) -> "FunctionDef":
        definition = type(self.whole.function_def)()
        definition.CopyFrom(self.whole.function_def)
        definition.signature.name += "_in_one_program"
        nodes = {node.name: node for node in definition.node_def}
        old_values = {}
        for argument, spec, writers in self.written:
            handle = definition.signature.input_arg[argument].name
            read = definition.node_def.add(name=f"hvdtape_old_{handle}", op="ReadVariableOp")
            read.input.append(handle)
            read.attr["dtype"].type = spec.dtype.as_datatype_enum
            old_values[f"{read.name}:value:0"] = spec
            for writer in writers:
                nodes[writer.name].input.append(f"^{read.name}")
        holder = self._holder()
        old_values |= self._early_results(definition, holder)
        for index, op in enumerate(self.native):
            more: dict[str, Value] = dict(old_values) if op is holder else {}
            if index:  # Each takes the token of the one before, whatever its process set.
                nodes[op.name].input[0] = f"{self.native[index - 1].name}:output:0"
            if op.type == _AGREE and (following := self.native[index + 1]).type in _REDUCTIONS:
                # The wait must not begin before the backward pass ends, with its last gradient.
                more[nodes[following.name].input[_FIRST_TENSOR]] = following.inputs[_FIRST_TENSOR]
            _make_custom_call(nodes[op.name], op, more)
        return definition

    def _early_results(self, definition: "FunctionDef", holder: tf.Operation) -> dict[str, Value]:
        """Returns the results that do not depend on `holder`, such as the loss. Unless they are
        computed before the update, XLA copies the weights for them."""
        later = {holder}
        for op in self.whole.graph.get_operations():
            if not later.isdisjoint([*(tensor.op for tensor in op.inputs), *op.control_inputs]):
                later.add(op)
        nodes = {node.name: node for node in definition.node_def}
        sources = {output.op.name: output.op.inputs[0] for output in self.whole.graph.outputs}
        return {
            nodes[name].input[0]: tensor
            for name, tensor in sources.items()
            if tensor.op not in later and tensor.shape.is_fully_defined()
            if tensor.dtype in ELEMENT_TYPES
        }

    def _holder(self) -> tf.Operation:
        """Returns the op that holds on to the variables' old values.

        It is the last call's first reduction, so that updates can free gradients during the others.
        Only a lost rank can fail those. An elastic job survives that, so there it is the last.
        """
        agree, *reductions, _ = _last_call(self.native)
        return reductions[-1 if is_elastic() else 0] if reductions else agree


def as_one_program(whole: Traced, uncompiled: Sequence[tf.Operation]) -> OneProgram | None:
    """Returns the step as one program, or None if it must be cut. `uncompiled` are its ops that are
    marked to stay outside XLA, or that contain such ops."""
    native = [op for op in uncompiled if op.type in _NATIVE]
    is_plain = all(
        is_outside_xla(op.name) and op.type in _NATIVE + _BOOKKEEPING for op in uncompiled
    )
    if not (native and is_plain and library.load().has_custom_calls and runs_on_host()):
        return None
    written = _written(whole.graph)
    values = [*(t for op in native for t in op.inputs), *(found.spec for found in written)]
    if not all(v.shape.is_fully_defined() and v.dtype in ELEMENT_TYPES for v in values):
        return None
    operations = whole.graph.get_operations()
    earlier = set(operations[: operations.index(_last_call(native)[-1])])
    copied = [found.spec for found in written if not earlier.isdisjoint(found.writers)]
    copied_bytes = sum(spec.shape.num_elements() * spec.dtype.size for spec in copied)
    return OneProgram(whole, native, written) if copied_bytes <= _MOST_COPIED_BYTES else None


def _make_custom_call(
    node: tf.compat.v1.NodeDef, op: tf.Operation, more_inputs: Mapping[str, Value]
) -> None:
    """Rewrites `node`, the definition of `op`, as a custom call. The call ignores `more_inputs`,
    but XLA must compute them before it."""
    inputs, results = [*op.inputs, *more_inputs.values()], op.outputs
    # An allreduce's results, after the token, take the memory of its last inputs.
    reduced = range(1, len(results) if op.type == "HvdtapeAllreduce" else 0)
    in_place = {index: index + len(op.inputs) - len(results) for index in reduced}
    node.input[len(op.inputs) : len(op.inputs)] = more_inputs
    node.op = "XlaCallModule"
    node.attr["module"].s = module(op.type, inputs, results, in_place).encode()
    node.attr["version"].i = MODULE_VERSION
    node.attr["platforms"].list.s.append(b"CPU")
    node.attr["Tin"].list.type[:] = [value.dtype.as_datatype_enum for value in inputs]
    node.attr["Sout"].list.shape.extend(value.shape.as_proto() for value in results)


def _last_call(native: Sequence[tf.Operation]) -> Sequence[tf.Operation]:
    """Returns the ops of the last call that can fail. One that only gathers updated weights cannot,
    since the ranks have agreed before it."""
    starts = [index for index, op in enumerate(native) if op.type == _AGREE]
    calls = [native[first:end] for first, end in itertools.pairwise([*starts, len(native)])]
    return next((call for call in reversed(calls) if call[1].type != _SHARE), calls[0])


def _written(graph: tf.Graph) -> list[_Written]:
    handles = [(i, tensor) for i, tensor in enumerate(graph.inputs) if tensor.dtype == tf.resource]
    return [
        _Written(argument, tf_compat.variable_spec(handle), writers)
        for argument, handle in handles
        if (writers := [op for op in handle.consumers() if tf_compat.writes(op, handle)])
    ]
