import gzip
import re
import sys

import numpy as np
import pytest
import tensorflow as tf

from examples import task
from tests.gpu import libraries
from tests.gpu.libraries import needs_own_nccl
from tests.support import jobs
from tests.support.jobs import quietly
from tests.support.models import assert_close


def figure(output, name):
    return float(re.search(rf"{name}: ([\d.]+)", output)[1])


@pytest.mark.parametrize(
    "over_nccl", [False, pytest.param(True, marks=[needs_own_nccl, pytest.mark.slow])]
)
def test_custom_loop(over_nccl):
    if over_nccl:
        program = ("-m", "tests.gpu.stand_in", "examples/custom_loop.py")
        output = quietly("mpi4py", 2, *program, **libraries.stand_in())
    else:
        output = quietly("horovodrun", 2, "examples/custom_loop.py")
    assert figure(output, "test accuracy") >= 96
    assert output.count("epoch 1/") == 1
    assert re.search(r"2 ranks agree on every weight; rank 0 sent [1-9][\d,]+ bytes", output)


@pytest.mark.slow
@needs_own_nccl
def test_custom_loop_on_the_simulator():
    """Its values are garbage there, so the ranks' weights cannot be compared."""
    program = ("-m", "tests.programs.on_the_simulator", "examples/custom_loop.py", "--epochs", 2)
    output = jobs.succeed("horovodrun", 2, *program, **libraries.simulator())
    assert output.count("each step went through NCCL") == 2
    assert "test accuracy" in output


@pytest.mark.slow
@pytest.mark.parametrize(("name", "engine"), [("keras_fit", "mpi4py"), ("combined", "horovod-mpi")])
def test_it_learns(name, engine):
    assert figure(quietly(engine, 2, f"examples/{name}.py"), "test accuracy") >= 96


@pytest.mark.slow
def test_the_language_model_learns_the_same_in_fit_and_in_a_loop():
    script = "examples/language_model.py"
    output = quietly("horovod-mpi", 2, script)
    loss = figure(output, "loss per token after fit")
    assert loss < 0.8 * figure(output, "loss per token at the start")
    for other in (output, quietly(None, 1, script)):
        assert figure(other, "loss per token after the loop") == pytest.approx(loss, rel=1e-3)


@pytest.mark.slow
def test_one_script_gives_one_result_anywhere():
    script = "examples/anywhere.py"
    alone = figure(quietly(None, 1, script), "test loss")
    assert alone < 0.5
    for output in (
        quietly(None, 1, script, "--cpus", "2"),
        jobs.succeed_on_workers(script),
        quietly("horovodrun", 2, script),
    ):
        assert figure(output, "test loss") == pytest.approx(alone, rel=1e-4)


def test_a_folder_of_idx_files(tmp_path):
    for prefix in ("train", "t10k"):
        images, labels = bytes(16) + bytes([0, 255] * 784), bytes(8) + bytes([3, 7])
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    (images, labels), _ = task.load("fashion-mnist", tmp_path)
    np.testing.assert_array_equal(images, np.tile([0, 1], (2, 392)))
    assert labels.tolist() == [3, 7]


@pytest.mark.slow
def test_retrieval_goes_on_with_more_ranks_exports_and_has_one_process_recall(tmp_path):
    script = "examples/retrieval.py"
    job = jobs.start("horovodrun", 2, script, tmp_path)
    job.wait_for("epoch 2/")
    job.process.terminate()
    assert "All ranks have stopped" in job.finish().output
    output, alone = quietly("mpi4py", 3, script, tmp_path), quietly(None, 1, script, tmp_path / "1")
    assert "epoch 2/" not in output
    assert figure(output, "recall in 100") == pytest.approx(figure(alone, "recall in 100"), abs=0.3)
    assert figure(output, "recall in 100") > 1.2 * figure(output, "by popularity alone")
    ids = dict.fromkeys(("user", "movie"), np.arange(600))
    found, expected = (tf.saved_model.load(f / "export") for f in (tmp_path, tmp_path / "1"))
    assert_close(found.serve(ids), expected.serve(ids), 0.02)


@pytest.mark.slow
def test_every_example_passes_verify():
    output = jobs.succeed("mpi4py", 2, "-m", "tests.programs.verified_examples")
    gaps = dict(re.findall(r"^(\w+) passes, but for \[(.+)\]", output, re.M))
    assert output.count("passes, but for") == 9
    assert not gaps


@pytest.mark.slow
def test_training_from_files_is_pre_empted_and_goes_on_with_more_ranks(tmp_path):
    arguments = ["examples/tfrecords.py", tmp_path, "--epochs", "60"]
    job = jobs.start("mpi4py", 2, *arguments)
    job.wait_for("Epoch 3/")
    next(p for p in job.processes() if p.info["environ"].get("PMIX_RANK") == "1").terminate()
    assert "All ranks have stopped" in job.finish().output
    output = quietly("mpi4py", 3, *arguments)
    assert "Epoch 2/" not in output
    assert "repeats" not in output
    assert figure(output, "test accuracy") >= 96


@pytest.mark.slow
def test_a_model_that_fits_its_memory_only_with_sharded_state():
    output = quietly("mpi4py", 4, "examples/large_model.py")
    assert figure(output, "last loss") < 0.8 * figure(output, "first loss")
    result = jobs.run("mpi4py", 4, "examples/large_model.py", "--no-sharding")
    assert result.status != 0
    assert re.search("OOM|ResourceExhausted|MemoryError|bad_alloc", result.output)


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="its tokenizer needs Python 3.11")
def test_fine_tuning_is_pre_empted_goes_on_and_exports(tmp_path):
    job = jobs.start("horovodrun", 2, "examples/fine_tune.py", tmp_path)
    job.wait_for("Epoch 2/")
    job.process.terminate()
    assert "All ranks have stopped" in job.finish().output
    output = quietly("mpi4py", 2, "examples/fine_tune.py", tmp_path)
    assert "Epoch 1/" not in output
    assert figure(output, "test accuracy") >= 80
    test, exported = np.load(tmp_path / "test.npz"), tf.saved_model.load(tmp_path / "export")
    is_right = np.argmax(exported.serve(test["tokens"]), axis=1) == test["labels"]
    assert 100 * is_right.mean() == pytest.approx(figure(output, "test accuracy"), abs=0.1)
