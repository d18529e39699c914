"""Starts the suites as real jobs, many tests to a launch.

What training means does not depend on the backend, so those tests run once, through shared memory.
Each other backend runs the tests that are marked as its contract.
"""

import os

import pytest

from tests.gpu import libraries
from tests.gpu.libraries import needs_own_nccl
from tests.support import jobs
from tests.support.jobs import SUITE_DEADLINE

# Without -s, pytest would swallow what the watchdog says of a hang.
PYTEST = ["-m", "pytest", "-xsq", "--color=no", "-p", "no:cacheprovider", "-W", "ignore"]
NO_SHARING = {"HVDTAPE_SHARED_MEMORY": "0"}
CONTRACT = "contract and not slow"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def run_suite(suite, engine, hosts, markers, *paths, **variables):
    """`hosts` has a letter for each rank, which names the host that it takes itself to be on."""
    ranks = len(hosts)
    variables |= {"TEST_SUITE": suite, "TEST_ENGINE": engine or "single", "TEST_RANKS": str(ranks)}
    variables["TEST_HOSTS"] = hosts
    if ranks > 2:  # At the default of 1 ms, Horovod's polling would take most of two cores.
        variables["HOROVOD_CYCLE_TIME"] = "4"
    elif "b" in hosts:  # The launcher knows of one host only.
        variables["HOROVOD_CYCLE_TIME"] = "1"
    arguments = [*PYTEST, "-m", markers, *(f"tests/{path}" for path in paths)]
    output = jobs.succeed(engine, ranks, *arguments, deadline=SUITE_DEADLINE, **variables)
    assert output.count(" passed") == ranks


@pytest.mark.parametrize("markers", ["not slow", slow("slow and not many_draws")])
def test_the_semantics_of_training(markers):
    run_suite("ranks", "mpi4py", "aa", markers)


@pytest.mark.slow
def test_many_draws_of_the_property_tests():
    run_suite("ranks", "mpi4py", "aa", "many_draws")


@pytest.mark.parametrize(
    ("engine", "markers"),
    [
        ("horovod-mpi", CONTRACT),
        slow("mpi4py", "(contract and slow) or (graph_ops and not contract)"),
        slow("horovod-gloo", "(contract and not slow) or graph_ops"),
    ],
)
def test_the_contract_with_no_shared_memory(engine, markers):
    """Horovod's own NCCL takes the path that Gloo takes here."""
    run_suite("ranks", engine, "aa", markers, **NO_SHARING)


@needs_own_nccl
@pytest.mark.parametrize(
    ("engine", "hosts", "markers"),
    [
        ("mpi4py", "ab", CONTRACT),
        slow("horovod-mpi", "aa", "(contract and slow) or (graph_ops and not contract)"),
        slow("horovod-gloo", "aab", "process_sets or (many_ranks and not slow)"),
    ],
)
def test_the_contract_on_the_stand_in_for_nccl(engine, hosts, markers):
    """The graphs, handlers and codecs of GPUs, for their values."""
    run_suite("ranks", engine, hosts, markers, **libraries.stand_in())


@pytest.mark.slow
@needs_own_nccl
def test_steps_on_the_stand_in_for_nccl():
    """On GPUs a step is compiled in another way, so the tests of the step run there too."""
    paths = ["training/ranks", "fit/ranks/test_fit.py", "fit/ranks/test_layers.py"]
    run_suite("ranks", "mpi4py", "aa", "not contract and not slow", *paths, **libraries.stand_in())


def test_three_ranks_on_two_hosts():
    """Three is the fewest with which a process set has several members and is not the world."""
    paths = ["comm/ranks/test_backends.py", "comm/ranks/test_process_sets.py", "native/ranks"]
    paths.append("ops/ranks/test_exchanges.py")
    run_suite("ranks", "horovod-gloo", "aba", "(contract or process_sets) and not slow", *paths)


@pytest.mark.slow
def test_what_divides_by_the_ranks_on_three():
    """With two ranks, a part that is off by one often still fits."""
    paths = ["data/ranks", "ops/ranks", "native/ranks", "comm/ranks/test_backends.py"]
    paths += ["recovery/ranks/test_place.py", "recovery/ranks/test_loop_backups.py"]
    paths.append("fit/ranks/test_fit.py")
    run_suite("ranks", "mpi4py", "aab", "not slow", *paths)


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "hosts"), [("mpi4py", "aaaa"), ("horovod-mpi", "aabb")])
def test_two_sets_of_two_ranks(engine, hosts):
    run_suite("ranks", engine, hosts, "process_sets")


@pytest.mark.slow
def test_eight_ranks_on_three_hosts():
    run_suite("ranks", "mpi4py", "aaabbbcc", "many_ranks and not slow")


@pytest.mark.slow
def test_a_world_of_one():
    """It reduces nothing. This shows that a program for many ranks also runs alone."""
    run_suite("ranks", None, "a", CONTRACT)


@pytest.mark.slow
@pytest.mark.parametrize("engine", jobs.ENGINES)
def test_one_rank_under_a_launcher(engine):
    run_suite("ranks", engine, "a", CONTRACT, "ops/ranks/test_collectives.py")


@needs_own_nccl
@pytest.mark.parametrize(
    ("engine", "hosts", "markers"),
    [("mpi4py", "aa", "not slow"), slow("horovod-gloo", "ab", "slow")],
)
def test_the_shape_of_a_step_on_the_simulator(engine, hosts, markers):
    run_suite("simulated", engine, hosts, markers, **libraries.simulator())


def test_keras_2():
    run_suite("keras2", "mpi4py", "aa", "not slow", TF_USE_LEGACY_KERAS="1")


@pytest.mark.slow
@needs_own_nccl
def test_keras_2_on_the_stand_in_for_nccl():
    run_suite("keras2", "horovod-mpi", "aa", "", TF_USE_LEGACY_KERAS="1", **libraries.stand_in())


@pytest.mark.parametrize(
    ("devices", "markers"),
    [(2, "not slow"), slow(2, "slow"), slow(4, "core and not (contract or slow)")],
)
def test_mirrored_strategy(devices, markers):
    variables = {"TEST_SUITE": "strategies", "TEST_STRATEGY": f"mirrored:{devices}"}
    jobs.succeed(None, 1, *PYTEST, "-m", markers, deadline=SUITE_DEADLINE, **variables)


@pytest.mark.parametrize(
    "markers", ["core and not (contract or slow)", slow("core and (contract or slow)")]
)
def test_multi_worker_mirrored_strategy(markers):
    variables = {"TEST_SUITE": "strategies", "TEST_STRATEGY": "workers:2"}
    jobs.succeed_on_workers(*PYTEST, "-m", markers, deadline=SUITE_DEADLINE, **variables)


@pytest.mark.slow
def test_a_mirrored_strategy_inside_each_rank():
    run_suite("strategies", "horovod-mpi", "aa", "not slow", TEST_STRATEGY="mirrored:2")


@pytest.mark.slow
@needs_own_nccl
def test_a_mirrored_strategy_inside_each_rank_on_the_stand_in_for_nccl():
    variables = {"TEST_STRATEGY": "mirrored:2", **libraries.stand_in()}
    run_suite("strategies", "mpi4py", "aa", "core and not slow", **variables)


@pytest.mark.slow
@needs_own_nccl
def test_steps_are_exported_for_a_gpu_without_tensorflow(tmp_path):
    """`JAX_PYTHON` names an interpreter that can then run them, as that host would."""
    variables = libraries.stand_in()
    jobs.succeed("mpi4py", 2, "-m", "tests.gpu.export_steps", tmp_path, **variables)
    assert "@HvdtapeStart" in (tmp_path / "rank1" / "fp16.mlir").read_text()
    if python := os.environ.get("JAX_PYTHON"):
        result = jobs.Job([python, "-m", "tests.gpu.on_jax", tmp_path], **variables).finish()
        assert result.status == 0, result.output
