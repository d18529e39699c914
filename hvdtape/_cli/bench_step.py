"""Times a transformer's training step, with and without communication. It imports TensorFlow."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.engines.horovod import load_horovod
from hvdtape._ops.codecs import BY_NAME
from hvdtape._ops.codecs.codec import Codec

Step = Callable[[], object]
_Reduce = Callable[[list[tf.Tensor]], Sequence[tf.Tensor]]
ALONE, HOROVOD = "no communication", "Horovod grouped"


class Shape(NamedTuple):
    layers: int
    width: int
    vocabulary: int
    length: int
    batch: int
    """Sequences on each rank."""


SHAPES = {
    "bert-base": Shape(12, 768, 30522, 512, 32),
    "small": Shape(4, 256, 4096, 64, 8),
    "tiny": Shape(1, 64, 64, 8, 2),
}


def transformer(shape: Shape) -> keras.Model:
    """An encoder that classifies its first token, with BERT's layers and sizes."""
    layers, width = keras.layers, shape.width
    tokens = keras.Input((shape.length,), dtype="int32")
    x = layers.LayerNormalization()(layers.Embedding(shape.vocabulary, width)(tokens))
    for _ in range(shape.layers):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(width // 64, 64)(x, x))
        hidden = layers.Dense(4 * width, activation="gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(width)(hidden))
    return keras.Model(tokens, layers.Dense(2, dtype="float32")(x[:, 0]))


def steady_codecs() -> dict[str, Codec]:
    """Returns the codecs, each set to compress from its first step on."""
    return BY_NAME | {"powersgd": hvd.Compression.powersgd(start_step=0)}


def make_steps(shape: Shape) -> dict[str, Step]:
    """Returns a step for each way to communicate. All train one model under XLA, in mixed precision
    on a GPU."""
    if tf.config.get_visible_devices("GPU"):
        keras.mixed_precision.set_global_policy("mixed_bfloat16")
    # A rate of zero costs the same work, and keeps the ranks equal in steps that do not
    # communicate.
    model, optimizer = transformer(shape), keras.optimizers.Adam(0.0)
    variables = model.trainable_variables
    optimizer.build(variables)
    hvd.broadcast_variables(variables)
    tokens = tf.random.uniform([shape.batch, shape.length], 0, shape.vocabulary, tf.int32)

    def gradients(tape: tf.GradientTape, batch: tf.Tensor) -> list[tf.Tensor]:
        with tape:
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(batch[:, 0] % 2, model(batch))
            loss = tf.reduce_mean(loss)
        return list(map(tf.convert_to_tensor, tape.gradient(loss, variables)))

    def update(totals: Sequence[tf.Tensor]) -> None:
        optimizer.apply(totals, variables)

    def through(make_tape: Callable[[], tf.GradientTape]) -> Step:
        step = hvd.function(lambda batch: update(gradients(make_tape(), batch)), jit_compile=True)
        return functools.partial(step, tokens)

    steps = {ALONE: through(tf.GradientTape)}
    if hvd.backend() == "horovod":
        load_horovod()
        from horovod.tensorflow import grouped_allreduce

        # The best that Horovod allows: XLA on both sides of its allreduce.
        first = tf.function(lambda batch: gradients(tf.GradientTape(), batch), jit_compile=True)
        second = tf.function(update, jit_compile=True)
        step = tf.function(lambda batch: second(grouped_allreduce(first(batch))))
        steps[HOROVOD] = functools.partial(step, tokens)
    for name, codec in steady_codecs().items():
        tape = functools.partial(
            hvd.DistributedGradientTape, compression=codec, sparse_as_dense=True
        )
        steps[f"hvdtape, {name}"] = through(tape)
    sharded = keras.optimizers.Adam(0.0)
    hvd.DistributedOptimizer(sharded, shard_optimizer_state=True)
    step = hvd.function(
        lambda batch: sharded.apply(gradients(tf.GradientTape(), batch), variables),
        jit_compile=True,
    )
    steps["hvdtape, sharded state"] = functools.partial(step, tokens)
    return steps
