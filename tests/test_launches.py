"""Runs the suites in ranks/, strategies/ and keras2/ as real jobs, many tests to a launch."""

import pytest

from tests import jobs
from tests.jobs import SUITE_DEADLINE

# Without -s, pytest would swallow what the watchdog says of a hang.
PYTEST = ["-m", "pytest", "-xsq", "--color=no", "-p", "no:cacheprovider", "-W", "ignore"]
EVERYTHING = "not many_draws"
NO_SHARING = {"HVDTAPE_SHARED_MEMORY": "0"}
slow = pytest.mark.slow


def run_suite(engine, ranks, paths, markers, **variables):
    variables |= {"TEST_ENGINE": engine or "single", "TEST_RANKS": str(ranks)}
    if ranks > 2:  # At the default of 1 ms, Horovod's polling would take most of two cores.
        variables["HOROVOD_CYCLE_TIME"] = "4"
    elif "b" in variables.get("TEST_HOSTS", ""):  # The launcher knows of one host only.
        variables["HOROVOD_CYCLE_TIME"] = "1"
    arguments = [*PYTEST, *paths.split(), "-m", markers]
    output = jobs.succeed(engine, ranks, *arguments, deadline=SUITE_DEADLINE, **variables)
    assert output.count(" passed") == ranks


def test_the_behaviour_on_two_ranks():
    """Through shared memory."""
    run_suite("mpi4py", 2, "tests/ranks", "not slow")


def test_horovod_with_mpi_and_no_shared_memory():
    """The path that GPUs take."""
    run_suite("horovod-mpi", 2, "tests/ranks", "(contract or graph_ops) and not slow", **NO_SHARING)


@pytest.mark.parametrize(("engine", "hosts"), [("horovod-gloo", "aba"), ("mpi4py", "aab")])
def test_three_ranks_on_two_hosts(engine, hosts):
    files = [f"tests/ranks/test_{name}.py" for name in ("backend", "exchanges", "native")]
    run_suite(engine, 3, " ".join(files), "contract and not slow", TEST_HOSTS=hosts)


@pytest.mark.parametrize(
    ("engine", "ranks", "markers", "sharing"),
    [
        ("mpi4py", 2, "not slow", {}),
        pytest.param("horovod-mpi", 3, EVERYTHING, NO_SHARING, marks=slow),
    ],
)
def test_keras_2(engine, ranks, markers, sharing):
    run_suite(engine, ranks, "tests/keras2", markers, TF_USE_LEGACY_KERAS="1", **sharing)


@slow
@pytest.mark.parametrize("engine", jobs.ENGINES)
@pytest.mark.parametrize("hosts", ["aa", "ab", "aba"])
def test_the_full_matrix(engine, hosts):
    run_suite(engine, len(hosts), "tests/ranks", EVERYTHING, TEST_HOSTS=hosts)


@slow
@pytest.mark.parametrize(("engine", "hosts"), [("mpi4py", "aa"), ("horovod-mpi", "aba")])
def test_many_draws_of_the_property_tests(engine, hosts):
    run_suite(engine, len(hosts), "tests/ranks", "many_draws", TEST_HOSTS=hosts)


@slow
@pytest.mark.parametrize("engine", jobs.ENGINES)
@pytest.mark.parametrize("hosts", ["aaaaaaaa", "aaabbbcc", "abcdefgh"])
def test_eight_ranks(engine, hosts):
    run_suite(engine, 8, "tests/ranks", "many_ranks and not many_draws", TEST_HOSTS=hosts)


@slow
@pytest.mark.parametrize("engine", jobs.ENGINES)
@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_two_sets_of_two_ranks(engine, hosts):
    run_suite(engine, 4, "tests/ranks", "process_sets", TEST_HOSTS=hosts)


@slow
@pytest.mark.parametrize("engine", jobs.ENGINES)
def test_one_rank_under_a_launcher(engine):
    run_suite(engine, 1, "tests/ranks/test_collectives.py", EVERYTHING)


@slow
def test_a_world_of_one():
    """It reduces nothing. This shows that a program for many ranks also runs alone."""
    run_suite(None, 1, "tests/ranks", EVERYTHING)


@pytest.mark.parametrize(
    ("devices", "markers"),
    [(2, "not slow"), *(pytest.param(devices, EVERYTHING, marks=slow) for devices in (2, 4))],
)
def test_mirrored_strategy(devices, markers):
    arguments = [*PYTEST, "tests/strategies", "-m", markers]
    jobs.succeed(None, 1, *arguments, deadline=SUITE_DEADLINE, TEST_STRATEGY=f"mirrored:{devices}")


@pytest.mark.parametrize("markers", ["core and not slow", pytest.param(EVERYTHING, marks=slow)])
def test_multi_worker_mirrored_strategy(markers):
    arguments = [*PYTEST, "tests/strategies", "-m", markers]
    jobs.succeed_on_workers(*arguments, deadline=SUITE_DEADLINE, TEST_STRATEGY="workers:2")


@slow
@pytest.mark.parametrize("engine", ["horovod-mpi", "mpi4py"])
def test_a_mirrored_strategy_inside_each_rank(engine):
    run_suite(engine, 2, "tests/strategies", EVERYTHING, TEST_STRATEGY="mirrored:2")
