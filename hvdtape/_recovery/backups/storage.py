"""A folder, used only in ways that buckets and their mounts allow too.

A file is written once, from its start to its end. Nothing is renamed, overwritten or locked.
"""

import contextlib
import hashlib
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import tensorflow as tf

from hvdtape._compat.temporary import FULL, TemporaryFolderFull, writing_temporary_file

gfile = tf.io.gfile
Writer = Callable[[IO[bytes]], object]
MISSING = (FileNotFoundError, NotADirectoryError, tf.errors.NotFoundError)
FAILURES = (OSError, tf.errors.OpError)
_BLOCK_BYTES = 8 << 20


class BackupError(OSError, ValueError):
    pass


class Damage(Exception):
    """A file is missing, or its content is wrong. An error while reading it is not damage."""


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        plain = path.removeprefix("file://")
        self._local = None if "://" in plain else Path(plain).absolute()

    def __truediv__(self, name: str) -> str:
        return str(gfile.join(self.path, name))

    def names(self) -> set[str]:
        if self._local is None:  # `listdir` takes any failure for a missing folder.
            listed = gfile.listdir(self.path) if gfile.exists(self.path) else []
            return {name.rstrip("/") for name in listed}
        try:
            return {path.name for path in self._local.iterdir()}
        except MISSING:
            return set()

    def make(self) -> None:
        if self._local is None:
            gfile.makedirs(self.path)
        else:
            self._local.mkdir(parents=True, exist_ok=True)

    def touch(self, name: str) -> None:
        with self._open(name, 0o666) as file:
            file.write(b"")  # A `GFile` is made by its first write.

    def create(self, name: str, write: Writer, is_private: bool = False) -> str:
        """Returns the SHA-256 of the file, once that is on the disk."""
        with self._open(name, 0o600 if is_private else 0o666) as file:
            write(stream := _Stream(file))  # type: ignore[arg-type]
            if self._local:
                file.flush()
                os.fsync(file.fileno())
        return stream.digest.hexdigest()

    def flush(self) -> None:
        """Puts the list of names on the disk."""
        if self._local:
            descriptor = os.open(self._local, os.O_RDONLY)
            with contextlib.suppress(OSError):  # Not every file system can flush a folder.
                os.fsync(descriptor)
            os.close(descriptor)

    def fetch(self, name: str, target: Path) -> str:
        """Makes the file readable at that local path, and returns its SHA-256."""
        digest = hashlib.sha256()
        try:
            if self._local:
                target.symlink_to(self._local / name)
            else:
                target.touch()
            with target.open("rb") if self._local else gfile.GFile(self / name, "rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    digest.update(block)
                    if not self._local:
                        with writing_temporary_file(), target.open("ab") as copy:
                            copy.write(block)
        except MISSING:
            raise Damage(f"{self / name} is missing.") from None
        return digest.hexdigest()

    def remove(self, name: str) -> None:
        with contextlib.suppress(*MISSING):
            (gfile.rmtree if gfile.isdir(self / name) else gfile.remove)(self / name)

    def remove_if_empty(self) -> None:
        if not self.names():
            with contextlib.suppress(*FAILURES):  # It may be a mount point.
                self._local.rmdir() if self._local else gfile.rmtree(self.path)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self._explaining("The backup in {} cannot be read", "Try again once it can be"):
            yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._explaining("No backup can be written to {}", "Make it writable"):
            yield

    @contextlib.contextmanager
    def _explaining(self, failure: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except BackupError:
            raise
        except FAILURES as error:
            if isinstance(error, TemporaryFolderFull):
                advice = str(error)
            elif getattr(error, "errno", None) in FULL:
                advice = "The disk is full: make room, or choose another folder."
            else:
                advice = f"{remedy}. The cause: {error}"
            raise BackupError(
                f"{failure.format(self.path)}, and what was there is unharmed. {advice}"
            ) from error

    def _open(self, name: str, mode: int) -> IO[bytes]:
        if self._local is None:
            return gfile.GFile(self / name, "wb")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        return os.fdopen(os.open(self._local / name, flags, mode), "wb")


class _Stream(io.RawIOBase):
    """A stream that cannot seek, and hashes what is written to it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.digest = file, hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: bytes) -> int:  # type: ignore[override]
        view = memoryview(data).cast("B")
        self.digest.update(view)
        for start in range(0, len(view), _BLOCK_BYTES):
            block = view[start : start + _BLOCK_BYTES]
            self._file.write(bytes(block) if isinstance(self._file, gfile.GFile) else block)
        return len(view)
