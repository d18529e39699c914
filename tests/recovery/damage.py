"""What may happen to a backup's file. `other` is the same file of another backup."""

import json
import shutil

FILES = ["weights.h5", "state.npz", "json"]


def newest(folder, ending="json"):
    """That file of the newest backup, or None."""
    return max(folder.glob(f"backup-*.{ending}"), default=None)


def record_of(folder):
    return json.loads(newest(folder).read_text())


def zero_a_block(path, other):
    data = bytearray(path.read_bytes())
    start = next(place for place in range(len(data) // 2, -1, -1) if data[place])
    data[start : start + 64] = bytes(len(data[start : start + 64]))
    path.write_bytes(data)


def flip_a_bit(path, other):
    data = bytearray(path.read_bytes())
    data[data.find(b'"epoch": ') + 9] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "missing": lambda path, other: path.unlink(),
    "cut short": lambda path, other: path.write_bytes(path.read_bytes()[:-9]),
    "zeroed": zero_a_block,
    "flipped": flip_a_bit,
    "swapped": lambda path, other: shutil.copy(other, path),
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
