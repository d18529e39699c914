"""Exports real training steps as StableHLO, for `on_jax.py`. Two ranks run it on the stand-in.

For each step and rank the folder gets a module, and its arguments and what one stock Keras process
makes of them. The host's part of a step is left out, since it needs TensorFlow.
"""

import functools
import json
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.backends.nccl import NcclBackend
from hvdtape._native import exports
from hvdtape._native.ledger import Ledger
from tests.gpu import stand_in
from tests.support.models import dense

STEPS = 3
CHECKED = {
    "float32": ({}, 1e-5),
    "fp16": ({"compression": "fp16"}, 2e-3),
    "int8": ({"compression": "int8"}, 5e-2),
    "sharded state": ({"shard_optimizer_state": True}, 1e-5),
}
"""The hook's options, and by how much of its length the weights' change may be off."""
TIMED = {"no communication": None, "float32, timed": {}, "fp16, timed": {"compression": "fp16"}}


def network(width, depth, norm=None):
    layers = [keras.Input((width,))]
    for seed in range(depth):
        layers += [dense(width, seed, activation="tanh"), *([norm()] if norm else [])]
    return keras.Sequential(layers)


def training_step(model, optimizer, make_tape=tf.GradientTape, **weight):
    optimizer.build(model.trainable_variables)

    def step(x, y):
        with make_tape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        variables = model.trainable_variables
        optimizer.apply(tape.gradient(loss, variables, **weight), variables)

    return step


def sgd():
    return keras.optimizers.SGD(0.1, momentum=0.9)


def export(path, step, batch):
    """The module takes the batch and then every variable, and returns every variable. This returns
    their handles, and the digest of the step's header."""
    digests, compiled = [], hvd.function(step, jit_compile=True, autograph=False)

    def announce(backend, checks, call):
        digests.append(call.digest)
        return tf.no_op(), mock.Mock()

    host = {"announce": announce, "keep_books": lambda *_: tf.no_op()}
    seed = mock.patch.object(Ledger, "calls_ended", lambda _: tf.constant(0, tf.int64))
    with mock.patch.multiple(NcclBackend, **host), seed:
        program = compiled.get_concrete_function(*batch)
    handles = [tensor for tensor in program.captured_inputs if tensor.dtype == tf.resource]

    @tf.function(jit_compile=True, autograph=False)
    def whole(x, y):
        for handle in handles:
            tf.compat.v1.get_default_graph().capture(handle)
        program(x, y)
        return list(map(read, handles))

    module = whole.experimental_get_compiler_ir(*batch)("stablehlo")
    # JAX takes neither of these.
    module = re.sub(r", result_tilings = \[[\[\], ]*\]", "", module)
    path.with_suffix(".mlir").write_text(module.replace("mhlo.copy", "stablehlo.convert"))
    return handles, digests[0] if digests else 0


def read(handle):
    return tf.raw_ops.ReadVariableOp(
        resource=handle, dtype=handle._handle_data.shape_and_type[0].dtype
    )


def export_checked(path, options, tolerance):
    data = np.random.default_rng(0).normal(size=(2, 16, 256)).astype("float32")
    model = network(256, 3, hvd.SyncBatchNormalization)
    reference = network(256, 3, keras.layers.BatchNormalization)
    optimizer = hvd.DistributedOptimizer(sgd(), bucket_bytes=1 << 16, **options)
    batch = [tf.constant(hvd.shard(part)) for part in data]
    step = training_step(model, optimizer)
    if "shard_optimizer_state" not in options:  # With batch norm, only a tape can take a weight.
        tape = functools.partial(hvd.DistributedGradientTape, bucket_bytes=1 << 16, **options)
        step = training_step(model, optimizer, tape, weight=8.0)
    handles, digest = export(path, step, batch)
    stock = training_step(reference, sgd())
    for _ in range(STEPS):
        stock(*data)
    places = {id(handle): place for place, handle in enumerate(handles)}
    np.savez(path.with_suffix(".npz"), *batch, *map(read, handles), *reference.get_weights())
    weights = [places[id(weight.value.handle)] for weight in model.weights]
    return {"digest": digest, "steps": STEPS, "weights": weights, "tolerance": tolerance}


def export_timed(path, options):
    """Its arguments are too large to carry, so only the scalars among them are given."""
    model, batch = network(2048, 8), [tf.zeros([8192, 2048])] * 2
    optimizer = sgd() if options is None else hvd.DistributedOptimizer(sgd(), **options)
    handles, digest = export(path, training_step(model, optimizer), batch)
    values = [value.numpy() for value in (*batch, *map(read, handles))]
    listed = [[v.dtype.name, v.shape, None if v.shape else v.item()] for v in values]
    return {"digest": digest, "arguments": listed}


def main(folder):
    stand_in.install()
    hvd.init()
    hvd.barrier()
    own = folder / f"rank{hvd.rank()}"
    own.mkdir(parents=True, exist_ok=True)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    checked = {name: export_checked(own / name, *case) for name, case in CHECKED.items()}
    tf.config.experimental.enable_tensor_float_32_execution(True)
    timed = {name: export_timed(own / name, options) for name, options in TIMED.items()}
    (own / "steps.json").write_text(json.dumps({"checked": checked, "timed": timed}))
    if hvd.rank() == 0:
        shutil.copy(exports.PATH, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
