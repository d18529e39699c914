"""Compares the ranks' copies of variables. Every function here is collective.

Checksums travel first, and values only for a variable whose checksums differ.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._comm.monitors.drift import tolerance
from hvdtape._compat.checks import require
from hvdtape._compat.placement import HOST, on_host
from hvdtape._compat.types import Variable
from hvdtape._compat.variables import label, local_copies
from hvdtape._ops.collectives.tensors import broadcast
from hvdtape._ops.collectives.variables import call_on


def differing(workers: Communicator, variables: Sequence[Variable]) -> list[Variable]:
    """Returns the variables whose bits differ between ranks or replicas."""
    if _has_no_copies(workers, variables):
        return []
    return list(itertools.compress(variables, _differs(workers, variables).numpy()))


def require_close(
    workers: Communicator, variables: Sequence[Variable], problem: str
) -> list[Variable]:
    """Raises if a variable differs by more than rounding, and returns those that differ by less.

    `problem` is the message, with the variables' names in place of `{}`.
    """
    found = differing(workers, variables)
    own = [_distance(workers, local_copies(variable)) for variable in found]
    sizes = np.max(workers.exchange_json("differences", own), axis=0) if found else []
    pairs = zip(found, sizes, strict=True)
    if far := [f"{label(v)!r} by {size:.1e}" for v, size in pairs if size > tolerance(v)]:
        raise RuntimeError(problem.format(", ".join(far)))
    return found


def require_equal(communicator: Communicator, variables: Sequence[Variable]) -> None:
    """Raises unless the bits are equal. Unlike the rest of this file, it also works in a graph."""
    if _has_no_copies(communicator, variables):
        return
    with on_host():
        labels = tf.constant([repr(label(variable)) for variable in variables])
        found = tf.boolean_mask(labels, _differs(communicator, variables))
        names = tf.strings.reduce_join(found, separator=", ")
        message = tf.strings.join([
            "These variables differ between ranks: ",
            names,
            ". Broadcast them before the first step (hvd.broadcast_variables), and reduce every "
            "gradient, with hvd.DistributedGradientTape or hvd.DistributedOptimizer.",
        ])  # fmt: skip
        require(names == "", message, RuntimeError)


def _differs(communicator: Communicator, variables: Sequence[Variable]) -> tf.Tensor:
    """For each variable, whether its bits differ between members or replicas."""
    table = gather_checksums(communicator, variables)
    with tf.device(HOST):
        return tf.reduce_any(table != table[:1], axis=0)


def gather_checksums(communicator: Communicator, variables: Sequence[Variable]) -> tf.Tensor:
    """Returns a table with a column for each variable, and a row for each replica of each
    member."""
    copies = [local_copies(variable) for variable in variables]
    replicas = max(map(len, copies))
    with tf.device(HOST):
        sums = [[_checksum(copy) for copy in found] * (replicas // len(found)) for found in copies]
        table = tf.transpose(tf.convert_to_tensor(sums))
        call = dataclasses.replace(call_on("assert_in_sync", variables), on_host=True)
        return communicator.run(call, lambda wire, own: [wire.gather_rows(*own).done()], [table])[0]


def _checksum(variable: tf.Variable) -> tf.Tensor:
    return tf.bitcast(tf.fingerprint(tf.expand_dims(variable, 0))[0], tf.int64)


def _has_no_copies(workers: Communicator, variables: Sequence[Variable]) -> bool:
    return not variables or (workers.is_alone and all(len(local_copies(v)) == 1 for v in variables))


def _distance(workers: Communicator, copies: Sequence[tf.Variable]) -> float:
    """The largest distance from the first rank's copy, over the largest value in that copy."""
    first = copies[0].read_value()
    expected = np.asarray(broadcast(workers, first, 0), np.float64)
    values = np.array([copy.numpy() for copy in copies], np.float64)
    with np.errstate(all="ignore"):
        is_same = (values == expected) | (np.isnan(values) & np.isnan(expected))
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        sizes = np.where(is_same, 0, np.abs(values - expected) / largest)
    return float(np.nan_to_num(sizes.max(), nan=np.inf, posinf=np.inf))
