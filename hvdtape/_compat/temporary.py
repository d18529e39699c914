"""Says so when the folder for temporary files is the cause of an error."""

import contextlib
import errno
import tempfile
from collections.abc import Iterator

FULL = (errno.ENOSPC, errno.EDQUOT)


class TemporaryFolderFull(OSError):
    pass


@contextlib.contextmanager
def writing_temporary_file() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in FULL:
            raise
        raise TemporaryFolderFull(
            f"The folder for temporary files, {tempfile.gettempdir()}, is full. Make room there, "
            "or set TMPDIR to a larger one."
        ) from error
