"""`hvd.run`. Most of its functions leave TensorFlow out, which is slow to start."""

import os
import signal

import pytest

from tests.support import jobs

PROGRAM = """
import os, sys, time
import hvdtape

def own_rank():
    return int(os.environ["OMPI_COMM_WORLD_RANK"])

def fail_here():
    if own_rank() == 1:
        raise KeyError("the first cause")
    time.sleep(600)

def wait():
    print("rank", own_rank(), "waits")
    time.sleep(600)
"""


def start(line):
    return jobs.start(None, 1, "-c", PROGRAM + line)


def test_results_come_in_the_order_of_the_ranks():
    call = "hvdtape.run(lambda a, b: a * own_rank() + b, [2], {'b': 1}, num_proc=3)"
    result = start(f"print({call}, 'tensorflow' in sys.modules)").finish()
    assert (result.status, result.output) == (0, "[1, 3, 5] False\n")


@pytest.mark.slow
def test_the_example_in_its_docstring_reduces():
    jobs.succeed(None, 1, "-c", "from tests.support import docstrings; docstrings.run(['run'])")


def test_an_exception_comes_back_with_its_traceback():
    line = "try: hvdtape.run(fail_here)\nexcept KeyError as e: print('caught', e, e.__cause__)"
    caught = start(line).finish().output.partition("caught")[2]
    assert caught.startswith(" 'the first cause' Rank 1 raised:\nTraceback")
    assert "in fail_here" in caught


def test_a_rank_that_is_killed():
    result = start("hvdtape.run(lambda: os.kill(os.getpid(), 9))").finish()
    assert "but with no exception" in result.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_caller(number):
    job = start("import signal; signal.signal(2, signal.default_int_handler); hvdtape.run(wait)")
    job.wait_for("rank 0 waits"), job.wait_for("rank 1 waits")
    os.kill(job.process.pid, number)
    assert ("KeyboardInterrupt" in job.finish().output) == (number == signal.SIGINT)
