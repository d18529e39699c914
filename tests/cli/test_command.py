import os
import re
import sys

import pytest

from hvdtape._cli import bench, install_horovod, main
from hvdtape._comm.engines.launcher import find_launcher
from tests.support import jobs


def test_help_does_not_import_tensorflow():
    output = jobs.quietly(None, 1, "-X", "importtime", "-m", "hvdtape", "--help")
    assert "install-horovod" in output
    assert not re.search(r"\| +(tensorflow|keras)\b", output)


def test_install_names_a_missing_compiler(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["install-horovod", "--cache-dir", str(tmp_path)]) == 1
    assert "`no-such-compiler` was not found" in capsys.readouterr().err


def test_install_gives_the_cause_and_the_log_of_a_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert main(["install-horovod", "--cache-dir", str(tmp_path)]) == 1
    message = capsys.readouterr().err
    assert "No matching distribution" in message
    assert str(next(tmp_path.glob("*/build.log"))) in message


def test_install_finds_the_compilers_error_among_its_warnings(tmp_path):
    source = tmp_path / "error.cc"
    source.write_text("#warning strerror(errno) in error.cc\n" * 5 + "int x = undeclared;\n")
    steps = install_horovod._Steps(tmp_path / "build.log", dict(os.environ))
    with pytest.raises(install_horovod.BuildError, match=r"failed:\n.*error: .*undeclared"):
        steps.run("Compiling", ["c++", "-c", str(source)])


def test_doctor_alone(capsys):
    assert main(["doctor"]) == 0
    assert re.search(
        r"kernels, with.* calls from XLA.*built with Gloo, MPI.*No problem found",
        capsys.readouterr().out,
        re.S,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "path"), [("1", "shared memory alone"), ("0", "because HVDTAPE_SHARED_MEMORY is 0")]
)
def test_doctor_checks_a_job(setting, path):
    output = jobs.quietly(
        "horovod-mpi", 2, "-m", "hvdtape", "doctor", HVDTAPE_SHARED_MEMORY=setting
    )
    assert path in output
    assert "2 ranks on 1 hosts, backend horovod" in output
    assert output.count("every collective is right") == 1
    assert "a step of fit equals one process's" in output


@pytest.mark.slow
def test_doctor_flags_a_rank_with_another_version(tmp_path):
    record = tmp_path / "keras-0.1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: keras\nVersion: 0.1\n")
    doctor = [sys.executable, "-m", "hvdtape", "doctor", "--backend", "mpi"]
    odd = [":", "-np", "1", "env", f"PYTHONPATH={tmp_path}", *doctor]
    result = jobs.Job([*jobs.launcher("mpi4py", 1), *doctor, *odd]).finish()
    assert result.status != 0
    assert "Rank 1 has keras 0.1, but rank 0 has 3." in result.output


@pytest.mark.slow
def test_bench_measures_each_engine_and_compression():
    output = jobs.quietly(
        "mpi4py", 2, "-m", "hvdtape", "bench", "--megabytes", "1", "--repeats", "1"
    )
    rows = re.findall(r"^(horovod|mpi) +(none|fp16|bf16|int8|powersgd) +\d", output, re.M)
    assert len(set(rows)) == 10


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_bench_times_a_step_with_each_way_to_communicate(ranks):
    arguments = ["-m", "hvdtape", "bench", "--step", "tiny", "--repeats", "1"]
    output = jobs.quietly("horovod-mpi", ranks, *arguments)
    rows = dict(re.findall(r"^(\S.*?) +[\d.]+ +[\d.]+ +([\d.]+)%$", output, re.M))
    ours = [
        f"hvdtape, {name}" for name in ("none", "fp16", "bf16", "int8", "powersgd", "sharded state")
    ]
    assert list(rows) == ["no communication", *ours]
    assert rows["no communication"] == "100.0"


@pytest.mark.slow
def test_bench_times_horovod_in_a_launch_of_its_own():
    arguments = ["-m", "hvdtape", "bench", "--step", "tiny", "--repeats", "1", "--horovod"]
    output = jobs.succeed("horovod-mpi", 2, *arguments)
    assert re.findall(r"^(\S.*?) +[\d.]+ ", output, re.M)[-2:] == [
        "no communication",
        "Horovod grouped",
    ]


@pytest.mark.parametrize(("fp16", "verdict"), [(0.5, "fp16 is fastest"), (2.0, "does not pay")])
def test_bench_says_whether_compression_pays(fp16, verdict):
    assert verdict in bench._table({"mpi": {"none": 1.0, "fp16": fp16, "int8": 0.99}}, 2, 1)


def test_bench_needs_a_launcher(capsys):
    assert main(["bench"]) == 2
    assert "horovodrun -np 2 hvdtape bench" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0"}, None),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMI_SIZE": "1"}, None),
        ({"SLURM_STEP_NUM_TASKS": "1", "OMPI_COMM_WORLD_SIZE": "2"}, ("mpirun", 2)),
        ({"SLURM_STEP_NUM_TASKS": "2"}, ("srun", 2)),
    ],
)
def test_a_lone_slurm_task_has_no_launcher(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert find_launcher() == expected
