"""Writes a native op as a custom call of XLA's.

Of TensorFlow's ops only `XlaCallModule` can ask for XLA's typed interface, and it takes a module.
"""

import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._native.ops import NativeOp

_MODULE_VERSION = 9
_TOKEN = tf.TensorSpec([], tf.float32)
_ELEMENT_TYPES = {
    **{tf.as_dtype(f"float{bits}"): f"f{bits}" for bits in (16, 32, 64)},
    **{tf.as_dtype(f"int{bits}"): f"i{bits}" for bits in (16, 32, 64)},
    tf.uint8: "ui8",
}
_MODULE = """
module @hvdtape {{
  func.func public @main({parameters}) -> ({result_types}) {{
    {results} = stablehlo.custom_call @{target}({inputs}) {{
      api_version = 4 : i32,
      backend_config = {{settings = array<i64: {settings}>}},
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


def add(op: NativeOp, token: tf.Tensor, device: str) -> list[tf.Tensor]:
    """Adds the custom call. Returns a token, which is a float here, and then the results."""
    inputs, results = [token, *op.inputs], [_TOKEN, *op.results]
    aliases = {0: 0} | {result + 1: source + 1 for result, source in op.in_place.items()}
    names, types = [f"%x{index}" for index in range(len(inputs))], list(map(_type, inputs))
    module = _MODULE.format(
        target=f"Hvdtape{op.name}",
        settings=", ".join(str(int(word)) for word in op.settings),
        parameters=", ".join(map("{}: {}".format, names, types)),
        inputs=", ".join(names),
        input_types=", ".join(types),
        input_layouts=", ".join(map(_row_major, inputs)),
        results=", ".join(f"%y{index}" for index in range(len(results))),
        result_types=", ".join(map(_type, results)),
        result_layouts=", ".join(map(_row_major, results)),
        aliases=", ".join(
            _ALIAS.format(result if op.results else "", source)
            for result, source in aliases.items()
        ),
    )
    platform = "CUDA" if "GPU" in device else "CPU"
    return tf_compat.call_module(module, _MODULE_VERSION, platform, inputs, results)


def _type(value: tf.Tensor | tf.TensorSpec) -> str:
    return f"tensor<{'x'.join([*map(str, value.shape), _ELEMENT_TYPES[value.dtype]])}>"


def _row_major(value: tf.Tensor | tf.TensorSpec) -> str:
    axes = value.shape.rank
    return f"dense<{list(reversed(range(axes))) or ''}> : tensor<{axes}xindex>"
