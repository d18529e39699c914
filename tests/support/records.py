"""Files whose records are their own numbers."""

import itertools
from pathlib import Path

import tensorflow as tf

READERS = {
    "tfrecord": tf.data.TFRecordDataset,
    "gzip": lambda path: tf.data.TFRecordDataset(path, "GZIP"),
    "text": tf.data.TextLineDataset,
}


def write(folder, counts, kind="tfrecord"):
    """Returns the pattern."""
    numbers = itertools.count()
    for index, count in enumerate(counts):
        path = Path(folder) / f"part-{index:04}"
        records = [f"{number:08}" for number in itertools.islice(numbers, count)]
        if kind == "text":
            path.write_text("".join(f"{record}\n" for record in records))
        else:
            with tf.io.TFRecordWriter(str(path), "GZIP" if kind == "gzip" else "") as file:
                for record in records:
                    file.write(record.encode())
    return f"{folder}/part-*"


def parse(record):
    return tf.strings.to_number(record, tf.int64)
