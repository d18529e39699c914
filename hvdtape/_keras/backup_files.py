"""Writes `BackupAndRestore`'s files so that a kill at any moment leaves one whole backup.

The files are written into `writing/`. Renaming that folder to `written/` commits them, and they
then move up, to where stock Keras looks for them.
"""

import json

import keras
import numpy as np
import tensorflow as tf

from hvdtape._keras.arrays import pack
from hvdtape._types import Json

gfile = tf.io.gfile

_WEIGHTS, _METADATA, _EXTRA = "latest.weights.h5", "training_metadata.json", "hvdtape_state.npz"
_VERSION = 2


class BackupFiles:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def write(self, model: keras.Model, metadata: Json, extra: dict[str, np.ndarray]) -> None:
        if gfile.exists(self._path("writing")):
            gfile.rmtree(self._path("writing"))
        gfile.makedirs(self._path("writing"))
        model.save_weights(self._path("writing", _WEIGHTS))
        contents = {
            _METADATA: json.dumps({**metadata, "hvdtape_format": _VERSION}).encode(),
            _EXTRA: pack(extra),
        }
        for name, content in contents.items():
            with gfile.GFile(self._path("writing", name), "wb") as file:
                file.write(content)
        gfile.rename(self._path("writing"), self._path("written"))
        self._publish()

    def read(self) -> tuple[Json, bytes] | None:
        """The metadata and the extra state of the last whole backup, if there is one."""
        self._publish()
        if not gfile.exists(self._path(_METADATA)):
            return None
        metadata = json.loads(self._read(_METADATA))
        version = metadata.get("hvdtape_format")
        if version is None:  # Stock Keras wrote it, and would repeat an unfinished epoch.
            return {"epoch": metadata["epoch"]}, b""
        if version > _VERSION:
            raise ValueError(
                f"The backup in {self._folder} has format {version}, from a newer hvdtape. "
                "Upgrade hvdtape to resume from it."
            )
        return metadata, self._read(_EXTRA)

    def delete(self) -> None:
        if gfile.exists(self._path(_METADATA)):
            gfile.remove(self._path(_METADATA))  # Without it, what is left is no backup.
        if gfile.exists(self._folder):
            gfile.rmtree(self._folder)

    def _publish(self) -> None:
        if gfile.exists(self._path("written")):
            for name in (_WEIGHTS, _EXTRA, _METADATA):
                if gfile.exists(self._path("written", name)):
                    gfile.rename(self._path("written", name), self._path(name), overwrite=True)
            gfile.rmtree(self._path("written"))

    def _read(self, name: str) -> bytes:
        with gfile.GFile(self._path(name), "rb") as file:
            return bytes(file.read())

    def _path(self, *names: str) -> str:
        return str(gfile.join(self._folder, *names))
