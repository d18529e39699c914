"""Runs the suites in the folders beside this file as real jobs, many tests to a launch."""

import os

import pytest

from tests.gpu import libraries
from tests.gpu.libraries import needs_own_nccl
from tests.support import jobs
from tests.support.jobs import SUITE_DEADLINE

# Without -s, pytest would swallow what the watchdog says of a hang.
PYTEST = [
    "-m",
    "pytest",
    "-xsq",
    "--color=no",
    "-p",
    "no:cacheprovider",
    "-W",
    "ignore",
]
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
    """The path of Horovod's own NCCL."""
    run_suite("horovod-mpi", 2, "tests/ranks", "(contract or graph_ops) and not slow", **NO_SHARING)


@needs_own_nccl
@pytest.mark.parametrize(
    ("engine", "hosts", "markers"),
    [
        ("mpi4py", "ab", "contract and not slow"),
        pytest.param("horovod-mpi", "aa", EVERYTHING, marks=slow),
        pytest.param("horovod-gloo", "aab", "contract or graph_ops or process_sets", marks=slow),
        pytest.param("mpi4py", "aaaabbbb", "many_ranks and not many_draws", marks=slow),
    ],
)
def test_nccl_on_its_stand_in(engine, hosts, markers):
    """The graphs, handlers and codecs of GPUs, for their values."""
    run_suite(engine, len(hosts), "tests/ranks", markers, TEST_HOSTS=hosts, **libraries.stand_in())


@slow
@needs_own_nccl
@pytest.mark.parametrize(
    ("suite", "variables"),
    [("keras2", {"TF_USE_LEGACY_KERAS": "1"}), ("strategies", {"TEST_STRATEGY": "mirrored:2"})],
)
def test_the_other_suites_on_the_stand_in_for_nccl(suite, variables):
    run_suite("mpi4py", 2, f"tests/{suite}", "not slow", **variables, **libraries.stand_in())


@needs_own_nccl
@pytest.mark.parametrize(
    ("engine", "hosts", "markers"),
    [("mpi4py", "aa", "not slow"), pytest.param("horovod-gloo", "ab", EVERYTHING, marks=slow)],
)
def test_the_shape_of_a_step_on_the_simulator(engine, hosts, markers):
    variables = {"TEST_SIMULATOR": "1", "TEST_HOSTS": hosts, **libraries.simulator()}
    run_suite(engine, 2, "tests/simulated", markers, **variables)


@pytest.mark.parametrize(
    ("engine", "hosts"), [("horovod-gloo", "aba"), pytest.param("mpi4py", "aab", marks=slow)]
)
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
    run_suite(engine, 1, "tests/ops/ranks/test_collectives.py", EVERYTHING)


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


@slow
@needs_own_nccl
def test_steps_are_exported_for_a_gpu_without_tensorflow(tmp_path):
    """`JAX_PYTHON` names an interpreter that can then run them, as that host would."""
    variables = libraries.stand_in()
    jobs.succeed("mpi4py", 2, "-m", "tests.gpu.export_steps", tmp_path, **variables)
    assert "@HvdtapeStart" in (tmp_path / "rank1" / "fp16.mlir").read_text()
    if python := os.environ.get("JAX_PYTHON"):
        result = jobs.Job([python, "-m", "tests.gpu.on_jax", tmp_path], **variables).finish()
        assert result.status == 0, result.output
