"""Runs the suites in ranks/ and strategies/ as real jobs, many tests to a launch."""

import pytest

from tests import jobs
from tests.jobs import SUITE_DEADLINE

# Without -s, pytest would swallow what the watchdog says of a hang.
PYTEST = ["-m", "pytest", "-xsq", "--color=no", "-p", "no:cacheprovider", "-W", "ignore"]
FIT = "test_fit or test_callbacks"


def run_suite(engine, ranks, *selection, **variables):
    variables |= {"TEST_ENGINE": engine, "TEST_RANKS": str(ranks)}
    output = jobs.succeed(engine, ranks, *PYTEST, *selection, deadline=SUITE_DEADLINE, **variables)
    assert output.count(" passed") == ranks


# Costly tests of logic that no engine changes run on one of them. The slow suite runs all on all.
ON_HOROVOD = "resuming or second_optimizer or plateaus or plain_values or warmup or first_batch"
ON_MPI4PY = "every_optimizer or lstm or (uneven and by_hand) or compiled_again or each_optimizer"
LEFT_OUT = {
    "horovod-mpi": ON_MPI4PY,
    "mpi4py": ON_HOROVOD,
    "horovod-gloo": f"xla or every_optimizer or (({FIT}) and not default)",
}


@pytest.mark.parametrize("engine", jobs.ENGINES)
def test_two_ranks(engine):
    run_suite(engine, 2, "tests/ranks", "-k", f"not ({LEFT_OUT[engine]})")


@pytest.mark.parametrize("engine", jobs.ENGINES)
def test_three_ranks(engine):
    costly = f"xla or thousand or every_optimizer or adamw or test_disagreement or {FIT}"
    half = "eager" if engine == "horovod-mpi" else "graph"
    run_suite(engine, 3, "tests/ranks", "-k", f"not ({costly} or {half}) or (default and uneven)")


@pytest.mark.parametrize("engine", jobs.ENGINES)
def test_one_rank_under_a_launcher(engine):
    run_suite(engine, 1, "tests/ranks/test_collectives.py", "-k", "not xla")


def test_the_fp16_bound_on_eight_ranks():
    run_suite("mpi4py", 8, "tests/ranks/test_compression_bounds.py", "-k", "fp16")


@pytest.mark.slow
@pytest.mark.parametrize("engine", jobs.ENGINES)
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_the_rest_of_the_matrix(engine, ranks):
    run_suite(engine, ranks, "tests/ranks" + "/test_compression_bounds.py" * (ranks == 8))


# Four devices and two workers run every test of the strategies. The other set-ups run these.
CORE = "not (fit_and or plain_values or batch_norm or resume) or idle"


def on_devices(devices, *selection):
    arguments = [*PYTEST, "tests/strategies", *selection]
    jobs.succeed(None, 1, *arguments, deadline=SUITE_DEADLINE, TEST_STRATEGY=f"mirrored:{devices}")


def test_mirrored_strategy_on_four_devices():
    on_devices(4)


def test_mirrored_strategy_on_two_devices():
    on_devices(2, "-k", CORE)


@pytest.mark.slow
def test_the_rest_on_two_devices():
    on_devices(2, "-k", f"not ({CORE})")


def test_multi_worker_mirrored_strategy():
    jobs.succeed_on_workers(
        *PYTEST, "tests/strategies", deadline=SUITE_DEADLINE, TEST_STRATEGY="workers:2"
    )


def test_a_mirrored_strategy_inside_each_rank():
    run_suite("horovod-mpi", 2, "tests/strategies", "-k", CORE, TEST_STRATEGY="mirrored:2")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["horovod-mpi", "mpi4py"])
def test_the_rest_of_a_strategy_inside_each_rank(engine):
    run_suite(engine, 2, "tests/strategies", TEST_STRATEGY="mirrored:2")


@pytest.mark.gpu
def test_two_gpus_over_nccl():
    report = jobs.succeed("horovod-mpi", 2, "-m", "hvdtape", "doctor")
    assert "NCCL" in report
    assert "GPU           every collective is right" in report
    run_suite("horovod-mpi", 2, "tests/ranks", NVIDIA_TF32_OVERRIDE="0")
