"""The backups in a folder. A kill at any moment leaves a whole one.

Each backup has its own file names, and is whole once its record is written. While its files are
being written or deleted, a marker file stands beside them. So a backup that was interrupted is
never taken for a damaged one.
"""

import contextlib
import functools
import json
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

from hvdtape._compat.log import logger
from hvdtape._compat.types import Json
from hvdtape._fit.state import ModelState
from hvdtape._recovery.backups import older_formats
from hvdtape._recovery.backups.claim import Claim
from hvdtape._recovery.backups.record import FORMAT, Fetcher, WholeBackup, sealed
from hvdtape._recovery.backups.storage import FAILURES, BackupError, Damage, Folder, Writer
from hvdtape._training.state import packing
from hvdtape._training.state.snapshot import Snapshot

WEIGHTS, STATE, RECORD, UNFINISHED = "weights.h5", "state.npz", "json", "unfinished"
_FILE = re.compile(r"(backup-(\d+)-\w+)\.(?:weights\.h5|state\.npz|json|unfinished)")
_OLDER = "that of an older format"


class BackupFiles:
    def __init__(self, folder: str, keeps_previous: bool = False, patience: float = 0) -> None:
        """`patience` is how many seconds to wait for another job to release the folder."""
        self.folder = Folder(folder)
        self._keeps_previous, self._patience = keeps_previous, patience
        self._claim: Claim | None = None
        self._last_whole: str | None = None

    def claim(self) -> None:
        with self.folder.writing():
            self._claim = self._claim or Claim(self.folder, self._patience)

    def release(self) -> None:
        claim, self._claim = self._claim, None
        if claim:
            claim.release()

    def find(self, scratch: Path, state: ModelState) -> WholeBackup | None:
        """The newest whole backup, or None if there never was one. It changes nothing."""
        damage = None
        with self.folder.reading():
            names, fetcher = self.folder.names(), Fetcher(self.folder, scratch)
            for stem, read in self._candidates(names, fetcher, state):
                try:
                    found = read()
                except Damage as error:
                    damage = damage or (None if f"{stem}.{UNFINISHED}" in names else error)
                    continue
                if damage:
                    epoch = found.record["epoch"] + 1
                    logger.warning("%s So an earlier backup is used, from epoch %d.", damage, epoch)
                self._last_whole = stem
                return found
        if damage:
            raise BackupError(
                f"{damage} No other backup is whole, and nothing was changed. Put back a good "
                f"copy, or delete {self.folder.path} to train from the start. With "
                "double_checkpoint=True, BackupAndRestore keeps an earlier backup to fall back on."
            )
        return None

    def write(self, weights: Writer, values: Snapshot, record: Json) -> None:
        folder = self.folder
        with self._holding() as names:
            stems = _stems(names)
            stem = f"backup-{max(stems.values(), default=0) + 1:08}-{secrets.token_hex(4)}"
            with self._cleaning_up(stem):
                folder.touch(f"{stem}.{UNFINISHED}")
                folder.flush()
                checksums = {
                    WEIGHTS: folder.create(f"{stem}.{WEIGHTS}", weights),
                    # An iterator's buffers hold samples, so no other user may read this one.
                    STATE: folder.create(
                        f"{stem}.{STATE}", lambda file: packing.write(file, values), is_private=True
                    ),
                }
                text = json.dumps(sealed({**record, "hvdtape_format": FORMAT, "sha256": checksums}))
                assert self._claim
                self._claim.require_held()
                folder.create(f"{stem}.{RECORD}", lambda file: file.write(text.encode()))
            folder.flush()
            folder.remove(f"{stem}.{UNFINISHED}")
            finished = (old for old in stems if f"{old}.{UNFINISHED}" not in names)
            previous = self._last_whole or next(finished, _OLDER)
            self._last_whole = stem
            self._remove_all(names, but=previous if self._keeps_previous else None)

    def delete(self) -> None:
        with self._holding() as names:
            self._remove_all(names)
            self.release()
            self.folder.remove_if_empty()

    def _candidates(
        self, names: set[str], fetcher: Fetcher, state: ModelState
    ) -> Iterator[tuple[str, Callable[[], WholeBackup]]]:
        def read(stem: str) -> WholeBackup:
            record = fetcher.record(f"{stem}.{RECORD}")
            checksums = record.get("sha256", {})
            weights, rest = (
                fetcher.file(f"{stem}.{n}", checksums.get(n, "")) for n in (WEIGHTS, STATE)
            )
            with rest.open("rb") as file:
                values = packing.read(file)
            return WholeBackup(record, weights, lambda _: values)

        yield from ((stem, functools.partial(read, stem)) for stem in _stems(names))
        yield from ((_OLDER, read) for read in older_formats.readers(self.folder, fetcher, state))

    def _remove_all(self, names: set[str], but: str | None = None) -> None:
        """Deletes the oldest first, so that a kill never leaves an outdated backup as the
        newest."""
        if but != _OLDER:
            older_formats.remove(self.folder, names)
        for stem in reversed(_stems(names)):
            if stem != but:
                if f"{stem}.{UNFINISHED}" not in names:
                    self.folder.touch(f"{stem}.{UNFINISHED}")
                self._remove(stem)

    def _remove(self, stem: str) -> None:
        for ending in (RECORD, WEIGHTS, STATE, UNFINISHED):
            self.folder.remove(f"{stem}.{ending}")

    @contextlib.contextmanager
    def _holding(self) -> Iterator[set[str]]:
        self.claim()
        assert self._claim
        with self.folder.writing():
            self._claim.require_held()
            yield self.folder.names()

    @contextlib.contextmanager
    def _cleaning_up(self, stem: str) -> Iterator[None]:
        try:
            yield
        except FAILURES:
            with contextlib.suppress(*FAILURES):
                self._remove(stem)
            raise


def _stems(names: set[str]) -> dict[str, int]:
    """Returns each backup's number by the start of its file names, the newest first."""
    found = {(int(match[2]), match[1]) for match in map(_FILE.fullmatch, names) if match}
    return {stem: number for number, stem in sorted(found, reverse=True)}
