"""Whatever a Keras loss divides by, `fit` and `evaluate` give what one process gives."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import hvdtape as hvd
from tests.support.models import (
    KERAS,
    AddsLoss,
    assert_close,
    assert_same_weights,
    batches,
    compiled,
    language_model,
    mlp,
    padded_text,
    regression,
    with_step,
)
from tests.support.world import RANK, SIZE, several_ranks, slow

QUIET = {"verbose": 0, "shuffle": False}
MSE, CrossEntropy = keras.losses.MeanSquaredError, keras.losses.SparseCategoricalCrossentropy


def sgd(**options):
    return keras.optimizers.SGD(0.02, **options)


def assert_like_one_process(make, parts, wholes, logs=True, rtol=1e-5, **options):
    # In a graph, Keras does not weight an output's logs by the batch size. A lone rank is Keras.
    stock = options if SIZE == 1 and logs else {"run_eagerly": True}
    model, reference = hvd.distribute(make(RANK, **options)), make(0, **stock)
    found, expected = model.fit(parts, **QUIET).history, reference.fit(wholes, **QUIET).history
    assert_same_weights(model, reference, rtol)
    if logs:
        assert_close(found, expected, rtol)
        results = [
            trained.evaluate(data, verbose=0, return_dict=True)
            for trained, data in ((model, parts), (reference, wholes))
        ]
        assert_close(*results, rtol)


def both_ways(data, size=2):
    return batches(*hvd.shard(data), size=size), batches(*data, size=size * SIZE)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_loss_that_is_a_sum(reduction):
    def make(seed, **options):
        return compiled(mlp(seed), sgd(), loss=MSE(reduction=reduction), **options)

    assert_like_one_process(make, *both_ways(regression(4 * SIZE + 1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mask", "options"),
    [
        ("embedding", {}),
        slow("embedding", {"jit_compile": True}),
        slow("ignore_class", {}),
    ],
)
def test_a_language_model_with_one_token_on_rank_0_and_six_elsewhere(mask, options):
    def make(seed, **options):
        loss = CrossEntropy(from_logits=True, ignore_class=0 if mask == "ignore_class" else None)
        model = language_model(seed, mask_zero=mask == "embedding")
        return compiled(model, sgd(gradient_accumulation_steps=2), loss=loss, **options)

    data = padded_text(([1] + [6] * (SIZE - 1)) * 7 + [3])
    assert_like_one_process(make, *both_ways(data), **options)


@pytest.mark.slow
def test_each_added_loss_counts_as_in_one_process():
    def make(seed, **options):
        middle = keras.Sequential([AddsLoss(kind) for kind in AddsLoss.KINDS])
        return compiled(mlp(seed, middle=middle), sgd(), loss=MSE(reduction="sum"), **options)

    assert_like_one_process(make, *both_ways(regression(2 * SIZE + 1)))


@several_ranks
@pytest.mark.parametrize(("op", "factor"), [("sum", 1), slow("average", 1 / SIZE)])
@pytest.mark.parametrize("place", ["distribute", "tape", slow("tape in a graph")])
def test_an_explicit_op_keeps_its_meaning(place, op, factor):
    loss, data = MSE(reduction="sum"), regression(2 * SIZE)
    kind = with_step(lambda: hvd.DistributedGradientTape(op=op)) if "tape" in place else keras.Model
    model = compiled(mlp(RANK, kind), sgd(), loss=loss, run_eagerly="graph" not in place)
    hvd.distribute(model, **({} if "tape" in place else {"op": op})).fit(*hvd.shard(data), **QUIET)
    reference = compiled(mlp(), keras.optimizers.SGD(0.02 * factor), loss=loss, run_eagerly=True)
    reference.fit(*data, **QUIET)
    assert_same_weights(model, reference)


class OwnLoss(keras.Model):
    """Calls a Keras loss by itself, and may tell the optimizer how many tokens it had."""

    passes_weight = False

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.cross_entropy(data[1], self(data[0]))
        tokens = {"weight": tf.math.count_nonzero(data[0])} if self.passes_weight else {}
        variables = self.trainable_variables
        self.optimizer.apply(tape.gradient(loss, variables), variables, **tokens)
        return {}


@pytest.mark.parametrize("passes_weight", [slow(False), True])
def test_a_custom_step_with_a_masked_loss_of_its_own(passes_weight):
    def make(seed, run_eagerly=False):
        model = language_model(seed, kind=OwnLoss)
        model.cross_entropy = CrossEntropy(from_logits=True)
        model.passes_weight = passes_weight and not run_eagerly
        return compiled(model, sgd(), loss=None, run_eagerly=run_eagerly)

    assert_like_one_process(make, *both_ways(padded_text([1, 6, 2] * SIZE)), logs=False)


@pytest.mark.slow
def test_a_mask_costs_a_step_one_more_message_and_a_sum_none():
    def collectives_per_step(model, data):
        def count(steps):
            before = hvd.stats().collectives
            model.fit(batches(*data, size=1).take(steps), **QUIET)
            return hvd.stats().collectives - before

        _, two, three = map(count, (3, 2, 3))  # The first has a check for drift.
        return three - two

    summed = compiled(mlp(), loss=MSE(reduction="sum"), run_eagerly=True)
    masked = compiled(language_model(), loss=CrossEntropy(from_logits=True), run_eagerly=True)
    cases = ((summed, regression(3, RANK)), (masked, padded_text([1, 2, 3], RANK)))
    found = [collectives_per_step(hvd.distribute(model), data) for model, data in cases]
    assert found == ([1, 2] if SIZE > 1 else [0, 0])


REDUCTIONS = ["sum_over_batch_size", "mean", "sum", "mean_with_sample_weight", "none"]
if KERAS < (3, 7):
    REDUCTIONS = REDUCTIONS[::2]
outputs = st.tuples(st.sampled_from(REDUCTIONS), st.booleans(), st.sampled_from([1.0, 0.3]))
problems = st.fixed_dictionaries(
    {
        "outputs": st.lists(outputs, min_size=1, max_size=2),
        "mask_zero": st.booleans(),
        "weighted": st.booleans(),
        "added": st.lists(st.sampled_from(AddsLoss.KINDS), max_size=2),
        "accumulation": st.sampled_from([None, 2]),
        "rows": st.lists(
            st.lists(st.integers(1, 3), max_size=2, min_size=0), min_size=SIZE, max_size=SIZE
        ).filter(any),
        "seed": st.integers(0, 99),
    }
)


def check_problem(problem, **options):
    """`rows` holds each rank's batch sizes. An output is (reduction, ignores a class, weight)."""
    reductions, ignores, loss_weights = zip(*problem["outputs"], strict=True)
    added = [] if "none" in reductions else problem["added"]  # Keras cannot add those up.

    def make(seed, **options):
        model = language_model(seed, problem["mask_zero"], len(reductions), added)
        losses = [
            CrossEntropy(from_logits=True, reduction=reduction, ignore_class=1 if ignore else None)
            for reduction, ignore in zip(reductions, ignores, strict=True)
        ]
        optimizer = sgd(gradient_accumulation_steps=problem["accumulation"])
        return compiled(model, optimizer, loss=losses, loss_weights=list(loss_weights), **options)

    random = np.random.default_rng(problem["seed"])

    def batch(rows):
        x, y = padded_text(random.integers(1, 7, rows), random.integers(99))
        return x, y, random.uniform(0.1, 2, y.shape).astype("float32")

    def dataset(found):
        def arrange(x, y, weights):
            return (x, (y,) * len(reductions), (weights,) * len(reductions))[: 2 + weighted]

        weighted, joined = problem["weighted"], tf.data.Dataset.from_tensors(batch(1)).take(0)
        for parts in found:
            joined = joined.concatenate(tf.data.Dataset.from_tensors(parts))
        return joined.map(arrange)

    ranks = [list(map(batch, sizes)) for sizes in problem["rows"]]
    steps = [[r[i] for r in ranks if i < len(r)] for i in range(max(map(len, ranks)))]
    wholes = [tuple(map(np.concatenate, zip(*step, strict=True))) for step in steps]
    assert_like_one_process(make, dataset(ranks[RANK]), dataset(wholes), **options)


def drawn(examples):
    """Every rank draws the same problems, and none goes off alone to shrink a failure."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@pytest.mark.slow
@drawn(4)
@given(problems)
def test_any_model_equals_one_process(problem):
    check_problem(problem, run_eagerly=True)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"run_eagerly": True}, {}, {"jit_compile": True}], ids=str)
@seed(0)
@drawn(5)
@given(problems)
def test_many_models_equal_one_process(options, problem):
    check_problem(problem, **options)
