"""A custom loop with fp16 on the wire: horovodrun -np 2 python examples/custom_loop.py"""

import argparse
import tempfile

import keras
import numpy as np
import task
import tensorflow as tf

import hvdtape as hvd

parser = argparse.ArgumentParser(description=__doc__)
task.add_arguments(parser)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--batch", type=int, default=64, help="samples per step, over all ranks")
parser.add_argument("--compression", default="fp16")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--backup-dir", help="a job that is started again resumes from there")
arguments = parser.parse_args()

hvd.init()
keras.utils.set_random_seed(arguments.seed)
(images, labels), (test_images, test_labels) = task.load(arguments.data, arguments.data_dir)
model = hvd.distribute(task.classifier(images.shape[1]))

steps = len(images) // arguments.batch
rate = keras.optimizers.schedules.CosineDecay(2e-3, steps * arguments.epochs)
optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(rate))
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
mean_loss = keras.metrics.Mean()


@tf.function
def train_step(x: tf.Tensor, y: tf.Tensor) -> None:
    with hvd.DistributedGradientTape(compression=arguments.compression) as tape:
        loss = cross_entropy(y, model(x, training=True))
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply(gradients, model.trainable_variables, skip_gradients_aggregation=True)
    mean_loss.update_state(loss)


scratch = tempfile.TemporaryDirectory()
backup = hvd.Backup(arguments.backup_dir or scratch.name, model, optimizer, mean_loss, every=100)
for epoch in backup.epochs(arguments.epochs):
    order = np.random.default_rng([arguments.seed, epoch]).permutation(len(images))  # On all ranks.
    rows = hvd.shard(tf.data.Dataset.from_tensor_slices(order[: steps * arguments.batch]))
    mean_loss.reset_state()
    for batch in backup.batches(rows.batch(arguments.batch // hvd.size())):
        train_step(images[batch], labels[batch])
    loss = hvd.metric_result(mean_loss)
    if hvd.rank() == 0:
        print(f"epoch {epoch + 1}/{arguments.epochs}: loss {loss:.4f}", flush=True)

hvd.assert_in_sync(model.variables)
if hvd.rank() == 0:
    accuracy = np.mean(np.argmax(model(test_images), axis=1) == test_labels)
    print(f"test accuracy: {accuracy:.2%}")
    print(f"{hvd.size()} ranks agree on every weight; rank 0 sent {hvd.stats().bytes_sent:,} bytes")
