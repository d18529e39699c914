"""Starts real jobs, with a deadline, and checks that they leave no process behind."""

import contextlib
import dataclasses
import json
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import uuid
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
ENGINES = ("horovod-mpi", "horovod-gloo", "mpi4py")
# Deadlines catch hangs, so they leave room for a slow and busy machine.
DEADLINE, SUITE_DEADLINE = 400, 3600
_ENVIRONMENT = {
    "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle": "1",  # Two jobs run at once, and neither knows of the other.
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "PYTHONUNBUFFERED": "1",
}


def launcher(engine, ranks):
    mpirun = ["mpirun", "--bind-to", "none", "-np", str(ranks)]
    return {
        "horovodrun": ["horovodrun", "-np", str(ranks)],
        "horovod-mpi": mpirun,  # horovodrun would call it too, after importing TensorFlow twice.
        "horovod-gloo": ["horovodrun", "--gloo", "-np", str(ranks)],
        "mpi4py": mpirun,
        None: [],
    }[engine]


@dataclasses.dataclass
class Result:
    status: int
    output: str
    ended: float


class Job:
    def __init__(self, command, cwd=ROOT, **variables):
        self._tag = uuid.uuid4().hex  # Ranks outlive their parent, but not their environment.
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env={**os.environ, **_ENVIRONMENT, **variables, "TEST_JOB": self._tag},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("TEST_JOB") == self._tag]

    def kill(self, number=signal.SIGKILL):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def wait_for(self, text, deadline=DEADLINE):
        end = time.monotonic() + deadline
        while text not in self.output:
            if self.process.poll() is not None or time.monotonic() > end:
                self.kill()
                raise AssertionError(f"The job never printed {text!r}:\n{self.output}")
            time.sleep(0.01)

    def finish(self, deadline=DEADLINE):
        try:
            status = self.process.wait(deadline)
            ended = time.time()
            while self.processes() and time.time() < ended + 10:
                time.sleep(0.2)
            assert not self.processes(), f"Processes were left behind:\n{self.output}"
            return Result(status, self.output, ended)
        except subprocess.TimeoutExpired:
            self.kill(signal.SIGABRT)  # pytest's fault handler prints each rank's stack.
            time.sleep(2)
            raise AssertionError(f"No end after {deadline} s:\n{self.output}") from None
        finally:
            self.kill()
            self.process.wait()
            self._log.close()


def start(engine, ranks, *arguments, **variables):
    if engine:
        variables.setdefault("HVDTAPE_BACKEND", "mpi" if engine == "mpi4py" else "horovod")
    return Job([*launcher(engine, ranks), sys.executable, *arguments], **variables)


def run(engine, ranks, *arguments, deadline=DEADLINE, **variables):
    return start(engine, ranks, *arguments, **variables).finish(deadline)


def succeed(engine, ranks, *arguments, **options):
    result = run(engine, ranks, *arguments, **options)
    assert result.status == 0, result.output
    return result.output


def quietly(engine, ranks, *arguments, **options):
    """A healthy run warns of nothing, though on a busy machine a rank or its input may be slow."""
    output = succeed(engine, ranks, *arguments, **options)
    warnings = re.findall(
        r".*(?:\[hvdtape \d+\] WARNING|AutoGraph|hvdtape\S*.*Warning|retracing).*", output
    )
    assert [line for line in warnings if not re.search("is steadily|bounds", line)] == []
    return output


def succeed_on_workers(*arguments, deadline=DEADLINE, **variables):
    """Runs two workers of a MultiWorkerMirroredStrategy on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    jobs = [start(None, 1, *arguments, TF_CONFIG=json.dumps(t), **variables) for t in tasks]
    try:
        for job in jobs:
            result = job.finish(deadline)
            assert result.status == 0, result.output
    finally:
        for job in jobs:
            job.kill()
    return result.output
