"""Writes a native op as a custom call of XLA's.

Of TensorFlow's ops only `XlaCallModule` can ask for XLA's typed interface, and it takes a module.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

MODULE_VERSION = 9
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
      backend_config = {{{attributes}}},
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


def module(
    target: str,
    inputs: Sequence[Value],
    results: Sequence[Value],
    in_place: Mapping[int, int],
    settings: Sequence[int] = (),
) -> str:
    """Returns StableHLO for one custom call. `in_place` maps results to the inputs they
    overwrite."""
    names, types = [f"%x{index}" for index in range(len(inputs))], list(map(_type, inputs))
    words = ", ".join(str(int(word)) for word in settings)
    return _MODULE.format(
        target=target,
        attributes=f"settings = array<i64: {words}>" if settings else "",
        parameters=", ".join(map("{}: {}".format, names, types)),
        inputs=", ".join(names),
        input_types=", ".join(types),
        input_layouts=", ".join(map(_row_major, inputs)),
        results=", ".join(f"%y{index}" for index in range(len(results))),
        result_types=", ".join(map(_type, results)),
        result_layouts=", ".join(map(_row_major, results)),
        aliases=", ".join(_ALIAS.format(*pair) for pair in in_place.items()),
    )


def _type(value: Value) -> str:
    return f"tensor<{'x'.join([*map(str, value.shape), ELEMENT_TYPES[value.dtype]])}>"


def _row_major(value: Value) -> str:
    axes = value.shape.rank
    return f"dense<{list(reversed(range(axes))) or ''}> : tensor<{axes}xindex>"
