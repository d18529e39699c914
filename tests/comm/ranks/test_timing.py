"""The timeline, the time spent waiting, and the rank that is late."""

import json
import time

import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.engines.mpi import MpiEngine
from hvdtape._comm.job.step_times import times
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._comm.route import Route
from hvdtape._compat.ops import Sum
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.reducer import reduce_tensors
from tests.support.world import LAST, RANK, SIZE, logged, several_ranks

pytestmark = several_ranks


def messages_of(lines):
    return [line.partition(":")[0] for line in lines]


def reduce_late(step):
    """The last rank begins only once it has slept, so the others must have waited."""
    hvd.barrier()
    time.sleep(0.6 * LAST)
    step(tf.ones([2]))


@pytest.mark.contract
def test_the_timeline_and_the_stats_show_who_waited(xla_when_slow, shared_folder):
    step, path = xla_when_slow(hvd.allreduce), shared_folder / "timeline.json"
    step(tf.ones([2])), step(tf.ones([2]))  # Traced before the start, and not recorded.
    hvd.start_timeline(path)
    before = hvd.stats().seconds_waiting
    reduce_late(step)
    waited = hvd.stats().seconds_waiting - before
    hvd.stop_timeline()
    step(tf.ones([2]))
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert names == {rank: f"rank {rank}" for rank in range(SIZE)}
    own = [e for e in events if e["ph"] == "X" and e["pid"] == RANK and "while" not in e["name"]]
    assert [event["name"] for event in own] == ["barrier", "allreduce"]
    assert sum(event["dur"] for event in own) / 1e6 == pytest.approx(waited, abs=1e-4)
    assert LAST or waited > 0.1
    hvd.barrier()


def test_a_path_that_rank_0_cannot_write_raises_on_every_rank(tmp_path):
    with pytest.raises(ValueError, match="Rank 0 cannot write the timeline"):
        hvd.start_timeline(tmp_path / ("" if RANK else "missing") / "timeline.json")


@pytest.mark.skipif(not hvd.mpi_enabled(), reason="the second communicator needs MPI")
@pytest.mark.slow
def test_a_rank_that_is_steadily_late_is_named_once():
    second = ProcessCommunicator(MpiEngine(), timeout=5)  # Its watchdog looks four times as often.
    named = f"Rank {SIZE - 1} is steadily late"
    deadline, more = time.monotonic() + 120, 20
    with logged(of_speed=True) as messages:
        while more:
            time.sleep(0.05 * LAST)
            ends = named in messages_of(messages) or time.monotonic() > deadline
            (total,) = reduce_tensors(
                Route(workers=second), [tf.constant(int(ends))], ReduceOptions(Sum)
            )
            more -= int(total > 0)
    second.close()
    assert messages_of(messages).count(named) == (RANK == 0)


@pytest.mark.slow
def test_a_step_is_timed_although_ops_must_be_deterministic():
    from tensorflow.python.framework import config

    tf.config.experimental.enable_op_determinism()
    try:
        before = hvd.stats().seconds_waiting
        tf.function(hvd.allreduce)(tf.ones([2]))
        assert hvd.stats().seconds_waiting > before
    finally:
        config.disable_op_determinism()


@pytest.mark.slow
def test_a_loop_that_waits_for_its_input_says_so_once():
    def slowly():
        for number in range(30):
            time.sleep(0.15 * (not hvd.broadcast_object(times.has_warned)))
            yield number

    before, times.has_warned = hvd.stats(), False
    with logged(of_speed=True) as messages:
        assert len(list(hvd.lockstep(slowly()))) == 30
    assert messages_of(messages).count("The input bounds this job") == (RANK == 0)
    assert hvd.stats().seconds_waiting_for_data > before.seconds_waiting_for_data + 0.1
