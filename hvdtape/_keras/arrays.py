"""Named arrays as bytes, with no pickle."""

import io

import numpy as np


def pack(arrays: dict[str, np.ndarray]) -> bytes:
    # NumPy's format has no bfloat16, and float32 holds each one exactly.
    plain = {k: a.astype(np.float32) if a.dtype.kind == "V" else a for k, a in arrays.items()}
    buffer = io.BytesIO()
    np.savez(buffer, **plain)  # type: ignore[arg-type]
    return buffer.getvalue()


def unpack(data: bytes) -> dict[str, np.ndarray]:
    return dict(np.load(io.BytesIO(data), allow_pickle=False))
