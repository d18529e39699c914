"""Keeps the ranks in step through `predict`, if the model's lookups need them all."""

import contextlib
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._compat import private
from hvdtape._compat.types import Nest
from hvdtape._fit.batches import without_optionals
from hvdtape._ops.collectives.nests import gather_nests
from hvdtape._training.embedding.layer import has_tables
from hvdtape._training.xla.function import function


@contextlib.contextmanager
def predicting_together(model: keras.Model, processes: Communicator) -> Iterator[None]:
    """On exit, goes on with a spare batch for as long as other ranks have real ones."""
    if not has_tables(model):
        yield
        return
    step = _step_of(model)
    spare: list[Nest] = []

    def take_turn(batch: list[Nest]) -> list[Nest]:
        """Takes a list of one batch or none. Returns none once no rank has any."""
        if not any(processes.poll("a step of predict", bool(batch)).values()):
            return []
        if not spare:  # A rank that has no data at all cannot make up a batch that the model takes.
            spare.append(next(filter(None, gather_nests(processes, "a first batch", batch)))[0])
        spare[:] = batch or spare
        return [step(spare[0])]

    def predict(batches: list[Nest]) -> Nest:
        outputs = [take_turn([batch])[0] for batch in without_optionals(batches)]
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *outputs)

    with private.replacing(model, "Model.predict_function", predict):
        yield
    while take_turn([]):
        pass


def _step_of(model: keras.Model) -> Callable[[Nest], Nest]:
    """Returns a step that is traced as often as Keras's own, which XLA could not compile."""
    model.make_predict_function()
    if model.run_eagerly:
        return model.predict_step
    known = vars(model.predict_function)
    if "hvdtape_step" not in known:
        options = {"jit_compile": model.jit_compile, "reduce_retracing": True, "autograph": False}
        known["hvdtape_step"] = function(model.predict_step, **options)
    return known["hvdtape_step"]
