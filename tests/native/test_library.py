"""The C++ library with no job around it: its kernels, and its collectives under the sanitizers."""

import subprocess

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdtape._compat.ops import Max, Min, Product, Sum
from hvdtape._native import library
from hvdtape._native.ops import BLOCK, FORMATS, OPERATIONS
from hvdtape._ops.codecs import BY_NAME
from tests.gpu import libraries
from tests.support import jobs

SOURCES, TESTS = jobs.ROOT / "hvdtape/_native/src", jobs.ROOT / "tests/native"
TINY = np.finfo(np.float32).tiny
seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def test_tensorflow_orders_only_the_ops_that_wait_for_other_ranks():
    """A header that came after its call's messages would wait for ranks that wait for it."""
    ops, graph = library.load().ops, tf.Graph()
    with graph.as_default():
        begin, agree = (op([0], [tf.int32])[0].op for op in (ops.hvdtape_begin, ops.hvdtape_agree))
    assert (begin.op_def.is_stateful, agree.op_def.is_stateful) == (False, True)


@pytest.fixture(params=library.INSTRUCTIONS, scope="module")
def instructions(request):
    number = library.INSTRUCTIONS.index(request.param)
    if number > library.INSTRUCTIONS.index(library.best_instructions()):
        pytest.skip(f"This processor has no {request.param}.")
    return number


def reduce_block(instructions, name, values, op=Sum, factor=1.0, divisor=1, seed=0):
    """Returns each rank's row and then the result's, and the result."""
    native, number = library.load().functions, FORMATS.index(name)
    rows = np.empty((len(values) + 1, native.hvdtape_row_bytes(number)), np.uint8)
    result = np.empty(BLOCK, values.dtype)
    native.hvdtape_reduce_block(
        *(instructions, number, OPERATIONS.index(op), values.ctypes.data, len(values)),
        *(factor, divisor, seed, rows.ctypes.data, result.ctypes.data),
    )
    return rows, result


@st.composite
def blocks(draw):
    """One for each rank, at any magnitude, some with a wide spread, zeros, inf or NaN."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape, spread = (draw(st.integers(1, 5)), BLOCK), draw(st.sampled_from([1, 20, 200]))
    exponents = draw(st.integers(-140, 127)) - random.integers(0, spread, shape)
    values = np.ldexp(random.uniform(-2, 2, shape), exponents).astype(np.float32)
    extremes = [0.0, np.inf, -np.inf, np.nan, np.finfo(np.float32).max, TINY]
    for special in draw(st.lists(st.sampled_from(extremes), max_size=3)):
        values[random.integers(len(values)), random.integers(BLOCK)] = special
    return values


def flushed(values):
    return np.where(np.abs(values) < TINY, np.float32(0), values)


def peak(values):
    return (values.view(np.uint32) & 0x7FFFFFFF).max()


def through_half(dtype):
    def round_trip(values, seed, row):
        scale = np.float32(2.0 ** max(int(peak(values) >> 23) - 141, -126))
        return flushed(flushed(values / scale).astype(dtype).astype(np.float32) * scale)

    return round_trip


def scramble(value):
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        value = (value ^ value >> 15) * multiplier % 2**32
    return value ^ value >> 16


def through_int8(values, seed, row):
    exact = (peak(values).view(np.float32) / np.float32(126)).view(np.uint32)
    scale = np.uint32(np.clip((int(exact) >> 16) + 1, 0x80, 0x7C01) << 16).view(np.float32)
    walk = (scramble((row + scramble(seed)) % 2**32) + np.arange(BLOCK) * 0x9E3779B9) % 2**32
    noise = ((walk >> 8) / 2**24).astype(np.float32)
    codes = np.clip(np.floor(values * (np.float32(1) / scale) + noise), -126, 126)
    return np.where(np.isfinite(values), codes * scale, values)


ROUND_TRIPS = {
    "fp16": through_half(np.float16),
    "bf16": through_half(ml_dtypes.bfloat16),
    "int8": through_int8,
}


@pytest.mark.parametrize("name", ROUND_TRIPS)
@seeded
@given(blocks(), st.sampled_from([1, 0, 0.7]), st.integers(1, 5), st.integers(0, 2**32 - 1))
def test_a_codec_gives_the_bits_of_numpy(instructions, name, values, factor, divisor, seed):
    _, found = reduce_block(instructions, name, values, Sum, factor, divisor, seed)
    with np.errstate(all="ignore"):
        weighted = values * np.float32(factor) if factor else np.zeros_like(values)
        total = sum(ROUND_TRIPS[name](own, seed, rank) for rank, own in enumerate(weighted))
        expected = ROUND_TRIPS[name](total / np.float32(divisor), seed, len(values))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", ROUND_TRIPS)
@settings(seeded, max_examples=15)
@given(blocks(), st.integers(0, 2**32 - 1))
def test_the_rows_are_those_that_a_gpu_makes_and_reads(name, values, seed):
    # TensorFlow takes denormal numbers for zero.
    codec, values = BY_NAME[name], flushed(values)
    rows, _ = reduce_block(0, name, values, seed=seed)
    theirs = codec.encode(tf.constant(values), tf.constant(seed, tf.uint32))
    ours = rows[:-1].view(theirs.dtype.as_numpy_dtype)
    np.testing.assert_array_equal(codec.decode(tf.constant(ours)), codec.decode(theirs))


@pytest.mark.parametrize("name", FORMATS[:4])
@seeded
@given(blocks(), st.sampled_from(OPERATIONS), st.sampled_from([1, 0, 0.5]), st.integers(1, 5))
def test_exact_values_give_the_bits_of_numpy(instructions, name, floats, op, factor, divisor):
    is_float = "float" in name
    values = floats.astype(name) if is_float else floats.view(np.int32).astype(name)
    _, found = reduce_block(instructions, name, values, op, factor, divisor)
    plain = {Sum: np.add, Min: np.minimum, Max: np.maximum, Product: np.multiply}[op]
    with np.errstate(all="ignore"):
        weighted = values * factor if is_float else values
        total = plain.accumulate(weighted if factor else np.zeros_like(values), dtype=name)[-1]
        np.testing.assert_array_equal(found, total / divisor if is_float else total // divisor)


def compile_test(*arguments):
    command = ["c++", "-std=c++20", "-Wall", "-Wextra", "-Werror", f"-I{SOURCES}", *arguments]
    subprocess.run(command, check=True, timeout=jobs.DEADLINE)


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_collectives_under_a_sanitizer(sanitizers, tmp_path):
    names = (
        "exchanges",
        "group",
        "interrupts",
        "kernels",
        "ledger",
        "reductions",
        "segment",
        "shards",
    )
    # As one unit, which reads the standard headers only once.
    sources = [argument for name in names for argument in ("-include", SOURCES / f"{name}.cc")]
    options = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-Og", "-pthread"]
    compile_test(*options, *sources, TESTS / "collectives.cc", "-o", tmp_path / "test")
    result = jobs.Job([tmp_path / "test"]).finish()
    assert (result.status, result.output) == (0, "all hold\n")


def test_the_structs_for_xla_are_those_of_its_header():
    if not library.load().has_custom_calls:
        pytest.skip("This TensorFlow has another version of the interface, which is not used.")
    headers = tf.sysconfig.get_include()
    compile_test("-isystem", headers, "-fsyntax-only", TESTS / "ffi_layout.cc")


@libraries.needs_own_nccl
def test_the_declarations_for_cuda_and_nccl_are_those_of_their_headers():
    compile_test(*libraries.HEADERS, "-fsyntax-only", TESTS / "nvidia_layout.cc")
