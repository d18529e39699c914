"""A backup's record: the JSON file that says what the backup is, and has its checksums."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from hvdtape._compat.types import Json
from hvdtape._recovery.backups.storage import BackupError, Damage, Folder
from hvdtape._training.state.inventory import Inventory
from hvdtape._training.state.snapshot import Snapshot

FORMAT, _FIRST_WITH_CHECKSUMS = 4, 3


class WholeBackup(NamedTuple):
    record: Json
    weights: Path
    """A local path of the weights file, with a name that Keras accepts."""
    values: Callable[[Inventory], Snapshot]
    """Returns the rest of the state, by the keys of the given inventory."""


class Fetcher:
    """Reads each of a folder's files once."""

    def __init__(self, folder: Folder, scratch: Path) -> None:
        self._folder, self._scratch, self._attempts = folder, scratch, 0
        self._fetched: dict[str, tuple[Path, str]] = {}

    def file(self, name: str, checksum: str | None = None) -> Path:
        if name not in self._fetched:
            self._attempts += 1
            local = self._scratch / f"{self._attempts}.weights.h5"
            self._fetched[name] = local, self._folder.fetch(name, local)
        local, found = self._fetched[name]
        if checksum not in (None, found):
            raise Damage(f"{self._folder / name} does not match its checksum.")
        return local

    def record(self, name: str) -> Json:
        path, text = self._folder / name, self.file(name).read_bytes()
        try:
            record = json.loads(text)
            version = int(record.get("hvdtape_format", 0))
        except (AttributeError, TypeError, ValueError) as error:
            raise Damage(f"{path} is no record of a backup: {error}.") from error
        is_sealed = _FIRST_WITH_CHECKSUMS <= version <= FORMAT
        if (is_sealed or {"sha256", "checksum"} & set(record)) and record != sealed(record):
            raise Damage(f"{path} does not match its own checksum.")
        if version > FORMAT:
            raise BackupError(
                f"{path} has format {version}, from a newer hvdtape. Upgrade hvdtape to resume."
            )
        if not isinstance(record.get("epoch"), int):
            raise Damage(f"{path} names no epoch.")
        return record


def sealed(record: Mapping[str, Json]) -> dict[str, Json]:
    """Returns the record with a checksum of its other fields."""
    rest = json.loads(json.dumps({k: v for k, v in record.items() if k != "checksum"}))
    text = json.dumps(rest, sort_keys=True).encode()
    return {**record, "checksum": hashlib.sha256(text).hexdigest()}
