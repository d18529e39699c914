"""Times `shard_files` on many small files, and a resume with another batch size, which counts them.

Run: horovodrun -np 2 python benchmarks/many_files.py
"""

import contextlib
import signal
import tempfile
import time

import tensorflow as tf

import hvdtape as hvd

RECORDS, BATCH = 3, 100


def measure(folder: str, files: int) -> str:
    for number in hvd.shard(range(files)):
        with tf.io.TFRecordWriter(f"{folder}/part-{number}") as writer:
            for _ in range(RECORDS):
                writer.write(b"record")
    hvd.barrier()
    began = time.perf_counter()
    records = hvd.shard_files(f"{folder}/part-*", shuffle=True)
    found = time.perf_counter() - began
    with contextlib.suppress(SystemExit):
        for step, _ in enumerate(hvd.Backup(f"{folder}/backups").batches(records.batch(BATCH)), 2):
            if step == files * RECORDS // (BATCH * hvd.size()):
                signal.raise_signal(signal.SIGTERM)
    began = time.perf_counter()
    next(hvd.Backup(f"{folder}/backups").batches(records.batch(BATCH // 2)))
    resumed = time.perf_counter() - began
    return f"{files} files: {found:.2f} s to divide them, {resumed:.2f} s to resume at their end"


hvd.init()
for count in (1000, 10_000):
    with tempfile.TemporaryDirectory() as own:
        result = measure(hvd.broadcast_object(own), count)
        hvd.barrier()
    if hvd.rank() == 0:
        print(result, flush=True)
