"""Turns the node of a native op into a custom call of XLA's.

Of TensorFlow's ops only `XlaCallModule` can ask for XLA's typed interface, and it takes a module.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

ELEMENT_TYPES = {
    tf.bool: "i1",
    tf.bfloat16: "bf16",
    **{tf.as_dtype(f"float{bits}"): f"f{bits}" for bits in (16, 32, 64)},
    **{tf.as_dtype(f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{tf.as_dtype(f"uint{bits}"): f"ui{bits}" for bits in (8, 16, 32, 64)},
}
Value: TypeAlias = tf.Tensor | tf.TensorSpec
_MODULE = """
module @hvdtape {{
  func.func public @main({parameters}) -> ({result_types}) {{
    {results} = stablehlo.custom_call @{target}({inputs}) {{
      api_version = 4 : i32,
      backend_config = {{}},
      has_side_effect = true,
      operand_layouts = [{input_layouts}],
      result_layouts = [{result_layouts}],
      output_operand_aliases = [{aliases}]
    }} : ({input_types}) -> ({result_types})
    return {results} : {result_types}
  }}
}}
"""
_ALIAS = (
    "#stablehlo.output_operand_alias<"
    "output_tuple_indices = [{}], operand_index = {}, operand_tuple_indices = []>"
)


def make_custom_call(
    node: tf.compat.v1.NodeDef, op: tf.Operation, more_inputs: Mapping[str, Value]
) -> None:
    """`node` is that of `op` in a function's definition. The call does not use `more_inputs`,
    but XLA must have them ready for it."""
    inputs, results = [*op.inputs, *more_inputs.values()], op.outputs
    node.input[len(op.inputs) : len(op.inputs)] = more_inputs
    node.op = "XlaCallModule"
    node.attr["module"].s = _module(op, inputs, results).encode()
    node.attr["version"].i = 9
    node.attr["platforms"].list.s.append(b"CPU")
    node.attr["Tin"].list.type[:] = [value.dtype.as_datatype_enum for value in inputs]
    node.attr["Sout"].list.shape.extend(value.shape.as_proto() for value in results)


def _module(op: tf.Operation, inputs: Sequence[Value], results: Sequence[Value]) -> str:
    names, types = [f"%x{index}" for index in range(len(inputs))], list(map(_type, inputs))
    # An allreduce's results, after the token, take the memory of its last inputs.
    in_place = range(1, len(results) if op.type == "HvdtapeAllreduce" else 0)
    offset = len(op.inputs) - len(results)
    return _MODULE.format(
        target=op.type,
        parameters=", ".join(map("{}: {}".format, names, types)),
        inputs=", ".join(names),
        input_types=", ".join(types),
        input_layouts=", ".join(map(_row_major, inputs)),
        results=", ".join(f"%y{index}" for index in range(len(results))),
        result_types=", ".join(map(_type, results)),
        result_layouts=", ".join(map(_row_major, results)),
        aliases=", ".join(_ALIAS.format(index, index + offset) for index in in_place),
    )


def _type(value: Value) -> str:
    return f"tensor<{'x'.join([*map(str, value.shape), ELEMENT_TYPES[value.dtype]])}>"


def _row_major(value: Value) -> str:
    axes = value.shape.rank
    return f"dense<{list(reversed(range(axes))) or ''}> : tensor<{axes}xindex>"
