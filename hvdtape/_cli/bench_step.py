"""Times a transformer's training step, with and without communication. It imports TensorFlow."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

import hvdtape as hvd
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


class _Training:
    """A model that trains under XLA, in mixed precision on a GPU."""

    def __init__(self, shape: Shape) -> None:
        if tf.config.get_visible_devices("GPU"):
            keras.mixed_precision.set_global_policy("mixed_bfloat16")
        # A rate of zero costs the same work, and keeps the ranks equal in steps that do not
        # communicate.
        self._model, self._optimizer = transformer(shape), keras.optimizers.Adam(0.0)
        self.variables = self._model.trainable_variables
        self._optimizer.build(self.variables)
        self.tokens = tf.random.uniform([shape.batch, shape.length], 0, shape.vocabulary, tf.int32)

    def gradients(self, batch: tf.Tensor, tape: tf.GradientTape | None = None) -> list[tf.Tensor]:
        with tape or tf.GradientTape() as tape:
            logits = self._model(batch)
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(batch[:, 0] % 2, logits)
            loss = tf.reduce_mean(loss)
        return list(map(tf.convert_to_tensor, tape.gradient(loss, self.variables)))

    def update(self, totals: Sequence[tf.Tensor]) -> None:
        self._optimizer.apply(totals, self.variables)

    def compiled(self, step: Callable[[tf.Tensor], object]) -> Step:
        return functools.partial(hvd.function(step, jit_compile=True), self.tokens)

    def through(self, make_tape: Callable[[], tf.GradientTape]) -> Step:
        return self.compiled(lambda batch: self.update(self.gradients(batch, make_tape())))


def make_steps(shape: Shape) -> dict[str, Step]:
    """Returns a step for each of hvdtape's ways to communicate."""
    work = _Training(shape)
    hvd.broadcast_variables(work.variables)
    steps = {ALONE: work.through(tf.GradientTape)}
    for name, codec in steady_codecs().items():
        tape = functools.partial(
            hvd.DistributedGradientTape, compression=codec, sparse_as_dense=True
        )
        steps[f"hvdtape, {name}"] = work.through(tape)
    sharded = keras.optimizers.Adam(0.0)
    hvd.DistributedOptimizer(sharded, shard_optimizer_state=True)
    steps["hvdtape, sharded state"] = work.compiled(
        lambda batch: sharded.apply(work.gradients(batch), work.variables)
    )
    return steps


def make_steps_of_horovod(shape: Shape, reduce: _Reduce) -> dict[str, Step]:
    """The best that Horovod allows is XLA on both sides of its allreduce."""
    work = _Training(shape)
    first, second = (tf.function(half, jit_compile=True) for half in (work.gradients, work.update))
    step = tf.function(lambda batch: second(reduce(first(batch))))
    return {ALONE: work.through(tf.GradientTape), HOROVOD: functools.partial(step, work.tokens)}
