"""Builds the native library. The metadata is in pyproject.toml.

Zig's compiler comes from PyPI, so the system needs none. The library uses no header of Python's
or TensorFlow's and links only to an old glibc, so one wheel serves every version of them.
"""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = Path("hvdtape/_native/src")
GLIBC = "2.27"  # What TensorFlow's own wheels need.
FLAGS = [
    "-mcpu=baseline",
    "-std=c++20",
    "-O3",
    "-ffp-contract=off",  # Every set of instructions must round alike.
    "-fvisibility=hidden",
    f"-Wl,--version-script={SOURCES / 'exports.map'}",
    "-fPIC",
    "-shared",
    "-s",
]


class BuildWithZig(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".so"

    def build_extension(self, ext: Extension) -> None:
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        compiler = [sys.executable, "-m", "ziglang", "c++"]
        target = f"--target={self.plat_name.rpartition('-')[2]}-linux-gnu.{GLIBC}"
        # Zig needs a cache, and a container's user may have no home for one.
        has_home = os.access(
            os.environ.get("XDG_CACHE_HOME") or os.environ.get("HOME", ""), os.W_OK
        )
        cache = {} if has_home else {"ZIG_GLOBAL_CACHE_DIR": str(Path(self.build_temp).resolve())}
        command = [*compiler, target, *FLAGS, *ext.sources, "-o", library]
        subprocess.run(command, check=True, env=cache | os.environ)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            "hvdtape._native.libhvdtape",
            sources=sorted(map(str, SOURCES.glob("*.cc"))),
            depends=sorted(map(str, [*SOURCES.glob("*.h"), SOURCES / "exports.map"])),
        )
    ],
    cmdclass={"build_ext": BuildWithZig, "bdist_wheel": WheelForAnyPython},
)
