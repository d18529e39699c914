"""Named values in NumPy's `.npz` format, with no pickle.

An array is stored under its name. Any other value is JSON under `NAME:json`, in which each tuple,
dict and array is a pair of that word and the content, and the arrays are under `NAME:N`.
"""

import io
import json
from collections.abc import Mapping
from typing import IO

import numpy as np

from hvdtape._compat.types import Json, Nest

_JSON = ":json"


def write(file: IO[bytes], values: Mapping[str, Nest]) -> None:
    arrays: dict[str, np.ndarray] = {}
    for name, value in values.items():
        if hasattr(value, "__array__"):
            arrays[name] = np.asarray(value)
        else:
            held: list[np.ndarray] = []
            arrays[name + _JSON] = np.array(json.dumps(_encode(value, held)).encode())
            arrays |= {f"{name}:{number}": array for number, array in enumerate(held)}
    # NumPy's format has no bfloat16, and float32 holds each one exactly.
    plain = {k: a.astype(np.float32) if a.dtype.kind == "V" else a for k, a in arrays.items()}
    np.savez(file, **plain)  # type: ignore[arg-type]


def read(file: IO[bytes]) -> dict[str, Nest]:
    arrays, values = dict(np.load(file, allow_pickle=False)), {}
    for name, array in arrays.items():
        if name.endswith(_JSON):
            name = name.removesuffix(_JSON)
            values[name] = _decode(json.loads(array.item()), arrays, f"{name}:")
        elif ":" not in name:
            values[name] = array
    return values


def pack(values: Mapping[str, Nest]) -> bytes:
    write(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def unpack(data: bytes) -> dict[str, Nest]:
    return read(io.BytesIO(data))


def copy_of(value: Nest) -> Nest:
    """Returns the value as it would come back from a file. Raises `TypeError` if it cannot be
    stored."""
    held: list[np.ndarray] = []
    encoded = _encode(value, held)
    return _decode(encoded, {str(number): np.array(a) for number, a in enumerate(held)}, "")


def _encode(value: Nest, held: list[np.ndarray]) -> Json:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return ["dict", [_encode(item, held) for item in value.items()]]
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, [_encode(item, held) for item in value]]
    if not hasattr(value, "__array__") or (array := np.asarray(value)).dtype.hasobject:
        raise TypeError(f"a {type(value).__name__}")
    held.append(array)
    return ["array", len(held) - 1]


def _decode(value: Json, arrays: Mapping[str, np.ndarray], prefix: str) -> Nest:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind == "array":
        return arrays[f"{prefix}{content}"]
    items = [_decode(item, arrays, prefix) for item in content]
    return dict(items) if kind == "dict" else tuple(items) if kind == "tuple" else items
