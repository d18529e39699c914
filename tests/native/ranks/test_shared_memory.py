"""The native core: on one host, between hosts, and inside XLA."""

import functools
import os
import stat
import threading
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm import locality
from hvdtape._comm.backends.horovod import HorovodBackend
from hvdtape._comm.backends.shared_memory import SharedMemoryWire
from hvdtape._comm.engines.mpi import MpiEngine
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._comm.route import Route
from hvdtape._compat.ops import Sum
from hvdtape._native.group import Address
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.reducer import reduce_tensors
from tests.support.models import assert_close, assert_same_weights, compiled, dense
from tests.support.profiles import programs_of
from tests.support.world import (
    BACKEND,
    HOSTS,
    LAST,
    MEAN,
    ON_NCCL,
    OWN,
    RANK,
    SIZE,
    TOTAL,
    as_one_program,
    communicator,
    logged,
    mismatch,
    on_one_host,
    several_ranks,
    three_ranks,
    weight,
)

pytestmark = several_ranks
# Many rounds, with ends that fill no block, no part and no chunk.
LENGTHS = (300_001, 0, 255, 70_000)


def drawn(rank, dtype):
    random = np.random.default_rng(rank)
    return [random.integers(-9, 9, length).astype(dtype) for length in LENGTHS]


def segments():
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [link for link in links if "memfd:hvdtape" in str(link.readlink())]


@pytest.mark.contract
def test_the_ranks_take_the_path_that_the_launch_asked_for():
    names = os.environ.get("TEST_HOSTS", "a" * SIZE)
    hosts = [[r for r in range(SIZE) if names[r] == name] for name in dict.fromkeys(names)]
    is_off = os.environ.get("HVDTAPE_SHARED_MEMORY") == "0" or len(hosts) == SIZE
    has_gpu = "TEST_NCCL" in os.environ or bool(tf.config.get_visible_devices("GPU"))
    assert ([] if is_off or has_gpu else hosts) == HOSTS
    assert (has_gpu and os.environ.get("HVDTAPE_NCCL") != "0") == ON_NCCL


@pytest.mark.contract
@pytest.mark.many_ranks
@pytest.mark.parametrize(
    ("dtype", "op", "plain"),
    [
        ("float32", hvd.Sum, np.sum),
        ("float64", hvd.Max, np.max),
        ("int32", hvd.Min, np.min),
        ("int64", hvd.Product, np.prod),
    ],
)
def test_long_tensors_are_exact_and_the_inputs_stay(dtype, op, plain):
    own = list(map(tf.constant, drawn(RANK, dtype)))
    found = hvd.grouped_allreduce(own, op=op)
    for index, parts in enumerate(zip(*(drawn(r, dtype) for r in range(SIZE)), strict=True)):
        np.testing.assert_array_equal(found[index], plain(parts, axis=0))
        np.testing.assert_array_equal(own[index], parts[RANK])


@pytest.mark.contract
@pytest.mark.many_ranks
@pytest.mark.parametrize("compression", ["none", "fp16"])
def test_a_result_takes_its_inputs_memory_only_if_nothing_else_reads_that(compression, any_mode):
    @any_mode
    def step(own):
        fresh = [tensor * 2 for tensor in own]
        totals = hvd.grouped_allreduce(fresh, op=hvd.Sum, compression=compression)
        return totals[0], totals[-1] - fresh[-1]

    first, last = step(list(map(tf.constant, drawn(RANK, "float32"))))
    sums = np.sum([np.concatenate(drawn(r, "float32")) for r in range(SIZE)], axis=0) * 2
    np.testing.assert_array_equal(first, sums[: LENGTHS[0]])
    np.testing.assert_array_equal(last, sums[-LENGTHS[-1] :] - 2 * drawn(RANK, "float32")[-1])


@pytest.mark.contract
@pytest.mark.parametrize(("compression", "bits"), [("fp16", 11), ("bf16", 8)])
def test_a_format_that_is_asked_for_is_honoured(compression, bits):
    if ON_NCCL and compression == "bf16":
        pytest.skip("NCCL rounds at each addition, so it gets the finer float16")
    own = np.random.default_rng(RANK).uniform(1, 2, 1000).astype("float32")
    mean = hvd.allreduce(own, compression=compression).numpy()
    if ON_NCCL:  # It rounds the sum, which is divided in float32.
        assert_close(mean * SIZE, (mean * SIZE).astype("float16"))
        return
    mantissas = mean * 2 ** (bits - 1)
    assert (mantissas % 1 == 0).all()
    assert (mantissas % 2 == 1).any()


@pytest.mark.contract
@pytest.mark.parametrize(("compression", "row_bytes"), [("none", 1024), ("fp16", 514)])
def test_a_host_sends_what_one_rank_in_its_place_would(compression, row_bytes, monkeypatch):
    if not (HOSTS and isinstance(BACKEND, HorovodBackend)):
        pytest.skip("needs several hosts that share memory, and Horovod between them")
    engine, rows, sent = communicator().engine, 60 * SIZE, []
    (host,) = (host for host in HOSTS if RANK in host)
    alltoall = engine.alltoall

    def watched(tensor, key, splits):
        sent.append(int(np.delete(splits, host).sum()))
        return alltoall(tensor, key, splits)

    monkeypatch.setattr(engine, "alltoall", watched)
    total = hvd.allreduce(tf.fill([rows, 256], OWN), compression=compression)
    assert_close(total, np.full((rows, 256), MEAN))
    # Each shard leaves every host but its owner's, and returns to it.
    assert sum(hvd.allgather_object(sum(sent))) == 2 * (len(HOSTS) - 1) * rows * row_bytes


@pytest.mark.contract
@pytest.mark.many_ranks
@pytest.mark.skipif(ON_NCCL, reason="its buckets are padded")
@pytest.mark.parametrize(("compression", "width"), [("fp16", 2), ("int8", 1)])
def test_small_tensors_send_no_padding_and_keep_their_own_scales(compression, width):
    sizes = [1, 64, 255, 257, 0, 600] * 5
    scales = np.logspace(-20, 20, len(sizes))
    own = [
        tf.fill([size], np.float32(OWN * scale)) for size, scale in zip(sizes, scales, strict=True)
    ]
    before = hvd.stats().bytes_sent
    means = hvd.grouped_allreduce(own, compression=compression)
    sent = (hvd.stats().bytes_sent - before) * SIZE / (2 * (SIZE - 1))
    assert sent == pytest.approx(sum(width * size + 2 * -(-size // 256) for size in sizes), 0.01)
    for mean, size, scale in zip(means, sizes, scales, strict=True):
        assert_close(mean / np.float32(scale), np.full(size, MEAN), 3e-2)


@pytest.mark.skipif(not hvd.mpi_enabled(), reason="the second communicator needs MPI")
def test_ranks_find_each_other_without_a_boot_id(monkeypatch, tmp_path):
    monkeypatch.setattr(locality, "_BOOT_ID", tmp_path / "hidden")
    second = ProcessCommunicator(MpiEngine(), timeout=120)
    (total,) = reduce_tensors(Route(workers=second), [tf.constant(OWN)], ReduceOptions(Sum))
    second.close()
    assert_close(total, TOTAL)
    assert type(second.backend) is type(BACKEND)


@on_one_host
def test_the_segment_is_private_small_and_has_no_name():
    found = [link.stat() for link in segments()]
    assert found
    assert {(stat.S_IMODE(status.st_mode), status.st_nlink) for status in found} == {(0o600, 0)}
    assert max(status.st_size for status in found) <= SIZE << 19


@on_one_host
@pytest.mark.skipif(not hvd.mpi_enabled(), reason="the second communicator needs MPI")
def test_if_one_rank_cannot_open_the_segment_all_go_on_without_it(monkeypatch):
    make = Address.of_new_segment
    monkeypatch.setattr(Address, "of_new_segment", lambda: make()._replace(inode=0))
    before, second = len(segments()), ProcessCommunicator(MpiEngine(), timeout=120)
    with logged() as messages:
        (total,) = reduce_tensors(Route(workers=second), [tf.constant(OWN)], ReduceOptions(Sum))
    second.close()
    assert_close(total, TOTAL)
    assert (second.backend.hosts, len(segments())) == ((), before)
    assert ["rank 1 cannot open the segment" in text for text in messages] == [True] * (RANK == 0)


@on_one_host
@three_ranks
@pytest.mark.process_sets
def test_a_set_that_is_removed_gives_its_segment_back():
    before, pair = len(segments()), hvd.add_process_set([0, 1])
    assert len(segments()) == before + (RANK < 2)
    hvd.remove_process_set(pair)
    assert len(segments()) == before


@on_one_host
@pytest.mark.parametrize(
    "wrap", [tf.function, hvd.function(jit_compile=True)], ids=["graph", "xla"]
)
def test_waves_give_the_mean_and_hold_back_only_what_nothing_else_needs(wrap, monkeypatch):
    monkeypatch.setattr(
        SharedMemoryWire, "pacing", SharedMemoryWire.pacing._replace(least_wave_bytes=1)
    )
    variables = [tf.Variable(tf.eye(8)) for _ in range(5)]

    def gradients(own, reduce):
        with tf.GradientTape() as tape:
            loss = functools.reduce(tf.matmul, variables, own)
        first, second, *rest = tape.gradient(loss, variables)
        with tf.control_dependencies([second]):  # The first wave needs it.
            return reduce([first, second, *rest[:-1], tf.identity(rest[-1])])

    step = wrap(functools.partial(gradients, reduce=hvd.grouped_allreduce))
    assert_close(step(tf.fill([1, 8], OWN)), gradients(tf.fill([1, 8], MEAN), list))
    if wrap is tf.function:
        operations = step.get_concrete_function(tf.ones([1, 8])).graph.get_operations()
        waiting = [op for op in operations if op.type == "MatMul" and op.control_inputs]
        assert [op.control_inputs[0].type for op in waiting] == ["HvdtapeAllreduce"] * 2


@as_one_program
def test_a_step_is_one_program_and_equals_one_process():
    def make(norm):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Embedding(9, 4), keras.layers.Flatten(), norm(), dense(1, 1)]
        model = keras.Sequential([keras.Input((2,), dtype="int32"), *layers])
        return compiled(model)

    model, reference = make(hvd.SyncBatchNormalization), make(keras.layers.BatchNormalization)
    optimizer = hvd.DistributedOptimizer(model.optimizer)
    optimizer.build(model.trainable_variables)

    @hvd.function(jit_compile=True)
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    random = np.random.default_rng(0)
    data = random.integers(0, 9, (4 * SIZE, 2)), random.normal(size=(4 * SIZE, 1)).astype("float32")
    for _ in range(2):
        assert programs_of(lambda: step(*hvd.shard(data))) == 1
        reference.train_on_batch(*data)
    assert_same_weights(model, reference, 1e-5)


@pytest.mark.graph_ops
@pytest.mark.parametrize("kind", ["SGD", "AdamW", "Lamb", "Adafactor"])
def test_a_mismatch_under_xla_leaves_the_weights_alone_although_decay_needs_no_gradient(kind):
    def make(size):
        variable = weight(np.ones((size, 64), "float32"))
        optimizer = getattr(keras.optimizers, kind)(0.1, weight_decay=0.5)
        optimizer.build([variable])

        @hvd.function(jit_compile=True)
        def step(x):
            with hvd.DistributedGradientTape() as tape:
                loss = tf.reduce_sum(variable * x)
            optimizer.apply([tape.gradient(loss, variable)], [variable])

        return [variable, *optimizer.variables[1:]], step

    state, step = make(64 + LAST)
    before = [v.numpy() for v in state]
    with mismatch("Ranks disagree on tensor 0 of gradients"):
        step(tf.constant(OWN))
    assert communicator().ledger.read().waiting_in is None
    assert_close([v.numpy() for v in state], before, 0)


@as_one_program
def test_python_goes_on_while_a_check_waits_for_a_variable_that_xla_holds(shared_folder):
    w, optimizer = weight(), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    step = hvd.function(lambda: optimizer.apply([tf.constant(OWN)], [w]), jit_compile=True)
    step()
    check, sign = communicator().finite_check, shared_folder / "sign of life"
    if RANK == 0:
        threading.Timer(0.2, check.look_everywhere).start()
        threading.Timer(0.6, sign.touch).start()
    deadline = time.monotonic() + 60
    while RANK and not sign.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    has_seen_it = RANK == 0 or sign.exists()
    step()
    assert all(hvd.allgather_object(has_seen_it))
