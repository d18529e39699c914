"""Named arrays as bytes, with no pickle."""

import io

import numpy as np

from hvdtape._collectives.tensors import broadcast_bytes
from hvdtape._runtime.communicator import Communicator
from hvdtape._types import Nest


def pack(arrays: dict[str, np.ndarray]) -> bytes:
    # NumPy's format has no bfloat16, and float32 holds each one exactly.
    plain = {k: a.astype(np.float32) if a.dtype.kind == "V" else a for k, a in arrays.items()}
    buffer = io.BytesIO()
    np.savez(buffer, **plain)  # type: ignore[arg-type]
    return buffer.getvalue()


def unpack(data: bytes) -> dict[str, np.ndarray]:
    return dict(np.load(io.BytesIO(data), allow_pickle=False))


def broadcast_arrays(
    hosts: Communicator, arrays: dict[str, Nest], root: int, name: str
) -> dict[str, np.ndarray]:
    """The root's arrays, tensors or variables, which the others need not know of."""
    is_root = hosts.engine.rank == root
    own = pack({key: np.asarray(value) for key, value in arrays.items()}) if is_root else b""
    return unpack(broadcast_bytes(hosts, own, root, name))
