"""Every flag of `horovodrun` takes effect with the Open MPI that is installed."""

import os
import re

import pytest

from tests.support import jobs

# Each flag, and what the ranks then find in their environment.
TO_THE_RANKS = {
    "--fusion-threshold-mb 2": "HOROVOD_FUSION_THRESHOLD=2097152",
    "--cycle-time-ms 3": "HOROVOD_CYCLE_TIME=3.0",
    "--cache-capacity 4": "HOROVOD_CACHE_CAPACITY=4",
    "--hierarchical-allreduce": "HOROVOD_HIERARCHICAL_ALLREDUCE=1",
    "--hierarchical-allgather": "HOROVOD_HIERARCHICAL_ALLGATHER=1",
    "--torus-allreduce": "HOROVOD_TORUS_ALLREDUCE=1",
    "--autotune": "HOROVOD_AUTOTUNE=1",
    "--autotune-log-file tuned": "HOROVOD_AUTOTUNE_LOG=tuned",
    "--autotune-warmup-samples 5": "HOROVOD_AUTOTUNE_WARMUP_SAMPLES=5",
    "--autotune-steps-per-sample 6": "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE=6",
    "--autotune-bayes-opt-max-samples 7": "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES=7",
    "--autotune-gaussian-process-noise 0.5": "HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE=0.5",
    "--timeline-filename times": "HOROVOD_TIMELINE=times",
    "--timeline-mark-cycles": "HOROVOD_TIMELINE_MARK_CYCLES=1",
    "--no-stall-check": "HOROVOD_STALL_CHECK_DISABLE=1",
    "--stall-check-warning-time-seconds 8": "HOROVOD_STALL_CHECK_TIME_SECONDS=8",
    "--stall-check-shutdown-time-seconds 9": "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS=9",
    "--mpi-threads-disable": "HOROVOD_MPI_THREADS_DISABLE=1",
    "--num-nccl-streams 2": "HOROVOD_NUM_NCCL_STREAMS=2",
    "--thread-affinity 0": "HOROVOD_THREAD_AFFINITY=0",
    "--gloo-timeout-seconds 11": "HOROVOD_GLOO_TIMEOUT_SECONDS=11",
    "--log-level INFO": "HOROVOD_LOG_LEVEL=INFO",
    "--log-with-timestamp": "HOROVOD_LOG_HIDE_TIME=0",
    "--tcp": "NCCL_IB_DISABLE=1",
    "--network-interfaces lo": "OMPI_MCA_btl_tcp_if_include=lo",
    "--mpi-args=--mca\tmpi_yield_when_idle\t1": "OMPI_MCA_mpi_yield_when_idle=1",
    "--mpi": "OMPI_MCA_pml=ob1",
    "--num-proc 2": "OMPI_COMM_WORLD_SIZE=2",
}
BELOW = "hostfile config-file binding-args output-filename prefix-output-with-timestamp"
IN_CHECK_HOSTS = "hosts ssh-port ssh-identity-file disable-cache gloo"
NOT_FOR_MPIRUN = """
    help version check-build verbose start-timeout jsrun host-discovery-script min-num-proc
    max-num-proc slots-per-host elastic-timeout reset-limit blacklist-cooldown-range
"""
OTHER_SPELLINGS = "network-interface min-np max-np log-without-timestamp log-hide-timestamp"
pytestmark = pytest.mark.slow


def horovodrun(*arguments):
    result = jobs.Job(["horovodrun", *arguments]).finish()
    assert result.status == 0, result.output
    return result.output


def test_every_flag_is_accounted_for():
    known = " ".join([*TO_THE_RANKS, BELOW, IN_CHECK_HOSTS, NOT_FOR_MPIRUN, OTHER_SPELLINGS])
    listed = re.findall(r"[\[ ]--(?:no-)?([a-z-]+)", horovodrun("--help").partition("\n\n")[0])
    assert len(listed) > 40
    assert set(listed) <= set(re.findall(r"(?:--no-|--)?([a-z][a-z-]+)", known))


def test_flags_that_reach_the_ranks():
    output = horovodrun(*" ".join(TO_THE_RANKS).split(" "), "env")
    assert [line for line in TO_THE_RANKS.values() if output.count(f"{line}\n") != 2] == []


@pytest.mark.parametrize("is_bound", [False, True])
def test_files_binding_and_output(tmp_path, is_bound):
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    (tmp_path / "config").write_text("params:\n  cache_capacity: 12\n")
    (tmp_path / "logs").mkdir()
    horovodrun(
        *("-np", 2, "--hostfile", tmp_path / "hosts", "--config-file", tmp_path / "config"),
        *("--output-filename", tmp_path / "logs" / "job", "--prefix-output-with-timestamp"),
        *["--binding-args=--bind-to hwthread:overload-allowed --use-hwthread-cpus"] * is_bound,
        *("sh", "-c", "echo capacity $HOROVOD_CACHE_CAPACITY on $(nproc) cores"),
    )
    line = f"capacity 12 on {1 if is_bound else len(os.sched_getaffinity(0))} cores"
    texts = [path.read_text() for path in (tmp_path / "logs").rglob("*") if path.is_file()]
    assert sum(bool(re.search(rf"\d\d:\d\d:\d\d.*{line}", text)) for text in texts) == 2
