"""What every backend must do, in terms of its wire alone.

Each check takes `run`, which calls `body(wire, *inputs)` on every member. Its `inputs` is a
function of the member, and it returns each local member's results, by member.
"""

import numpy as np
import tensorflow as tf

from hvdtape._comm.ownership import Part, Piece
from hvdtape._comm.payloads import Terms
from hvdtape._comm.weights import Weight
from hvdtape._compat.ops import Max, Min, Product, Sum
from hvdtape._ops.codecs import BY_NAME
from tests.support.models import assert_close

MOVED = ["bool", "int8", "bfloat16", "float16", "int32", "float32", "uint64", "complex128"]
REDUCED = ["uint8", "int16", "int32", "int64", "bfloat16", "float16", "float32", "float64"]
PLAIN = {Sum: np.sum, Min: np.min, Max: np.max, Product: np.prod}
BOUNDS = {"none": 1e-6, "fp16": 1e-3, "bf16": 8e-3, "int8": 4e-2}


def numpy_type(name):
    return np.dtype(tf.as_dtype(name).as_numpy_dtype)


def any_bits(member, rows, name):
    """NaNs with payloads and subnormal numbers are among them."""
    data = np.random.default_rng(member).bytes(rows * 32 * numpy_type(name).itemsize)
    values = np.frombuffer(data, np.uint8) % 2 if name == "bool" else np.frombuffer(data, np.uint8)
    return values.view(numpy_type(name)).reshape(rows, 32)


def assert_same_bits(found, expected):
    assert found.dtype == expected.dtype
    assert (found.shape, found.numpy().tobytes()) == (expected.shape, expected.tobytes())


def assert_within(found, terms, bound):
    error = np.linalg.norm(found - np.mean(terms, axis=0))
    assert error <= bound * np.linalg.norm(terms, axis=1).mean()


def allreduce_takes_every_op_and_type(run, size):
    cases = [(name, op) for name in REDUCED for op in PLAIN]

    def own(member):
        return np.array([1 + member % 2, 2 - member % 2, 1])

    def body(wire, *inputs):
        started = [wire.allreduce(x, op) for x, (_, op) in zip(inputs, cases, strict=True)]
        started += [wire.allreduce(inputs[cases.index((n, Sum))], Sum, 2) for n in REDUCED[3::3]]
        return [pending.done() for pending in reversed(started)][::-1]

    everyone = np.array(list(map(own, range(size))))
    for found in run(body, lambda m: [own(m).astype(numpy_type(n)) for n, _ in cases]).values():
        for result, (name, op) in zip(found, cases, strict=False):
            assert_same_bits(result, PLAIN[op](everyone, axis=0).astype(numpy_type(name)))
        assert_close(found[-2:], [everyone.sum(axis=0) // 2, everyone.sum(axis=0) / 2], 0)


def moves_leave_every_bit_as_it_is(run, size):
    def body(wire, *inputs):
        started = [
            pending
            for x in inputs
            for pending in (wire.allgather(x), wire.alltoall(x), wire.broadcast(x, size - 1))
        ]
        wire.flush()
        return [pending.done() for pending in started]

    for member, found in run(body, lambda m: [any_bits(m, size, name) for name in MOVED]).items():
        for place, name in enumerate(MOVED):
            everyone = np.stack([any_bits(other, size, name) for other in range(size)])
            expected = (np.concatenate(everyone), everyone[:, member], everyone[-1])
            for result, bits in zip(found[3 * place :], expected, strict=False):
                assert_same_bits(result, bits)


def reducescatter_gives_each_its_rows(run, size):
    def own(member):
        return np.arange(6.0 * size, dtype="float32").reshape(-1, 3) * (member + 1)

    total = sum(map(own, range(size)))
    results = run(lambda wire, x: [wire.reducescatter(x).done()], lambda member: [own(member)])
    for member, (found,) in results.items():
        assert_same_bits(found, np.split(total, size)[member])


def every_format_is_weighted_divided_and_within_its_bound(run, size):
    def own(member):
        return [np.random.default_rng(member).normal(size=9000).astype("float32"), member + 0.5]

    def body(wire, values, factor):
        terms = Terms(Sum, Weight(factor), size)
        started = [wire.reduce(BY_NAME[name], values, terms) for name in BOUNDS]
        wire.flush()
        for pending in started:
            pending.advance()
        return [pending.done() for pending in started]

    weighted = [np.multiply(*own(member)) for member in range(size)]
    for found in run(body, own).values():
        for result, bound in zip(found, BOUNDS.values(), strict=True):
            assert_within(result, weighted, bound)


def members_may_have_different_numbers_of_rows(run, size):
    def body(wire, rows):
        return [wire.allgather(rows, list(range(size))).done()]

    expected = np.concatenate([any_bits(member, member, "int8") for member in range(size)])
    for (found,) in run(body, lambda member: [any_bits(member, member, "int8")]).values():
        assert_same_bits(found, expected)


def sums_reach_their_owners_and_values_come_back(run, size):
    """The last member owns a piece of each tensor, and the first may own nothing."""
    lengths = [700 * member for member in range(size - 1)] + [300]
    starts = np.cumsum([0, *lengths]).tolist()
    parts = [Part(m, (Piece(0, starts[m], n),), True) for m, n in enumerate(lengths) if n]
    parts[-1] = parts[-1]._replace(pieces=(*parts[-1].pieces, Piece(1, 0, 5)))

    def own(member):
        random = np.random.default_rng(member)
        return [random.normal(size=length).astype("float32") for length in (starts[-1], 5)]

    def body(wire, *wholes):
        results = []
        for codec in map(BY_NAME.get, BOUNDS):
            layout, terms = codec.layout(tf.float32), Terms(divisor=size)
            sums = wire.reduce_to_owners(codec, layout, parts, dict(enumerate(wholes)), terms)
            shared = wire.share(parts, sums.done(), tf.float32).done()
            results.append(tf.concat([shared[0], shared[1]], 0))
        return results

    everyone = [np.concatenate(own(member)) for member in range(size)]
    for found in run(body, own).values():
        for result, bound in zip(found, BOUNDS.values(), strict=True):
            assert_within(result, everyone, bound)


ALIKE_ON_ALL = [
    allreduce_takes_every_op_and_type,
    moves_leave_every_bit_as_it_is,
    reducescatter_gives_each_its_rows,
    every_format_is_weighted_divided_and_within_its_bound,
]
"""A strategy's replicas run one program, and so can do only these."""
CHECKS = [
    *ALIKE_ON_ALL,
    members_may_have_different_numbers_of_rows,
    sums_reach_their_owners_and_values_come_back,
]
