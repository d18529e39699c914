"""One rank of `hvd.run`. The argument is the folder that holds its work and takes its result."""

import contextlib
import fcntl
import os
import pickle
import sys
import threading
import time
import traceback
from pathlib import Path

import cloudpickle

_RANK_VARIABLES = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


def _end_with_parent(work: Path) -> None:
    with work.open("rb") as file:
        fcntl.lockf(file, fcntl.LOCK_SH)
    os._exit(1)


def _write(path: Path, value: object) -> None:
    """Writes atomically, because the launcher may kill this rank at any moment."""
    draft = path.with_name(f"draft.{path.name}")
    draft.write_bytes(cloudpickle.dumps(value))
    draft.rename(path)


def main(folder: Path) -> None:
    rank = next(int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ)
    threading.Thread(target=_end_with_parent, args=[folder / "work"], daemon=True).start()
    try:
        function, args, kwargs = pickle.loads((folder / "work").read_bytes())
        _write(folder / f"result.{rank}", function(*args, **kwargs))
    except Exception as error:
        moment, pickled = time.time_ns(), b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        _write(folder / f"error.{moment}.{rank}", (rank, traceback.format_exc(), pickled))
        raise


if __name__ == "__main__":
    main(Path(sys.argv[1]))
