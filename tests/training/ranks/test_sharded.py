"""With `shard_optimizer_state=True`, a rank has a part of the state, and the result is the same."""

import functools
import random

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._training.optimizers import own_variables
from hvdtape._training.sharded import plan
from tests.support.models import (
    assert_close,
    assert_same_weights,
    compiled,
    language_model,
    mlp,
    padded_text,
    regression,
)
from tests.support.moments import At, Crash, crash
from tests.support.profiles import programs_of
from tests.support.ranks_suite import wrapper
from tests.support.world import (
    FP16_BY_ALLREDUCE,
    LAST,
    MEAN,
    OWN,
    RANK,
    SIZE,
    as_one_program,
    many_draws,
    mismatch,
    process_set,
    several_ranks,
    slow,
)

optimizers, stock = keras.optimizers, keras.callbacks
sharded = functools.partial(hvd.DistributedOptimizer, shard_optimizer_state=True)
QUIET = {"verbose": 0, "shuffle": False}
SHAPES = {"embeddings": (40, 6), "kernel": (6, 5), "bias": (5,), "gain": (), "head": (2, 3, 4)}


@pytest.fixture(autouse=True)
def small_rounds(monkeypatch):
    """So that small variables are owned whole, cut and joined, in several rounds."""
    monkeypatch.setattr(plan, "_LEAST_ROUND_VALUES", 50)
    monkeypatch.setattr(plan, "_LEAST_ALONE", 20)


class Centralized(optimizers.Optimizer):
    """A user's own, which needs whole tensors and keeps its state in a dict."""

    def __init__(self, learning_rate=0.1, decay_of_trace=0.5, **options):
        super().__init__(learning_rate, **options)
        self.decay_of_trace = decay_of_trace

    def build(self, variables):
        super().build(variables)
        self.traces = {self._var_key(v): self.add_variable_from_reference(v) for v in variables}

    def update_step(self, gradient, variable, learning_rate):
        trace, gradient = self.traces[self._var_key(variable)], tf.convert_to_tensor(gradient)
        self.assign(trace, self.decay_of_trace * trace + gradient - 0.5 * tf.reduce_mean(gradient))
        self.assign_sub(variable, learning_rate * trace)


def several(**options):
    if not hasattr(optimizers, "MultiOptimizer"):
        pytest.skip("This Keras has no MultiOptimizer.")
    chosen = {"kernel|gain": optimizers.Lamb(**options)}
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.Adam(**options), chosen))


KINDS = {
    name: kind
    for name, kind in vars(optimizers).items()
    if isinstance(kind, type) and issubclass(kind, optimizers.Optimizer)
    if not name.endswith("Optimizer")
} | {"SGD": functools.partial(optimizers.SGD, momentum=0.9), "own": Centralized, "several": several}


def make_variables(dtype="float32", constraint=None):
    draw = np.random.default_rng(0).normal
    variables = [keras.Variable(2 + draw(size=s), dtype=dtype, name=n) for n, s in SHAPES.items()]
    for variable in variables[:2]:
        variable.constraint = constraint
    return variables


def local_gradients(rank, step, dtype="float32"):
    draw = np.random.default_rng([rank, step]).normal
    return [tf.constant(np.asarray(draw(size=shape), dtype)) for shape in SHAPES.values()]


def mean_gradients(step, shares=None):
    ranks = [local_gradients(rank, step) for rank in range(SIZE)]
    return [tf.constant(np.average(g, 0, shares), tf.float32) for g in zip(*ranks, strict=True)]


def whole_state(optimizer):
    with hvd.gathered_state(optimizer):
        return [np.array(variable.numpy()) for variable in optimizer.variables]


def assert_as_in_one_process(make, steps=3, wrap=None, constraint=None, rtol=2e-5, **hook_options):
    """`make` gets the variables. The plain optimizer is stock, and gets the mean gradients."""
    variables, references = (make_variables(constraint=constraint) for _ in range(2))
    optimizer, plain = sharded(make(variables), **hook_options), make(references)
    apply = wrapper(wrap)(lambda gradients: optimizer.apply(gradients, variables))
    for step in range(steps):
        apply(local_gradients(RANK, step))
        plain.apply(mean_gradients(step), references)
    optimizer.finalize_variable_values(variables)
    plain.finalize_variable_values(references)
    assert_close(variables, references, rtol)
    assert_close(whole_state(optimizer), plain.variables, rtol * 10)
    hvd.assert_in_sync([*variables, *optimizer.variables])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_optimizer_gives_the_one_process_result_and_state(kind):
    assert_as_in_one_process(lambda _: KINDS[kind](learning_rate=0.05))


@pytest.mark.contract
@pytest.mark.parametrize("wrap", ["eager", "graph", slow("xla")])
@pytest.mark.parametrize("kind", ["Adam", slow("Lamb")])
def test_it_works_on_every_engine_and_in_every_mode(kind, wrap):
    assert_as_in_one_process(lambda _: KINDS[kind](0.05, global_clipnorm=1.0), wrap=wrap)


def decaying(variables):
    optimizer = optimizers.AdamW(0.05, weight_decay=0.5)
    optimizer.exclude_from_weight_decay([variables[0]], ["bias"])
    return optimizer


OPTIONS = {
    "clipnorm": lambda _: optimizers.SGD(0.1, 0.9, clipnorm=2.0),
    "clipvalue": lambda _: optimizers.SGD(0.1, 0.9, clipvalue=0.3),
    "decay": decaying,
    "schedule": lambda _: optimizers.SGD(optimizers.schedules.ExponentialDecay(0.1, 1, 0.5), 0.9),
    "ema": lambda _: optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2),
    "scale": lambda _: optimizers.SGD(0.1, 0.9, loss_scale_factor=4.0, global_clipnorm=1.0),
}


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_of_the_optimizer_holds(option):
    assert_as_in_one_process(OPTIONS[option], constraint=keras.constraints.MaxNorm(1.5))


@pytest.mark.contract
@pytest.mark.parametrize(
    ("compression", "rtol"),
    [("fp16", 2e-3), slow("int8", 3e-2), (FP16_BY_ALLREDUCE, 2e-3)],
    ids=str,
)
def test_gradients_are_compressed_and_weights_are_not(compression, rtol):
    if compression is FP16_BY_ALLREDUCE and SIZE > 1 and hvd.backend() != "horovod":
        pytest.skip("needs Horovod")
    assert_as_in_one_process(lambda _: KINDS["SGD"](0.1), compression=compression, rtol=rtol)


@several_ranks
@pytest.mark.contract
def test_a_step_sends_the_bytes_of_an_allreduce_and_a_rank_holds_its_share():
    variables = [keras.Variable(np.zeros(size, "float32")) for size in (90_000, 3000, 7)]
    optimizer, before = sharded(optimizers.Adam()), hvd.stats().bytes_sent
    optimizer.apply([tf.ones_like(variable) for variable in variables], variables)
    ring = 2 * (SIZE - 1) / SIZE * 4 * 93_007
    assert hvd.stats().bytes_sent - before == pytest.approx(ring, rel=0.1)
    assert sum(np.prod(v.shape) for v in own_variables(optimizer)) <= 1.1 * 2 * 93_007 / SIZE


@pytest.mark.many_ranks
@pytest.mark.parametrize("seed", [0, 1, 2, *map(many_draws, range(3, 20))])
def test_sharded_and_plain_runs_are_equal(seed):
    draw = random.Random(seed)
    kind, wrap = (
        draw.choice(sorted(KINDS)),
        draw.choice(["eager"] * 3 + ["graph", "xla"] * (seed > 2)),
    )
    options = {"learning_rate": 0.05, "weight_decay": draw.choice([0.0, 0.3])}
    options |= draw.choice([{}, {"clipnorm": 2.0}, {"global_clipnorm": 3.0}, {"clipvalue": 0.4}])
    options |= draw.choice([{}, {"use_ema": True, "ema_momentum": 0.6}])
    window = draw.choice([None, None, "gradient_accumulation_steps", "backward_passes_per_step"])
    options |= {window: 2} if window == "gradient_accumulation_steps" else {}
    hook_options = {window: 2} if window == "backward_passes_per_step" else {}
    scales, is_weighted, is_sparse = (draw.random() < 0.4 for _ in range(3))
    missing, local = draw.sample([None, None, 1, 2, 3, 4], 2)
    if local is not None and ("global_clipnorm" in options or kind == "several"):
        local = None  # A plain rank would clip by its own local gradient alone.
    hook_options |= {"op": None if is_weighted else draw.choice([hvd.Sum, hvd.Average])}
    ranks = sorted(draw.sample(range(SIZE), draw.randint(min(SIZE, 2), SIZE)))

    def train(shards):
        variables, optimizer = make_variables(), KINDS[kind](**options)
        optimizer = optimizers.LossScaleOptimizer(optimizer, 4.0, 3) if scales else optimizer
        hvd.DistributedOptimizer(
            optimizer, shard_optimizer_state=shards, process_set=among, **hook_options
        )
        if local is not None:
            optimizer.register_local_var(variables[local])

        @wrapper(wrap)
        def apply(gradients):
            gradients = [None if place == missing else g for place, g in enumerate(gradients)]
            if is_sparse:
                rows = tf.constant([RANK, 7, 7, 39])
                gradients[0] = tf.IndexedSlices(gradients[0][:4], rows, tf.constant([40, 6]))
            optimizer.apply(gradients, variables, weight=OWN if is_weighted else None)

        for step in range(6):
            overflow = np.inf if scales and step == 2 and among.rank() == 1 else 1.0
            first, *rest = local_gradients(RANK, step)
            apply([first * overflow, *rest])
        return variables, whole_state(optimizer)

    with process_set(ranks) as among:
        if among.included():
            assert_close(train(True), train(False), 3e-4)


@pytest.mark.parametrize("way", ["tape", "skip", slow("powersgd"), slow("adasum")])
def test_gradients_that_every_rank_gets_whole(way):
    def train(shards):
        variables, options = make_variables(), {"op": hvd.Adasum} if way == "adasum" else {}
        if way == "powersgd":
            options["compression"] = hvd.Compression.powersgd(1, start_step=0)
        optimizer = hvd.DistributedOptimizer(
            optimizers.Adam(0.05), shard_optimizer_state=shards, **options
        )
        for step in range(2):
            with (hvd.DistributedGradientTape if way == "tape" else tf.GradientTape)() as tape:
                factors = local_gradients(RANK * (way != "skip"), step)
                loss = sum(tf.reduce_sum(v * g) for v, g in zip(variables, factors, strict=True))
            gradients = tape.gradient(loss, variables)
            optimizer.apply(gradients, variables, skip_gradients_aggregation=way == "skip")
        return variables

    assert_close(train(True), train(False), 1e-5)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_gradient_that_only_some_ranks_have_and_other_dtypes(dtype):
    variables = [keras.Variable(np.zeros(30), dtype=kind) for kind in (dtype, "float32", dtype)]
    gradients = [tf.fill([30], tf.cast(OWN, variable.dtype)) for variable in variables]
    gradients[0] = tf.ones_like(gradients[0]) * SIZE if LAST else None
    sharded(optimizers.SGD(1.0, 0.5)).apply(gradients, variables)
    assert_close([v.numpy()[[0, -1]] for v in variables], [[-1] * 2, *[[-MEAN] * 2] * 2], 1e-2)


def fitted(seed=RANK, shards=True, callbacks=(), optimizer=None, rows=4 * SIZE + 1, **options):
    model = compiled(mlp(seed), optimizer or optimizers.Adam(0.05), run_eagerly=True)
    data = regression(rows)
    if shards is not None:
        hvd.distribute(model, shard_optimizer_state=shards)
    data = (*data, 2 * SIZE) if shards is None else (*hvd.shard(data), 2)
    model.fit(*data, callbacks=list(callbacks), **{"epochs": 2} | QUIET | options)
    return model


@pytest.mark.slow
def test_fit_under_xla_with_an_embedding_equals_one_process():
    data = padded_text([6, 2, 4, 1, 5, 3, 6][: 2 * SIZE + 1])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model, reference = (
        compiled(language_model(), KINDS["SGD"](0.1), loss=loss, **how)
        for how in ({"jit_compile": True}, {"run_eagerly": True})
    )
    hvd.distribute(model, shard_optimizer_state=True).fit(*hvd.shard(data), 2, 2, **QUIET)
    reference.fit(*data, 2 * SIZE, 2, **QUIET)
    assert_same_weights(model, reference, 1e-5)


@as_one_program
def test_under_xla_the_step_is_one_program_and_a_mismatch_changes_nothing():
    variables, optimizer = make_variables(), sharded(optimizers.AdamW(0.1, clipnorm=1.0))
    step = hvd.function(lambda gradients: optimizer.apply(gradients, variables), jit_compile=True)
    gradients = local_gradients(RANK, 0)
    step(gradients)
    assert programs_of(lambda: step(gradients)) == 1
    before = [variable.numpy().copy() for variable in (*variables, *own_variables(optimizer))]
    with mismatch("Ranks disagree"):
        hvd.barrier() if LAST else step(gradients)
    assert_close([*variables, *own_variables(optimizer)], before, 0)


@several_ranks
def test_verify_passes_a_sharded_step_and_changes_nothing():
    model = hvd.distribute(compiled(mlp(), optimizers.Adam()), shard_optimizer_state=True)
    assert hvd.verify(model, *hvd.shard(regression(4 * SIZE))) == []
    assert not any(state.any() for state in whole_state(model.optimizer)[2:])


def datasets_of(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(lambda k, v: found.update({k: v[()]}) if hasattr(v, "shape") else None)
    return {name: values for name, values in found.items() if "metrics" not in name}


@pytest.mark.slow
@pytest.mark.parametrize("save_freq", ["epoch", 2])
def test_model_checkpoint_writes_stock_files(tmp_path, save_freq):
    def checkpoint(name):
        path = tmp_path / f"{name}.weights.h5"
        return stock.ModelCheckpoint(path, save_weights_only=True, save_freq=save_freq)

    def scaled():
        return optimizers.LossScaleOptimizer(optimizers.Nadam(0.05), 4.0)

    gather = stock.LambdaCallback(on_epoch_end=lambda *_: hvd.barrier())
    own = [checkpoint("sharded")] if RANK == 0 or save_freq == 2 else []
    fitted(callbacks=[gather, *own, gather], optimizer=scaled())
    fitted(0, None, [checkpoint("stock")], scaled())
    if RANK == 0:
        assert_close(
            *(datasets_of(tmp_path / f"{n}.weights.h5") for n in ("sharded", "stock")), 1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [(True, True), slow(True, False), slow(False, True)])
def test_a_backup_resumes_with_and_without_sharding(tmp_path, first, second):
    def train(seed, shards, *callbacks):
        optimizer = optimizers.Adam(0.05, gradient_accumulation_steps=2, use_ema=True)
        return fitted(seed, shards, callbacks, optimizer)

    backup = stock.BackupAndRestore(str(tmp_path / "backup"), save_freq=1)
    with pytest.raises(Crash):
        train(0, first, backup, At(crash, 1, 0))
    resumed, unbroken = train(5, second, backup), train(0, False)
    assert_same_weights(resumed, unbroken, 1e-5)
    assert_close(whole_state(resumed.optimizer), unbroken.optimizer.variables, 1e-4)


@pytest.mark.slow
@several_ranks
@pytest.mark.parametrize("sizes", [slow((SIZE, 1)), (1, SIZE)])
def test_a_backup_resumes_on_another_number_of_ranks(tmp_path, sizes):
    def train(size, epochs):
        model = compiled(mlp(), optimizers.Adam(0.05), run_eagerly=True)
        backup = stock.BackupAndRestore(str(tmp_path / "backup"), delete_checkpoint=False)
        with process_set(list(range(size))) as among:
            if among.included():
                hvd.distribute(model, shard_optimizer_state=True, process_set=among)
                data = hvd.shard(regression(2 * SIZE), process_set=among)
                model.fit(*data, 99, epochs, callbacks=[backup], **QUIET)
        return model

    model = [train(size, 2 * turn) for turn, size in enumerate(sizes, 1)][-1]
    if RANK == 0:
        assert_same_weights(model, fitted(0, None, rows=2 * SIZE, epochs=4), 1e-5)


@pytest.mark.slow
@several_ranks
def test_a_save_needs_the_gathered_state_and_a_load_every_rank(shared_folder):
    model, path = fitted(), shared_folder / "model.keras"
    with hvd.gathered_state(model.optimizer):
        if LAST:
            model.save(path)
            checkpoint = tf.train.Checkpoint(optimizer=model.optimizer)
            checkpoint.write(str(shared_folder / "checkpoint"))
        hvd.barrier()
    for save in (
        lambda: model.save(path),
        lambda: model.optimizer.save_own_variables({}),
        lambda: tf.train.Checkpoint(o=model.optimizer).write(str(shared_folder / f"part{RANK}")),
    ):
        with pytest.raises(RuntimeError, match=r"hvd\.gathered_state"):
            save()
    expected = keras.saving.load_model(path).optimizer.variables
    assert_close(whole_state(model.optimizer), expected, 0)
    hooked = hvd.distribute(keras.saving.load_model(path), shard_optimizer_state=True)
    loaded = hvd.load_model(path, shard_optimizer_state=True)
    restored, one_sided = fitted(epochs=1), fitted(epochs=1)
    tf.train.Checkpoint(optimizer=restored.optimizer).read(str(shared_folder / "checkpoint"))
    for other in (hooked, loaded, restored):
        assert_close(whole_state(other.optimizer), expected, 0)
        hvd.broadcast_variables(other.optimizer.variables)
        assert_close(whole_state(other.optimizer), expected, 0)
    if LAST:
        one_sided.load_weights(path)
    with pytest.raises(ValueError, match="Only some ranks have loaded"):
        one_sided.fit(*regression(2, RANK), **QUIET)
    hvd.barrier()


@pytest.mark.slow
def test_swapping_the_averages_in_validates_them_on_every_rank():
    def train(shards):
        optimizer = optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)
        data = regression(SIZE, 1) if shards is None else hvd.shard(regression(SIZE, 1))
        model = fitted(0, shards, [stock.SwapEMAWeights()], optimizer, validation_data=data)
        return [model.history.history, model.get_weights()]

    assert_close(train(True), train(None), 1e-4)


class Coupled(optimizers.SGD):
    def apply(self, grads, trainable_variables=None):
        return super().apply(tf.clip_by_global_norm(grads, 1.0)[0], trainable_variables)


class Flat(optimizers.SGD):
    def build(self, variables):
        super().build(variables)
        self.both = [self.add_variable_from_reference(v) for v in variables for _ in range(2)]


@several_ranks
def test_what_cannot_work_is_refused_before_the_first_step():
    variables, gradients = make_variables(), local_gradients(RANK, 0)
    with pytest.raises(ValueError, match="depends on the others"):
        sharded(Coupled())
    with pytest.raises(ValueError, match="cannot tell which state of Flat"):
        sharded(Flat()).apply(gradients, variables)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        mirrored = optimizers.SGD()
    with pytest.raises(ValueError, match=r"under a tf\.distribute strategy"):
        sharded(mirrored)
    optimizer = hvd.DistributedOptimizer(optimizers.Adam(), shard_optimizer_state=LAST)
    with mismatch("shard_optimizer_state"):
        optimizer.apply(gradients, variables)
    optimizer = sharded(optimizers.Adam())
    with mismatch("has joined"):
        hvd.join() if LAST else optimizer.apply(gradients, variables)
    assert_close(variables, make_variables(), 0)
