"""Trains until its folder holds a file `stop`, and records which samples made each step."""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm import gpus, locality
from hvdtape._comm.engines.horovod import HorovodEngine
from hvdtape._comm.job import current
from hvdtape._recovery.backups.files import BackupFiles
from tests.gpu import stand_in
from tests.recovery.cluster import BATCH, build, data, flat
from tests.support.records import parse

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("way", choices=["fit", "two fits", "loop", "callbacks"])
parser.add_argument("--accumulation", type=int)
parser.add_argument("--powersgd", action="store_true")
parser.add_argument("--last-rank-dies-in-step", type=int)
parser.add_argument("--rank-0-dies-publishing", action="store_true")
parser.add_argument("--aborted-sum-in-step", type=int)
parser.add_argument("--on-nccl", metavar="HABIT")
parser.add_argument("--nccl-fails", action="store_true")
parser.add_argument("--shuffle", action="store_true")
parser.add_argument("--files", action="store_true")
parser.add_argument("--xla", action="store_true")
arguments = parser.parse_args()
folder = arguments.folder
if os.environ["HOROVOD_HOSTNAME"] in os.environ["TEST_SHARED_HOSTS"].split():
    locality._host = lambda: "shared"
if arguments.on_nccl:
    stand_in.install()
    stand_in.fail(arguments.on_nccl)
hvd.init()
attempt = epoch = 0
try:
    hvd.DistributedOptimizer(keras.optimizers.SGD(), shard_optimizer_state=True)
except ValueError as refusal:
    print(refusal)


def record(step, samples):
    host = os.environ["HOROVOD_HOSTNAME"]
    facts = {"attempt": attempt, "time": time.time(), "rank": hvd.rank(), "size": hvd.size()}
    facts |= {"step": int(step), "epoch": epoch, "samples": samples.astype(int).tolist()}
    with (folder / f"record.{os.getpid()}").open("a") as file:
        print(json.dumps(facts | {"host": host}), file=file)
    if (folder / f"raise on {host}").exists():
        raise ValueError("a bug of the user's")
    if step == arguments.last_rank_dies_in_step and 0 < hvd.rank() == hvd.size() - 1:
        stand_in.fail("dies") if arguments.on_nccl else signal.raise_signal(signal.SIGKILL)
    time.sleep(1000 if (folder / f"hang on {host}").exists() else 0.05)
    return samples


class Recording(keras.Model):
    def train_step(self, batch):
        x, y = batch
        own = current.route().counted_rows(x[:, 0])  # None, on a rank whose data has ended.
        numbers = tf.numpy_function(record, [self.optimizer.variables[0], own], x.dtype)
        with tf.control_dependencies([numbers]):
            return super().train_step((tf.identity(x), y))


class Stops(keras.callbacks.Callback):
    def on_epoch_begin(self, number, logs=None):
        global epoch
        epoch = number

    def on_epoch_end(self, number, logs=None):
        self.model.stop_training = (folder / "stop").exists()


# Only the first rank 0 has the weights that the replay starts from.
is_first = hvd.rank() == 0 and not any(folder.glob("record.*"))
model = build(arguments.accumulation, seed=0 if is_first else 1, kind=Recording)
average_of_ranks = tf.function(lambda: hvd.allreduce(hvd.rank() + 1.0))
matrix, codec = tf.Variable(tf.zeros([16, 16])), hvd.Compression.powersgd(1, start_step=2)


def die_publishing(*_, **__):
    signal.raise_signal(signal.SIGKILL)


if is_first and arguments.rank_0_dies_publishing:
    BackupFiles._remove_all = die_publishing


def as_when_nccl_is_aborted(total):
    """The last rank dies once it has sent its terms, and the others get a wrong sum."""
    last = json.loads((folder / f"record.{os.getpid()}").read_text().splitlines()[-1])
    if (last["step"], last["size"]) != (arguments.aborted_sum_in_step, 2):
        return total
    if hvd.rank():
        time.sleep(1)
        signal.raise_signal(signal.SIGKILL)
    return total + 1000


def abortable_allreduce(engine, tensor, *options, stock=HorovodEngine.allreduce):
    total = stock(engine, tensor, *options)
    if tensor.dtype != tf.float64:
        return total
    return tf.numpy_function(as_when_nccl_is_aborted, [total], total.dtype)


if arguments.aborted_sum_in_step:
    os.environ["HVDTAPE_NCCL"], HorovodEngine.allreduce = "0", abortable_allreduce
    gpus.own_gpu = lambda: gpus.Gpu("/device:CPU:0", 0, str(os.getpid()))


def begin():
    global attempt
    if arguments.nccl_fails:
        raise tf.errors.UnknownError(None, None, "ncclCommInitRank failed: invalid usage")
    attempt = hvd.broadcast_object(time.time())
    print(f"on {hvd.size()} ranks the average is {average_of_ranks():.1f}", flush=True)
    return hvd.shard(data())


@hvd.elastic.run
def fit():
    x, y = begin()
    callbacks = [
        Stops(),
        keras.callbacks.CSVLogger(folder / "log.csv"),
        keras.callbacks.BackupAndRestore(
            str(folder / "backup"), "epoch" if arguments.rank_0_dies_publishing else 10**6
        ),
    ]
    options = {"verbose": 0, "shuffle": arguments.shuffle}
    if arguments.files:
        rows = hvd.shard_files(folder / "part-*", shuffle=True).map(parse).shuffle(9).batch(BATCH)
        x, y = rows.map(lambda numbers: tuple(tf.gather(part, numbers) for part in data())), None
    if arguments.way == "two fits":
        assert model.fit(x, y, BATCH, 1, **options).epoch == [0]
    history = model.fit(x, y, BATCH, 10**6, callbacks=callbacks, **options)
    assert history.epoch == list(range(len(history.history["loss"])))


@hvd.elastic.run
def fit_with_callbacks(state):
    callbacks = [
        Stops(),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.elastic.CommitStateCallback(state),
    ]
    options = {"verbose": 0, "shuffle": False, "initial_epoch": state.epoch}
    model.fit(*begin(), BATCH, 10**6, callbacks=callbacks, **options)


@tf.function
def step(x, y):
    model.train_step((x, y))
    if arguments.powersgd:
        with hvd.DistributedGradientTape(compression=codec) as tape:
            loss = tf.reduce_sum(matrix * tf.random.normal(matrix.shape))
        matrix.assign_sub(tape.gradient(loss, matrix))


compiled_step = hvd.function(lambda x, y: keras.Model.train_step(model, (x, y)), jit_compile=True)


@hvd.elastic.run
def loop(state):
    x, y = begin()
    while not any(hvd.allgather_object((folder / "stop").exists())):
        rows = np.arange(state.steps * BATCH, (state.steps + 1) * BATCH) % len(x)
        if arguments.xla:
            record(state.steps, x[rows, 0])
        (compiled_step if arguments.xla else step)(x[rows], y[rows])
        state.steps += 1
        state.commit()
    hvd.assert_in_sync([matrix, *model.variables])


class State(hvd.elastic.TensorFlowKerasState):
    def __init__(self, **values):
        super().__init__(model, **values)
        self.variables.append(matrix)
        self.save()
        self.register_reset_callbacks([lambda: print(f"reset to {hvd.size()}", flush=True)])


if arguments.way.endswith(("fit", "fits")):
    hvd.distribute(model, verify=False)  # The check would record steps of its own.
    fit()
else:
    hvd.DistributedOptimizer(model.optimizer)
    {"loop": loop, "callbacks": fit_with_callbacks}[arguments.way](State(steps=0, epoch=0, batch=0))
if hvd.rank() == 0:
    np.save(folder / "weights.npy", flat(model))
