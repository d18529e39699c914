import logging

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._compat import keras_compat
from tests.support import jobs
from tests.support.models import compiled, mlp

SGD, LossScale = keras.optimizers.SGD, keras.optimizers.LossScaleOptimizer
Tape, Hook = hvd.DistributedGradientTape, hvd.DistributedOptimizer


@pytest.fixture(autouse=True)
def world_of_one():
    hvd.init()


CASES = {
    "backend='nccl'.*'horovod' or 'mpi'": lambda: hvd.init("nccl"),
    "timeout=0.*seconds": lambda: hvd.init(timeout=0),
    "op='median'.*hvd.Sum, hvd.Average": lambda: Tape(op="median"),
    r"op=.*max.*hvd.Sum, hvd.Average, hvd.Adasum\.": lambda: Hook(SGD(), op=hvd.Max),
    "compression='zip'.*'fp16'": lambda: hvd.allreduce(1.0, compression="zip"),
    "bucket_bytes=0": lambda: Tape(bucket_bytes=0),
    "no tf.GradientTape": lambda: Tape(True),
    "already reduces": lambda: Tape(Tape()),
    "unexpected keyword argument 'compresion'": lambda: Tape(compresion="fp16"),
    "unexpected keyword argument 'num_groups'": lambda: Tape(num_groups=2),
    "unexpected keyword argument 'average'": lambda: hvd.allreduce(1.0, average=False),
    "'adam' is no Keras 3 optimizer": lambda: Hook("adam"),
    "backward_passes_per_step=0.*1 or more": lambda: Hook(SGD(), backward_passes_per_step=0),
    "both set": lambda: Hook(SGD(gradient_accumulation_steps=2), backward_passes_per_step=2),
    "This optimizer.*already hooked": lambda: Hook(Hook(SGD())),
    "one inside it, is already hooked": lambda: Hook(LossScale(Hook(SGD()))),
    "wrapped in a LossScaleOptimizer.*Wrap first": lambda: LossScale(Hook(SGD())).apply(
        [tf.constant(np.inf)], [keras.Variable(0.0)]
    ),
    "2 gradients for 1 variables": lambda: Hook(SGD()).apply([1.0, 1.0], [keras.Variable(0.0)]),
    "root_rank=1 is no rank": lambda: hvd.broadcast(1.0, 1),
    "string cannot be reduced": lambda: hvd.allreduce("text"),
    "holds a float": lambda: hvd.broadcast_variables([1.0]),
    "cannot be sharded": lambda: hvd.shard(iter([])),
    "is a Functional. Pass its `.variables`": lambda: hvd.broadcast_variables(mlp()),
    "not compiled": lambda: hvd.distribute(mlp(), compression="fp16"),
    "distribute_reduction_method='max'.*'concat'": lambda: hvd.distribute(
        compiled(mlp()), distribute_reduction_method="max"
    ),
    "hooked, with other options": lambda: hvd.distribute(compiled(mlp(), Hook(SGD())), op="sum"),
    "not part of this job": lambda: hvd.allreduce(1.0, process_set=hvd.ProcessSet([0])),
    "each once": lambda: hvd.ProcessSet([0, 0]),
    "list of hvd.ProcessSet": lambda: hvd.init(process_sets=[[0]]),
    "has run without": lambda: hvd.init(process_sets=[hvd.ProcessSet([0])]),
    "whole numbers of rows": lambda: hvd.alltoall([1.0], [1.0]),
    "got a scalar": lambda: hvd.reducescatter(1.0),
    "Adasum cannot reduce int32": lambda: hvd.allreduce(1, op=hvd.Adasum),
    "no weights yet": lambda: hvd.PartialDistributedGradientTape(
        local_layers=keras.layers.Dense(1)
    ),
    "`session` belongs": lambda: hvd.tensorflow.broadcast_object(1, 0, object()),
    "num_proc=0": lambda: hvd.run(print, num_proc=0),
    "np=0": lambda: hvd.run(print, np=0),
    "cannot be sent to the ranks.*Make datasets.* inside fn": lambda: hvd.run(
        len, [tf.data.Dataset.range(3)]
    ),
    "model=None is no Keras model": lambda: hvd.predict(None, [1.0]),
    "needs `_iterations`.*tested": lambda: keras_compat.call_counter(object()),
}


@pytest.mark.parametrize("message", CASES)
def test_the_error_names_the_cause(message):
    with pytest.raises((AttributeError, RuntimeError, TypeError, ValueError), match=message):
        CASES[message]()


@pytest.mark.parametrize(
    "call", [hvd.rank, Tape, lambda: Hook(SGD()), lambda: hvd.allreduce(1.0), lambda: hvd.shard([])]
)
def test_without_init(call):
    hvd.shutdown()
    try:
        with pytest.raises(RuntimeError, match=r"Call hvd\.init\(\) first"):
            call()
    finally:
        hvd.init()


@pytest.mark.parametrize(
    "kind", [tf.distribute.TPUStrategy, tf.distribute.experimental.ParameterServerStrategy]
)
def test_other_strategies_are_refused(kind, monkeypatch):
    # Neither can be started without its cluster.
    monkeypatch.setattr(tf.distribute, "get_strategy", lambda: object.__new__(kind))
    with pytest.raises(ValueError, match=f"under {kind.__name__}.*Use MirroredStrategy"):
        Tape()


def test_a_newer_keras_than_any_tested_gets_one_line(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("hvdtape"), "propagate", True)
    monkeypatch.setattr(keras, "__version__", "3.100.0")
    hvd.shutdown()
    hvd.init()
    hvd.init()
    assert caplog.text.count("has not been tested with") == 1
    assert "Keras 3.100.0" in caplog.text


@pytest.mark.slow
def test_another_keras_backend():
    program = "import keras; keras.backend.backend = lambda: 'jax'; import hvdtape; hvdtape.init()"
    assert "Set KERAS_BACKEND=tensorflow" in jobs.run(None, 1, "-c", program).output


def test_a_horovod_built_for_another_tensorflow(monkeypatch):
    monkeypatch.setattr(tf, "__version__", "2.99.0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    hvd.shutdown()
    with pytest.raises(RuntimeError, match=r"built for TensorFlow.*2\.99.*install-horovod"):
        hvd.init("horovod")
    monkeypatch.undo()
    hvd.init()


@pytest.mark.parametrize("compile_step", [tf.function, hvd.function])
def test_a_lone_rank_compiles_an_alltoall(compile_step):
    step = compile_step(lambda splits: hvd.alltoall(tf.range(2), splits)[0], jit_compile=True)
    assert step(tf.constant([2])).numpy().tolist() == [0, 1]
    if compile_step is hvd.function:  # XLA drops assertions.
        with pytest.raises(tf.errors.InvalidArgumentError, match="do not fit on these ranks"):
            step(tf.constant([3]))


def test_a_bad_setting_for_shared_memory(monkeypatch):
    monkeypatch.setenv("HVDTAPE_SHARED_MEMORY", "off")
    with pytest.raises(ValueError, match="HVDTAPE_SHARED_MEMORY='off' is unknown"):
        hvd.init()
