"""Finds and measures the files that paths and patterns name."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import tensorflow as tf

Paths: TypeAlias = (
    str | os.PathLike[str] | tf.Tensor | Iterable[str | bytes | os.PathLike[str] | tf.Tensor]
)
AT_A_TIME = 32
"""The number of parallel requests. A bucket takes tens of milliseconds to answer each."""


def find_files(files: Paths) -> list[tuple[str, int]]:
    """Returns each file with its size in bytes, as many times as it is listed."""
    if isinstance(files, tf.Tensor):
        files = files.numpy().ravel().tolist() if files.shape.rank else files.numpy()
    given = [files] if isinstance(files, str | bytes | os.PathLike) else list(files)
    if not given:
        raise FileNotFoundError("hvd.shard_files got no file. Pass a pattern or some paths.")
    patterns = [os.fsdecode(p.numpy() if isinstance(p, tf.Tensor) else p) for p in given]
    found: list[tuple[str, int]] = []
    with ThreadPoolExecutor(AT_A_TIME) as pool:
        for pattern, size in zip(patterns, pool.map(_size, patterns), strict=True):
            paths = [pattern] if size is not None else _matches(pattern)
            sizes = [size] if size is not None else pool.map(_size, paths)
            matched = [(p, s) for p, s in zip(paths, sizes, strict=True) if s is not None]
            if not matched:
                raise FileNotFoundError(f"no file matches {pattern!r}. {_advice(pattern)}")
            found += matched
    return found


def _size(path: str) -> int | None:
    """Returns a file's size in bytes, or None if the path is not a file."""
    with contextlib.suppress(tf.errors.NotFoundError):
        statistics = tf.io.gfile.stat(path)
        return None if statistics.is_directory else int(statistics.length)
    return None


def _matches(pattern: str) -> list[str]:
    """Expands a pattern. A folder that exists is taken literally, even with `[` or `*` in its
    name."""
    folder, _, name = pattern.rpartition("/")
    with contextlib.suppress(tf.errors.NotFoundError):
        if re.search(r"[*?[]", folder) and tf.io.gfile.isdir(folder):
            return [
                f"{folder}/{n}" for n in sorted(fnmatch.filter(tf.io.gfile.listdir(folder), name))
            ]
        return sorted(tf.io.gfile.glob(pattern))
    return []


def _advice(pattern: str) -> str:
    if tf.io.gfile.isdir(pattern):
        return f"That is a folder. For the files in it, pass {pattern.rstrip('/') + '/*'!r}."
    if "[" in pattern:
        return "In a pattern, `[1]` stands for `1`. To match the bracket, write `[[]1]`."
    return "Check the path, and that every host has the files."
