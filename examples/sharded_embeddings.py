"""A table that no rank holds whole: horovodrun -np 2 python examples/sharded_embeddings.py

Rank r holds the rows r, r + N, r + 2N and so on. One alltoall takes each id to the rank that holds
its row, and another brings the row back. The dense layers are data-parallel as usual. The result
is that of one process, for any number of ranks that divides the batch.
"""

import keras
import numpy as np
import tensorflow as tf

import hvdtape as hvd

ROWS, WIDTH, FIELDS, BATCH, STEPS = 600, 8, 3, 120, 150

hvd.init()
keras.utils.set_random_seed(0)
random = np.random.default_rng(0)  # Every rank draws the same table and the same data.
start = hvd.shard(random.normal(0, 0.1, (ROWS, WIDTH)))
table = keras.layers.Embedding(len(start), WIDTH, weights=start)
head = keras.Sequential(
    [keras.Input((FIELDS * WIDTH,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1)]
)
variables = table.trainable_variables + head.trainable_variables
optimizer = keras.optimizers.SGD(0.1, momentum=0.9)


def look_up(ids: tf.Tensor) -> tf.Tensor:
    owners = ids % hvd.size()
    order = tf.argsort(owners, stable=True)
    splits = tf.math.bincount(owners, minlength=hvd.size())
    wanted, received_splits = hvd.alltoall(tf.gather(ids, order), splits)
    rows, _ = hvd.alltoall(table(wanted // hvd.size()), received_splits)
    return tf.gather(rows, tf.math.invert_permutation(order))


@tf.function
def train_step(ids: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    # The table's gradient sums every rank's loss, so this tape divides it by their number.
    with hvd.PartialDistributedGradientTape(local_layers=table) as tape:
        features = tf.reshape(look_up(tf.reshape(ids, [-1])), [-1, FIELDS * WIDTH])
        loss = tf.reduce_mean((head(features)[:, 0] - targets) ** 2)
    optimizer.apply(tape.gradient(loss, variables), variables)
    return hvd.allreduce(loss)


worth = random.normal(size=ROWS).astype("float32")  # A sample's target is the mean for its ids.
batches = random.integers(0, ROWS, (STEPS, BATCH, FIELDS), "int32")
losses = [train_step(*hvd.shard((ids, worth[ids].mean(axis=1)))) for ids in batches]
whole = hvd.unshard(table.embeddings)
if hvd.rank() == 0:
    print(f"first loss: {losses[0]:.6f}\nlast loss: {losses[-1]:.6f}")
    print(f"norm of the table: {tf.norm(whole):.6f}")
