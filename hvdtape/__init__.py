"""Data-parallel training for TensorFlow and Keras 3. `_api` lists the public names."""

import importlib
from typing import TYPE_CHECKING

from hvdtape._compat import not_offered

if TYPE_CHECKING:
    from hvdtape._api import *  # noqa: F403
else:
    # Loaded on first use, so that the command line starts without TensorFlow.

    def __getattr__(name: str) -> object:
        if name in ("callbacks", "elastic", "keras", "tensorflow"):
            return importlib.import_module(f"hvdtape.{name}")
        if name == "run":  # Only its ranks need TensorFlow.
            return importlib.import_module("hvdtape._cli.python_launcher").run
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("hvdtape._api")
            globals().update({key: getattr(api, key) for key in ("__all__", *api.__all__)})
        if name not in globals():
            raise not_offered.error(__name__, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __getattr__("__all__")
