"""Sends nests of tensors and arrays. Unlike a pickle, what a peer sends can run no code."""

import itertools
import json

import numpy as np
import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.communicator import Communicator
from hvdtape._compat import tf_compat
from hvdtape._compat.placement import HOST
from hvdtape._compat.types import Nest


def gather_nests(communicator: Communicator, name: str, own: Nest) -> list[Nest]:
    """Returns each member's nest. Arrays and numbers arrive as tensors, and None stays None."""
    with tf.device(HOST):
        return list(map(_unpack, communicator.exchange(Call(name), _pack(own))))


def _pack(nest: Nest) -> bytes:
    def as_tensor(part: Nest) -> Nest:
        return part if part is None or tf.is_tensor(part) else tf.constant(part)

    def spec_of(part: Nest) -> tf.TypeSpec | None:
        return None if part is None else tf.type_spec_from_value(part)

    tensors = tf.nest.map_structure(as_tensor, nest)
    parts = [tf_compat.encode_specs(tf.nest.map_structure(spec_of, tensors))]
    flat = tf.nest.flatten(tensors, expand_composites=True)
    parts += [tf.io.serialize_tensor(tensor).numpy() for tensor in flat if tensor is not None]
    return b"".join([json.dumps(list(map(len, parts))).encode(), b"\n", *parts])


def _unpack(message: bytes) -> Nest:
    lengths, _, body = message.partition(b"\n")
    edges = np.cumsum([0, *json.loads(lengths)]).tolist()
    parts = (body[start:stop] for start, stop in itertools.pairwise(edges))
    specs = tf_compat.decode_specs(next(parts))
    flat = tf.nest.flatten(specs, expand_composites=True)
    tensors = [
        None if spec is None else tf.io.parse_tensor(next(parts), spec.dtype) for spec in flat
    ]
    return tf.nest.pack_sequence_as(specs, tensors, expand_composites=True)
