"""Build Horovod for the TensorFlow in use, and install it."""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from hvdtape._cli import horovod_toolchain as toolchain
from hvdtape._cli.horovod_fixes import ADDED_FILES, FIXES, apply_fixes
from hvdtape._cli.horovod_toolchain import BuildError

_VERSION = "0.28.1"
_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
# The build imports TensorFlow, so it cannot be isolated and its tools must be here.
_BUILD_TOOLS = ["cmake", "setuptools", "wheel", "packaging", "cloudpickle", "psutil", "pyyaml"]
_PIP = [sys.executable, "-m", "pip"]
_UNISOLATED = ["--no-deps", "--no-build-isolation"]
# How gcc, pip, Python and CMake report an error. The bare word also occurs in warnings.
_ERROR = r"\b(error|ERROR|\w+Error):|CMake Error"
_PROOF = """
import horovod.tensorflow as h
built = {"Gloo": h.gloo_built(), "MPI": h.mpi_built(), "NCCL": h.nccl_built()}
print("built with", ", ".join(name for name in built if built[name]))
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nccl", action="store_true", help="also build Horovod's own NCCL path")
    parser.add_argument("--force", action="store_true", help="build even if a wheel is cached")
    parser.add_argument(
        "--cache-dir",
        type=Path,
        default=Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hvdtape",
        help="where wheels and build logs are kept (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        _install(arguments.cache_dir.resolve(), nccl=arguments.nccl, force=arguments.force)
    except (BuildError, OSError) as error:
        print(f"hvdtape install-horovod: {error}", file=sys.stderr)
        return 1
    return 0


def _install(cache: Path, *, nccl: bool, force: bool) -> None:
    switches = {
        "HOROVOD_WITH_TENSORFLOW": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITHOUT_PYTORCH": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses the bundled Gloo otherwise.
        **toolchain.mpi_switches(),
        **(toolchain.nccl_switches(cache / "nccl") if nccl else {}),
    }
    key = _build_key(switches)
    folder = cache / f"horovod-{key}"
    folder.mkdir(parents=True, exist_ok=True)
    steps = _Steps(
        log=folder / "build.log",
        environment={
            "MAKEFLAGS": f"-j{min(os.cpu_count() or 1, 8)}",
            **os.environ,
            **switches,
            "PATH": toolchain.search_path(),
        },
    )
    wheel = next(folder.glob("*.whl"), None)
    if wheel is None or force:
        toolchain.require_compiler()
        wheel = _build_wheel(steps, folder, key)
        steps.run("Removing any earlier Horovod", [*_PIP, "uninstall", "--yes", "horovod"])
    else:
        print(f"Using the cached wheel {wheel}")
    steps.run("Installing Horovod", [*_PIP, "install", str(wheel)])
    output = steps.run("Importing Horovod", [sys.executable, "-c", _PROOF])
    print(f"Horovod {_VERSION} is ready,", *re.findall("built with .*", output))


def _build_key(switches: dict[str, str]) -> str:
    """A digest of everything that a built wheel depends on."""
    tensorflow = metadata.packages_distributions().get("tensorflow")
    if not tensorflow:
        raise BuildError("TensorFlow is not installed here. Install it first.")
    chosen = {k: v for k, v in os.environ.items() if re.match("HOROVOD_|CC$|CXX$", k)}
    facts = (
        sorted((name, metadata.version(name)) for name in set(tensorflow)),
        sysconfig.get_config_var("EXT_SUFFIX"),
        toolchain.mpi_version(),
        sorted((chosen | switches).items()),
        FIXES,
        ADDED_FILES,
    )
    return "b" + hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


class _Steps:
    """Runs commands into one log, showing progress and explaining a failure."""

    def __init__(self, log: Path, environment: dict[str, str]) -> None:
        self._log = log
        self._environment = environment

    def run(self, title: str, command: list[str], **variables: str) -> str:
        print(f"{title} ...", flush=True)
        lines = []
        shown = 0
        with (
            self._log.open("a", encoding="utf-8") as log,
            subprocess.Popen(
                command,
                env=self._environment | variables,
                cwd=self._log.parent,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            ) as process,
        ):
            for line in process.stdout or ():
                log.write(line)
                lines.append(line)
                progress = re.search(r"\[ *(\d+)%\]", line)
                if progress and int(progress[1]) >= shown + 10:
                    shown = int(progress[1])
                    print(f"  {shown}%", flush=True)
        if process.returncode:
            errors = [line for line in lines if re.search(_ERROR, line)]
            cause = "".join(errors[:5] or lines[-5:])
            raise BuildError(f"{title} failed:\n{cause}The whole log is {self._log}")
        return "".join(lines)


def _build_wheel(steps: _Steps, folder: Path, key: str) -> Path:
    steps.run("Installing the build tools", [*_PIP, "install", *_BUILD_TOOLS])
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        work = Path(temporary)
        # pip checks the hash before it runs any of the package's code.
        pinned = work / "requirements.txt"
        pinned.write_text(f"horovod=={_VERSION} --hash=sha256:{_SHA256}\n")
        steps.run(
            f"Fetching Horovod {_VERSION}",
            [*_PIP, "download", *_UNISOLATED, "-r", str(pinned), "-d", temporary],
        )
        shutil.unpack_archive(work / f"horovod-{_VERSION}.tar.gz", work)
        source = work / f"horovod-{_VERSION}"
        apply_fixes(source)
        steps.run(
            "Compiling Horovod (a few minutes)",
            [*_PIP, "wheel", "-v", *_UNISOLATED, "-w", temporary, str(source)],
            # Each build is its own version, so pip knows whether it is the one installed.
            HOROVOD_LOCAL_VERSION=f"hvdtape.{key}",
        )
        built = next(work.glob("*.whl"))
        # Moved in only when whole, so an interrupted build is never taken for a cached one.
        return built.replace(folder / built.name)
