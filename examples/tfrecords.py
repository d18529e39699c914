"""Trains from TFRecord files of uneven length, and goes on after a pre-emption.

    horovodrun -np 2 python examples/tfrecords.py work

Send a rank SIGTERM, and start it again with another -np.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import task
import tensorflow as tf

import hvdtape as hvd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="for the files and the backup; all ranks must see it")
task.add_arguments(parser)
parser.add_argument("--epochs", type=int, default=20)
arguments = parser.parse_args()
folder = arguments.folder


def write(name: str, images: np.ndarray, labels: np.ndarray) -> None:
    ends = np.sort(np.random.default_rng(0).integers(len(labels), size=7))
    for number, rows in enumerate(np.split(np.arange(len(labels)), ends)):
        with tf.io.TFRecordWriter(str(folder / f"{name}-{number}.tfrecord")) as file:
            for row in rows:
                example = tf.train.Example()
                example.features.feature["image"].float_list.value.extend(images[row])
                example.features.feature["label"].int64_list.value.append(labels[row])
                file.write(example.SerializeToString(deterministic=True))


def parse(records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    image, label = tf.io.FixedLenFeature([pixels], tf.float32), tf.io.FixedLenFeature([], tf.int64)
    found = tf.io.parse_example(records, {"image": image, "label": label})
    return found["image"], found["label"]


hvd.init()
train, test = task.load(arguments.data, arguments.data_dir)
pixels = train[0].shape[1]
if hvd.rank() == 0:
    folder.mkdir(parents=True, exist_ok=True)
    write("train", *train)
    write("test", *test)
hvd.barrier()

records = hvd.shard_files(folder / "train-*", shuffle=True)
batches = records.shuffle(500).batch(64 // hvd.size()).map(parse).prefetch(tf.data.AUTOTUNE)

model = task.classifier(pixels)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(2e-3), loss, metrics=["accuracy"])
hvd.distribute(model)
backup = keras.callbacks.BackupAndRestore(str(folder / "backup"))
model.fit(batches, epochs=arguments.epochs, shuffle=False, callbacks=[backup], verbose=2)

_, accuracy = model.evaluate(hvd.shard_files(folder / "test-*").batch(256).map(parse), verbose=0)
if hvd.rank() == 0:
    print(f"test accuracy: {accuracy:.2%}")
