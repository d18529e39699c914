"""Injects each fault into a real job. `Job.finish` checks that no process is left.

Each fault runs on one engine. An exception, a kill and a stall run on all, because each engine has
its own way to end a job, and to ask who is missing.
"""

import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.gpu import libraries
from tests.gpu.libraries import needs_own_nccl
from tests.recovery.damage import newest
from tests.support import jobs
from tests.support.models import assert_same_weights, compiled, mlp, regression

FAULTY = "tests/programs/faulty.py"

slow = pytest.mark.slow


def when_slow(*values):
    return pytest.param(*values, marks=slow)


def assert_ended(result, within, *messages):
    assert result.status != 0, result.output
    fault = re.search(r"fault at ([\d.]+)", result.output)
    assert fault, f"The job ended before its fault:\n{result.output}"
    assert result.ended - float(fault[1]) < within, result.output
    assert "finished with" not in result.output
    for message in messages:
        assert re.search(message, result.output), result.output


MESSAGES = {
    "raise": "Ending the job: rank 1 raised ValueError: the first cause",
    "kill": r"(?s)rank 1 with PID.*signal 9|Process 1 exit with status code 137",
    "exit": "Rank 1 exited early, while rank 0 is still in gradients",
    "exit abruptly": r"(?i)rank[: ]+1|rank 0 raised",
    "diverge": "rank 0 has gradients, rank 1 has allreduce",
}


@pytest.mark.parametrize(
    ("engine", "fault"),
    [
        ("mpi4py", "raise"),
        ("horovod-mpi", "exit"),
        *(when_slow("horovod-mpi", fault) for fault in MESSAGES if fault != "exit"),
        when_slow("mpi4py", "kill"),
        when_slow("horovod-gloo", "raise"),
        when_slow("horovod-gloo", "kill"),
    ],
)
def test_a_rank_that_fails_ends_the_job(engine, fault):
    # With one thread for its ops, a rank has none to spare while it explains a mismatch.
    result = jobs.run(engine, 2, FAULTY, fault, TF_NUM_INTEROP_THREADS="1")
    assert_ended(result, 30, MESSAGES[fault])


@pytest.mark.parametrize(
    ("engine", "variables"),
    [
        ("mpi4py", {}),
        when_slow("horovod-mpi", {}),
        when_slow("horovod-mpi", {"HOROVOD_FUSION_THRESHOLD": "1000"}),
    ],
)
def test_forks_a_second_init_and_a_rank_that_never_shuts_down(engine, variables):
    result = jobs.run(engine, 2, "-m", "tests.programs.lifecycle", **variables)
    assert_ended(
        result,
        30,
        "rank 0 is well",
        "rank 1 is well",
        r"waited \d+ s in shutdown. Missing ranks: 1",
    )


def test_a_sigterm_that_reaches_a_child_as_it_is_forked_ends_it():
    jobs.succeed(None, 1, "tests/programs/signal_at_fork.py")


@pytest.mark.parametrize(
    ("engine", "sharing"),
    [("horovod-mpi", "0"), when_slow("mpi4py", "0"), when_slow("horovod-gloo", "0")],
)
def test_a_stall_is_named_and_ends_the_job(engine, sharing):
    assert_ended(
        jobs.run(engine, 2, FAULTY, "600", HVDTAPE_TIMEOUT="5", HVDTAPE_SHARED_MEMORY=sharing),
        30,
        r"WARNING: Rank 0 has waited \d+ s in gradients. Missing ranks: 1\.",
        "ERROR: Ending the job",
        "Python stacks of rank 0",
        "in stall_here",
    )


@pytest.mark.parametrize("how", ["xla", when_slow("graph"), when_slow("eager")])
def test_a_waiting_rank_sleeps_and_takes_ctrl_c(how):
    result = jobs.run("mpi4py", 2, "tests/programs/waiting.py", how)
    assert_ended(result, 30, "A collective was interrupted, so this rank can join no other")


@slow
def test_a_stall_inside_xla_is_named_and_ends_the_job():
    result = jobs.run("mpi4py", 2, FAULTY, "600", "xla", HVDTAPE_TIMEOUT="8")
    assert_ended(result, 30, r"Rank 0 has waited \d+ s in gradients. Missing ranks: 1\.")


@needs_own_nccl
@pytest.mark.parametrize(
    ("engine", "fault", "message"),
    [
        ("mpi4py", "freezes", r"Rank 0 has waited \d+ s in gradients. Missing ranks: 1\."),
        when_slow("horovod-gloo", "freezes", r"Missing ranks: 1\."),
        when_slow("horovod-mpi", "dies", MESSAGES["kill"]),
        when_slow("mpi4py", "fails and goes on", "of NCCL failed"),
    ],
)
def test_a_fault_within_nccl_ends_the_job_and_reaches_no_backup(engine, fault, message, tmp_path):
    """It comes after the header, when the host is waiting in no call."""
    program = ("-m", "tests.programs.nccl_faults", fault, tmp_path)
    result = jobs.run(engine, 2, *program, HVDTAPE_TIMEOUT="8", **libraries.stand_in())
    assert_ended(result, 30, message)
    saved, reference = compiled(mlp()), compiled(mlp())
    saved.optimizer.build(saved.trainable_variables)
    saved.load_weights(newest(tmp_path).with_suffix(".weights.h5"))
    steps = int(saved.optimizer.iterations)
    for rows in np.arange(4 * steps).reshape(steps, 4):
        reference.train_on_batch(*(part[rows] for part in regression(32)))
    assert steps in (2, 3)  # The newest may not have been written whole.
    assert_same_weights(saved, reference, 1e-5)


@slow
def test_a_stopped_rank_is_named_and_nothing_is_left_after_a_kill():
    job = jobs.start("horovod-gloo", 2, FAULTY, "none", HVDTAPE_TIMEOUT="20")
    job.wait_for("fault at")
    ranks = [p for p in job.processes() if "python" in p.name() and "HOROVOD_RANK" in p.environ()]
    assert all(any("memfd:hvdtape" in m.path for m in rank.memory_maps()) for rank in ranks)
    mapped = {found.path for rank in ranks for found in rank.memory_maps()}
    next(rank for rank in ranks if rank.environ()["HOROVOD_RANK"] == "1").suspend()
    job.wait_for("Missing ranks: 1.")
    job.kill()
    job.finish()
    # Only what these ranks mapped counts, since other tests' jobs run at the same time.
    left = {path for path in mapped if path.startswith("/dev/shm/") and Path(path).exists()}
    assert (len(ranks), left) == (2, set())


@slow
def test_work_in_a_set_is_no_stall_and_a_stall_is_reported_for_its_set():
    result = jobs.run("horovod-mpi", 4, "tests/programs/two_sets.py")
    stall = r"Ending the job: Rank 0 has waited \d+ s in allreduce of the process set \[0, 2\]\. "
    assert_ended(result, 40, "rank 1 is well", stall + r"Missing ranks: 2\.")


@slow
@pytest.mark.parametrize(
    ("engine", "way"),
    [("mpi4py", "communicator"), ("horovod-gloo", "ranks"), ("horovod-mpi", "mismatch")],
)
def test_init_with_process_sets_starts_no_device(engine, way):
    jobs.succeed(engine, 3, "tests/programs/sets_at_start.py", way)


@slow
def test_a_slow_rank_gets_a_warning_after_a_minute_and_no_harm():
    output = jobs.succeed("mpi4py", 2, FAULTY, "66")
    assert re.search(r"has waited 6\d s in gradients. Missing ranks: 1\.", output)
    assert output.count("finished with w = -6") == 2


@slow
def test_a_cut_link_ends_the_job():
    # TCP gives up on packets dropped locally in 8 s, but on a real cut in about 15 minutes.
    set_up = 'ip link set lo up && echo 200 >/proc/sys/net/ipv4/tcp_retries2 && exec "$@"'
    private_network = ["unshare", "--net", "sh", "-c", set_up, "sh"]
    job = jobs.Job(
        [*private_network, *jobs.launcher("horovod-mpi", 2), sys.executable, FAULTY, "none"],
        HVDTAPE_BACKEND="horovod",
        HVDTAPE_TIMEOUT="8",
        HVDTAPE_SHARED_MEMORY="0",
        OMPI_MCA_btl="tcp,self",
        OMPI_MCA_btl_tcp_if_include="lo",
    )
    job.wait_for("fault at")
    inside = ["nsenter", "--net", "--target", str(job.process.pid)]
    drop_all = ["tc", "qdisc", "add", "dev", "lo", "root", "pfifo", "limit", "0"]
    subprocess.run([*inside, *drop_all], check=True)
    assert_ended(job.finish(), 60, r"has waited \d+ s in gradients", "Python stacks of rank")


@slow
@pytest.mark.parametrize(
    ("engine", "sharing"), [("mpi4py", "1"), ("mpi4py", "0"), ("horovod-mpi", "0")]
)
def test_more_than_2_gib(engine, sharing):
    # With oneDNN, TensorFlow never returns memory, so the program's cases would add up.
    options = {"deadline": 600, "TF_ENABLE_ONEDNN_OPTS": "0", "HVDTAPE_SHARED_MEMORY": sharing}
    assert "all right" in jobs.succeed(engine, 2, "tests/programs/large.py", **options)


@slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_horovodrun(number):
    job = jobs.Job([*jobs.launcher("horovodrun", 2), "sh", "-c", "echo started; sleep 300"])
    job.wait_for("started")
    job.process.send_signal(number)
    assert job.finish(60).status != 0


@slow
def test_a_process_whose_engine_sees_another_world_never_trains_alone():
    result = jobs.run(
        "mpi4py",
        1,
        "-c",
        "import os; os.environ['OMPI_COMM_WORLD_SIZE'] = '4'; import hvdtape; hvdtape.init()",
    )
    assert result.status != 0
    assert "mpirun started 4 processes, but the mpi backend sees 1" in result.output


@slow
def test_reductions_show_in_the_log_the_profiler_and_the_timeline(tmp_path):
    timeline = tmp_path / "timeline.json"
    variables = {"HOROVOD_TIMELINE": str(timeline), "HVDTAPE_LOG_LEVEL": "debug"}
    output = jobs.succeed("horovod-mpi", 2, "tests/programs/observed.py", tmp_path, **variables)
    assert output.count("[hvdtape 1] DEBUG: gradients") == 20
    assert "hvdtape_gradients" in timeline.read_text()
    # The coordinator marks a rank's arrival only for a message that its cache does not know.
    assert 0 < timeline.read_text().count('"ph": "X", "name": "1"') <= 3
    assert b"hvdtape_gradients" in next(tmp_path.glob("rank0/**/*.xplane.pb")).read_bytes()
