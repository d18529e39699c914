"""Values in terms of rank and size. Rank r's gradient is 2r + 1, so two ranks have 1 | 3."""

import contextlib
import logging
import re

import keras
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.backends.compiling import CompilingBackend
from hvdtape._comm.backends.horovod import HorovodBackend
from hvdtape._comm.backends.mpi import MpiBackend
from hvdtape._comm.backends.nccl import NcclBackend
from hvdtape._comm.backends.shared_memory import SharedMemoryBackend
from hvdtape._comm.job import current
from hvdtape._native import library
from hvdtape._ops.codecs.half import HalfPrecision
from hvdtape._ops.codecs.int8 import Int8

RANK, SIZE = hvd.rank(), hvd.size()
OWN, MEAN, TOTAL = 2.0 * RANK + 1, float(SIZE), float(SIZE**2)
LAST = RANK == SIZE - 1
two_ranks = pytest.mark.skipif(SIZE != 2, reason="its values are those of two ranks")
several_ranks = pytest.mark.skipif(SIZE == 1, reason="needs ranks that can differ")
three_ranks = pytest.mark.skipif(SIZE < 3, reason="needs a set of several that is not the world")
DEVICE = "GPU:0" if tf.config.get_visible_devices("GPU") else "CPU:1"
# Each engine picks one of the two exchanges, so these name them.
FP16_BY_ALLREDUCE = HalfPrecision("fp16_by_allreduce", tf.float16, by_allreduce=True)
FP16_BY_ALLTOALL = HalfPrecision("fp16_by_alltoall", tf.float16, by_allreduce=False)
INT8_IN_TENSORFLOW = Int8("int8_in_tensorflow")  # As on a GPU.


def communicator():
    """The whole job's, once it has found out where its ranks are."""
    hvd.barrier()
    return current.job().communicator


BACKEND = communicator().backend if SIZE > 1 else None
IS_ONE_HOST, ON_NCCL = isinstance(BACKEND, SharedMemoryBackend), isinstance(BACKEND, NcclBackend)
HOSTS = [list(range(SIZE))] if IS_ONE_HOST else list(getattr(BACKEND, "hosts", ()))
"""The ranks that reduce through the same memory."""
on_one_host = pytest.mark.skipif(not IS_ONE_HOST, reason="needs shared memory")
on_nccl = pytest.mark.skipif(not ON_NCCL, reason="needs NCCL, or its stand-in")
on_mpi = pytest.mark.skipif(not isinstance(BACKEND, MpiBackend), reason="needs MPI between hosts")
as_one_program = pytest.mark.skipif(
    not (isinstance(BACKEND, CompilingBackend) and library.load().has_custom_calls),
    reason="needs shared memory, MPI or NCCL, and a TensorFlow whose custom calls are known",
)


def slow(*values, **options):
    """A costly variant of a test that the default suite runs in another form."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def many_draws(value):
    """The long form of a property test, which takes minutes and hardly depends on the engine."""
    return pytest.param(value, marks=[pytest.mark.slow, pytest.mark.many_draws])


def on_horovod(test):
    """For the path on which Horovod carries every message, as with Gloo or its own NCCL."""
    is_alone = isinstance(BACKEND, HorovodBackend) and not HOSTS
    return pytest.mark.graph_ops(
        pytest.mark.skipif(not is_alone, reason="needs Horovod alone")(test)
    )


@contextlib.contextmanager
def process_set(ranks):
    if len(ranks) == SIZE:
        yield hvd.global_process_set
        return
    added = hvd.add_process_set(ranks)
    yield added
    hvd.remove_process_set(added)


def weight(value=0.0, **options):
    return keras.Variable(tf.constant(value).numpy(), **options)


def sgd(**options):
    return keras.optimizers.SGD(1.0, **options)


def updates_of(optimizer):
    return int(getattr(optimizer, "inner_optimizer", optimizer).iterations)


def gradient(tape, variable, local):
    """The tape's gradient of a loss whose local gradient is `local`."""
    with tape:
        loss = tf.reduce_sum(variable * tf.cast(local, variable.dtype))
    return tape.gradient(loss, variable)


def mismatch(pattern):
    """In a graph, TensorFlow wraps the error in one of its own."""
    return pytest.raises((RuntimeError, tf.errors.OpError), match=pattern)


@contextlib.contextmanager
def logged(level=logging.WARNING, of_speed=False):
    """On a busy machine, a rank or the input may be called slow at any time."""
    messages, logger = [], logging.getLogger("hvdtape")
    handler, previous = logging.Handler(), logger.level
    handler.emit = lambda record: messages.append(record.getMessage())
    handler.addFilter(lambda record: of_speed or not re.search("is steadily|bounds", record.msg))
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous)
