"""Runs `mpirun` for `horovodrun`, so that a SIGTERM reaches the ranks and leaves them time."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Mapping
from typing import NoReturn

import psutil

_PR_SET_PDEATHSIG = 1
_MARK = "HOROVOD_SIGUSR2_IS_SIGTERM"
_SECONDS_FOR_CTRL_C = 5
_ONLY_TO_RANKS = {f"{p}_MCA_odls_base_signal_direct_children_only": "1" for p in ("OMPI", "PRTE")}
"""Or a signal would go to each rank's process group, and end its data loader's workers."""


def run(command: str, environment: Mapping[str, str], passes_sigterm_on: bool) -> NoReturn:
    """`command` is Horovod's, for a shell. Open MPI kills its ranks a second after a SIGTERM,
    but passes SIGUSR2 on. A rank is told to take the one for the other."""
    if passes_sigterm_on:
        os.execve("/bin/sh", ["/bin/sh", "-c", f"exec {command}"], environment)
    prctl, arguments = ctypes.CDLL(None).prctl, command.removeprefix("mpirun")
    job = uuid.uuid4().hex
    mpirun = subprocess.Popen(
        ["/bin/sh", "-c", f"exec mpirun -x {_MARK}={job} {arguments}"],
        env={**_ONLY_TO_RANKS, **environment},
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),  # If this process is killed.
    )

    def end_soon(*_: object) -> None:
        # A terminal has told mpirun too, which leaves its ranks behind if it is told twice.
        timer = threading.Timer(_SECONDS_FOR_CTRL_C, mpirun.terminate)
        timer.daemon = True
        timer.start()

    def pass_on(*_: object) -> None:
        mpirun.send_signal(signal.SIGUSR2)
        threading.Thread(target=_signal_orphans, args=[job], daemon=True).start()

    signal.signal(signal.SIGINT, end_soon)
    signal.signal(signal.SIGTERM, pass_on)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda received, _: mpirun.send_signal(received))
    status = mpirun.wait()
    sys.exit(status if status >= 0 else 128 - status)


def _signal_orphans(job: str) -> None:
    """If a rank is a shell script, SIGUSR2 ends only the shell, and `mpirun` would wait for what
    that had started. This passes the signal on to such processes, on this host."""
    signalled: set[psutil.Process] = set()
    while True:
        time.sleep(0.5)
        found = [p for p in psutil.process_iter(["environ"]) if p.info["environ"]]
        own = {p.pid: p for p in found if p.info["environ"].get(_MARK) == job}
        for process in set(own.values()) - signalled:
            with contextlib.suppress(OSError, psutil.Error):
                if process.ppid() not in own and os.getpgid(process.pid) not in own:
                    signalled.add(process)
                    process.send_signal(signal.SIGUSR2)
