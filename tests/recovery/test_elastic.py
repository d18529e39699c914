"""Takes workers from a real elastic job and gives it new ones, and replays it in one process."""

import contextlib
import csv
import itertools
import os
import random
import re
import signal
import time

import psutil
import pytest

from tests.gpu import libraries
from tests.gpu.libraries import needs_own_nccl
from tests.recovery.cluster import BATCH, HOSTS, SAMPLES, Cluster
from tests.recovery.damage import record_of
from tests.support import jobs
from tests.support import records as files
from tests.support.models import assert_close

slow = pytest.mark.slow
A, B, C = HOSTS


def strike(cluster, host, number=signal.SIGKILL):
    """Returns when that was."""
    cluster.workers()[host].send_signal(number)
    return time.time()


def change_hosts(cluster, hosts):
    began = time.time()
    cluster.set_hosts(hosts)
    return cluster.wait_for_steps(len(hosts), since=began)


def assert_replayed(cluster, most_undone, accumulation=None):
    assert cluster.steps()[1] <= most_undone
    assert_close(*cluster.replay(accumulation), rtol=1e-5)


def assert_whole_epochs(cluster):
    """Each epoch saw every sample once."""
    records = [record for step in cluster.steps()[0] for record in step]
    for _, epoch in itertools.groupby(records, lambda record: record["epoch"]):
        assert sorted(n for record in epoch for n in record["samples"]) == list(range(SAMPLES))
    with (cluster.folder / "log.csv").open() as file:
        logged = [int(row["epoch"]) for row in csv.DictReader(file)]
    assert list(dict.fromkeys(logged)) == list(range(records[-1]["epoch"] + 1))


def test_fit_goes_on_when_a_worker_joins_and_rank_0_is_killed(tmp_path):
    with Cluster(tmp_path, [A, B], "fit", "--shuffle", shared=[A, B]) as cluster:
        first = cluster.wait_for_steps(2)[0]["host"]
        change_hosts(cluster, HOSTS)
        cluster.wait_for_steps(2, since=strike(cluster, first))
        output = cluster.finish()
    assert "shard_optimizer_state cannot work in an elastic job" in output
    averages = re.findall(r"on (\d) ranks the average is ([\d.]+)", output)
    assert sorted(averages) == [("2", "1.5")] * 4 + [("3", "2.0")] * 3
    joined, left = re.findall(
        r"WARNING: (.*) Training goes on with (\d) ranks from step \d+", output
    )
    assert joined == (f"Rank 2 ({C}:0) joined: the host discovery lists it.", "3")
    assert left == (f"Rank 0 ({first}:0) left: it got SIGKILL.", "2")
    assert_replayed(cluster, most_undone=1)
    assert_whole_epochs(cluster)


@slow
def test_ranks_that_make_no_step_keep_the_place_in_the_epoch(tmp_path):
    """Three ranks reach sample 18. Two go on from there, but one is lost before a step."""
    with Cluster(tmp_path, HOSTS, "fit", "--last-rank-dies-in-step", 3) as cluster:
        resumed = cluster.wait_for_steps(1)[0]
        cluster.finish()
    assert {record["size"] for record in cluster.records() if record["step"] == 3} == {1, 2, 3}
    assert (resumed["step"], resumed["samples"]) == (3, [18, 19])
    assert_replayed(cluster, most_undone=0)


@slow
@pytest.mark.parametrize("way", [["fit"], ["loop"], ["loop", "--xla"]], ids=" ".join)
def test_a_wrong_sum_from_an_aborted_collective_is_not_kept(tmp_path, way):
    with Cluster(tmp_path, [A, B], *way, "--aborted-sum-in-step", 3) as cluster:
        assert cluster.wait_for_steps(1)[0]["step"] == 3
        cluster.finish()
    assert_replayed(cluster, most_undone=0)


@slow
@needs_own_nccl
@pytest.mark.parametrize(
    ("way", "habit"),
    [(["fit"], "is silent"), (["loop"], "reports a lost peer"), (["loop", "--xla"], "is silent")],
    ids=str,
)
def test_a_rank_that_dies_within_nccl_leaves_no_sum_and_a_new_communicator(tmp_path, way, habit):
    options = ("--on-nccl", habit, "--last-rank-dies-in-step", 3)
    with Cluster(tmp_path, [A, B], *way, *options, timeout=1000, **libraries.stand_in()) as cluster:
        survivor, *_ = cluster.wait_for_steps(1, count=5)
        assert survivor["step"] == 3
        since = time.time()
        cluster.set_hosts([survivor["host"], C])  # The driver orders the first hosts at random.
        cluster.wait_for_steps(2, since=since)
        assert "A collective of NCCL failed" in cluster.finish()
    assert_replayed(cluster, most_undone=0)


@slow
def test_a_lasting_error_of_nccl_is_logged_and_ends_the_job(tmp_path):
    with Cluster(tmp_path, [A, B], "fit", "--nccl-fails") as cluster:
        result = cluster.job.finish(120)
    assert result.status != 0
    assert "WARNING: A collective failed, so the workers meet again: ncclComm" in result.output
    assert "The same workers have failed 4 times with no progress" in result.output


@slow
@pytest.mark.parametrize("way", ["Keras 3", "distribute", "Keras 2"])
def test_horovods_recipe_takes_in_a_worker(tmp_path, way):
    legacy = {"TF_USE_LEGACY_KERAS": str(int(way == "Keras 2"))}
    with Cluster(tmp_path, [A], way, program="horovod_recipe", **legacy) as cluster:
        cluster.job.wait_for("step 8")
        cluster.set_hosts([A, B])
        assert cluster.finish().count("of 2 is right") == 2


@slow
def test_shuffled_files_are_seen_once_although_a_worker_is_killed(tmp_path):
    files.write(tmp_path, [30, 0, 5, SAMPLES - 35])
    with Cluster(tmp_path, HOSTS, "fit", "--files", "--last-rank-dies-in-step", 3) as cluster:
        cluster.wait_for_steps(1, count=SAMPLES)
        cluster.finish()
    assert_replayed(cluster, most_undone=0)
    assert_whole_epochs(cluster)


@slow
def test_the_job_survives_a_rank_0_that_is_killed_while_it_publishes_a_backup(tmp_path):
    with Cluster(tmp_path, [A, B], "fit", "--rank-0-dies-publishing") as cluster:
        cluster.wait_for_steps(1, count=2 * SAMPLES // BATCH + 1)
        metadata = record_of(tmp_path / "backup")
        assert "left: it got SIGKILL" in cluster.finish()
    assert metadata["ranks"] == 1
    assert_replayed(cluster, most_undone=1)


@slow
@pytest.mark.parametrize("way", ["two fits", "loop", "callbacks"])
def test_announced_changes_lose_nothing_even_within_a_window(tmp_path, way):
    with Cluster(tmp_path, HOSTS, way, "--accumulation", 5, "--powersgd") as cluster:
        first = cluster.wait_for_steps(3, count=12)[0]["host"]
        cluster.wait_for_steps(2, since=strike(cluster, first, signal.SIGTERM))
        rest = [host for host in HOSTS if host != first]
        change_hosts(cluster, rest[:1])
        change_hosts(cluster, rest)
        output = cluster.finish()
    assert f"Rank 0 ({first}:0) left: it got SIGTERM." in output
    assert f"({rest[1]}:0) left: the host discovery no longer lists it." in output
    assert way == "two fits" or "reset to 1" in output
    assert sum(map(len, cluster.steps()[0])) == len(cluster.records())
    assert_replayed(cluster, most_undone=0, accumulation=5)


@slow
def test_a_loop_goes_on_from_its_commit_and_a_hung_rank_is_left_behind(tmp_path):
    with Cluster(tmp_path, HOSTS, "loop", "--powersgd", timeout=20) as cluster:
        cluster.wait_for_steps(3)
        cluster.wait_for_steps(2, since=strike(cluster, C))
        began = time.time()
        (tmp_path / f"hang on {B}").touch()
        cluster.wait_for_steps(1, since=began)
        output = cluster.finish()
    assert "This worker leaves the job: it has kept the others waiting" in output
    assert re.search(r"Training goes on with 1 ranks from commit \d+", output)
    assert_replayed(cluster, most_undone=1)


@slow
@pytest.mark.parametrize("way", [["fit"], ["loop", "--xla"]], ids=["fit", "xla"])
def test_a_killed_and_a_stopped_rank_end_the_wait_in_shared_memory(tmp_path, way):
    with Cluster(tmp_path, HOSTS, *way, silence=8, shared=HOSTS) as cluster:
        cluster.wait_for_steps(3)
        cluster.wait_for_steps(2, since=strike(cluster, A))
        stopped = strike(cluster, C, signal.SIGSTOP)
        # Long before the timeout of 120 s.
        assert cluster.wait_for_steps(1, since=stopped)[0]["time"] < stopped + 90
        with contextlib.suppress(KeyError, psutil.NoSuchProcess):
            strike(cluster, C)
        cluster.finish()
    assert_replayed(cluster, most_undone=1)


def files_of_callbacks(folder):
    return {
        path: path.stat().st_mtime_ns
        for path in (folder / "log.csv", *folder.glob("backup/backup-*"))
    }


@slow
def test_a_stopped_rank_is_left_behind_and_the_job_waits_below_its_minimum(tmp_path):
    with Cluster(tmp_path, [A, B], "fit", "--accumulation", 3, least=2, silence=8) as cluster:
        first = cluster.wait_for_steps(2, count=5)[0]["host"]
        stopped = cluster.workers()[first]
        stopped.suspend()
        cluster.job.wait_for("so it waits for more")
        records, written = len(cluster.records()), files_of_callbacks(tmp_path)
        with contextlib.suppress(psutil.NoSuchProcess):
            stopped.resume()
            stopped.wait(20)
        assert files_of_callbacks(tmp_path) == written
        # A graph that is under way runs on until Python can handle the signal.
        assert len(cluster.records()) - records <= 1
        backup = record_of(tmp_path / "backup")
        began = time.time()
        cluster.set_hosts(HOSTS)
        resumed = cluster.wait_for_steps(2, since=began)[0]
        output = cluster.finish()
    assert resumed["step"] == backup["epoch"] * SAMPLES // (2 * BATCH) + backup["batch"] > 0
    assert "Only 1 workers are left, and the job needs 2 (--min-np)" in output
    assert f"Rank 0 ({first}:0) left: it stopped answering. Rank 1 ({C}:0) joined" in output
    assert_replayed(cluster, most_undone=3, accumulation=3)


@slow
def test_an_error_in_the_users_code_ends_the_job(tmp_path):
    with Cluster(tmp_path, [A, B], "fit") as cluster:
        cluster.wait_for_steps(2)
        (tmp_path / f"raise on {B}").touch()
        result = cluster.job.finish(60)
    assert result.status != 0
    assert "a bug of the user's" in result.output
    assert not (tmp_path / "weights.npy").exists()


@slow
def test_the_run_in_the_docs(tmp_path):
    page = (jobs.ROOT / "docs/elastic.md").read_text()
    start, changes = re.findall(r"^```sh\n(.*?)^```", page, re.M | re.S)
    (tmp_path / "examples").symlink_to(jobs.ROOT / "examples")
    job = jobs.Job(["bash", "-ec", f"{start.rstrip()} --epochs 150"], cwd=tmp_path)
    try:
        for awaited, line in zip(("Epoch 2/", "rank 0 of 3"), changes.splitlines(), strict=True):
            job.wait_for(awaited)
            first = re.search(r"rank 0 of 2 is process (\d+)", job.output)[1]
            assert jobs.Job(["bash", "-ec", line], cwd=tmp_path, PID=first).finish().status == 0
        result = job.finish()
    finally:
        job.kill()
    assert result.status == 0, result.output
    assert "left: it got SIGKILL. Training goes on with 2 ranks" in result.output
    assert float(re.search(r"test accuracy: ([\d.]+)", result.output)[1]) >= 96


@slow
def test_a_soak_of_kills_stops_and_joins(tmp_path):
    """`scripts/soak.sh` sets `TEST_SOAK_ROUNDS`, to meet each signal several times."""
    choices, faults = random.Random(0), []
    signals = [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM]
    strikes = [(number, 0) for number in signals] + [(signal.SIGKILL, 1)]
    strikes += list(itertools.product(signals, [0, 1])) * int(os.environ.get("TEST_SOAK_ROUNDS", 0))
    choices.shuffle(strikes)
    with Cluster(tmp_path, HOSTS, "fit", silence=6, cooldown=True) as cluster:
        began, listed = 0, list(HOSTS)
        while strikes:
            cluster.wait_for_steps(count=2, since=began)
            time.sleep(choices.uniform(0, 3))  # A host that is back may be joining by now.
            records = cluster.records()
            attempt = max(record["attempt"] for record in records)
            ranks = {r["rank"]: r["host"] for r in records if r["attempt"] == attempt}
            began, workers = time.time(), cluster.workers()
            if len(listed) < len(HOSTS) and (len(ranks) == 1 or choices.random() < 0.5):
                listed.append(choices.choice([host for host in HOSTS if host not in listed]))
                faults.append(("join", None))
            elif len(ranks) > 1:
                number, rank = strikes.pop()
                rank = rank and choices.randrange(1, len(ranks))
                workers[ranks[rank]].send_signal(number)
                faults.append((number.name, rank))
                if choices.random() < 0.8:  # Otherwise it comes back after its cooldown.
                    listed.remove(ranks[rank])
            else:
                began = attempt
            cluster.set_hosts(listed)
        cluster.wait_for_steps(len(listed), since=began)
        cluster.finish()
    assert {("join", None), ("SIGKILL", 0), ("SIGSTOP", 0), ("SIGTERM", 0)} <= set(faults)
    assert_replayed(cluster, most_undone=1)
    assert_whole_epochs(cluster)
