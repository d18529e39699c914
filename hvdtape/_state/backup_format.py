"""What the three files of a backup hold, and whether they belong together."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import h5py
import tensorflow as tf

from hvdtape._base.types import Json
from hvdtape._state import packing
from hvdtape._state.snapshot import Snapshot

gfile = tf.io.gfile

FORMAT = 3
WEIGHTS, STATE, METADATA = "latest.weights.h5", "hvdtape_state.npz", "training_metadata.json"
NAMES = (WEIGHTS, STATE, METADATA)
PREVIOUS = ".bkp"


class BackupError(OSError, ValueError):
    pass


class Damage(Exception):
    pass


class WholeBackup(NamedTuple):
    metadata: Json
    weights: Path
    """A local file, whose name Keras takes."""
    values: Snapshot


class Checker:
    """Tells whether three files make one backup. It reads each large file once."""

    def __init__(self, scratch: Path, is_local: bool) -> None:
        self._scratch, self._is_local = scratch, is_local
        self._fetched: dict[str, Path] = {}
        self._checksum = functools.cache(checksum)

    def check(self, record: str, weights: str, state: str, is_newest: bool) -> WholeBackup:
        metadata = self._metadata(record)
        paths = {WEIGHTS: weights} | ({STATE: state} if "hvdtape_format" in metadata else {})
        for name, path in paths.items():
            with self._reading(path) as file:
                if "sha256" not in metadata:
                    (_read_weights if name == WEIGHTS else _read_state)(file)
                elif self._checksum(file) != metadata["sha256"][name]:
                    raise Damage(f"{path} does not match its checksum in {record}.")
        is_previous = all(path.endswith(PREVIOUS) for path in (record, *paths.values()))
        if not ("sha256" in metadata or is_newest or is_previous):
            raise Damage("With no checksums, only the names show which files belong together.")
        values = _read_state(self._fetched[state]) if STATE in paths else {}
        return WholeBackup(metadata, self._fetched[weights], values)

    def _metadata(self, path: str) -> Json:
        with self._reading(path) as file:
            metadata = json.loads(file.read_bytes())
            version = int(metadata.get("hvdtape_format", 0))
            is_sealed = version == FORMAT or not {"sha256", "checksum"}.isdisjoint(metadata)
            if is_sealed and metadata != sealed(metadata):
                raise Damage(f"{path} does not match its own checksum.")
            if version <= FORMAT and not isinstance(metadata.get("epoch"), int):
                raise Damage(f"{path} names no epoch.")
        if version > FORMAT:
            raise BackupError(
                f"{path} has format {version}, from a newer hvdtape. Upgrade hvdtape to resume."
            )
        return metadata

    @contextlib.contextmanager
    def _reading(self, path: str) -> Iterator[Path]:
        if not gfile.exists(path):
            raise Damage(f"{path} is missing.")
        try:
            if path not in self._fetched:
                local = self._scratch / f"{len(self._fetched)}.{WEIGHTS}"
                if self._is_local:
                    local.symlink_to(Path(path).absolute())
                else:
                    gfile.copy(path, str(local), overwrite=True)
                self._fetched[path] = local
            yield self._fetched[path]
        except Damage:
            raise
        except Exception as error:  # Parsers raise all kinds for bytes that they do not expect.
            raise Damage(f"{path} cannot be read: {error}.") from error


def sealed(metadata: Mapping[str, Json]) -> dict[str, Json]:
    """With a checksum of the rest."""
    rest = json.loads(json.dumps({k: v for k, v in metadata.items() if k != "checksum"}))
    text = json.dumps(rest, sort_keys=True).encode()
    return {**metadata, "checksum": hashlib.sha256(text).hexdigest()}


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def _read_weights(path: Path) -> None:
    def read(name: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset):
            item[()]

    with h5py.File(path) as file:
        file.visititems(read)


def _read_state(path: Path) -> Snapshot:
    with path.open("rb") as file:
        return packing.read(file)
