"""Builds the native library. The metadata is in pyproject.toml.

Zig's compiler comes from PyPI, so the system needs none. The library uses no header of Python's
or TensorFlow's and links only to an old glibc, so one wheel serves every version of them.
"""

import platform
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = Path("hvdtape/_native/src")
GLIBC = "2.27"  # What TensorFlow's own wheels need.
FLAGS = [
    f"--target={platform.machine()}-linux-gnu.{GLIBC}",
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
        subprocess.run([*compiler, *FLAGS, *ext.sources, "-o", library], check=True)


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
