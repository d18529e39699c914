"""Has the lookups of a functional model share their messages.

A lookup is put off until another layer needs its output. By then, Keras has reached the other
lookups at the same depth of the model's graph.
"""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from hvdtape._compat import keras_compat, private
from hvdtape._compat.types import Keyword, Nest
from hvdtape._training.embedding import files
from hvdtape._training.embedding.layer import run_together, table_of
from hvdtape._training.sharded.whole_state import wholes_of

_RUN = "Functional._run_through_graph"


def prepare_tables(model: keras.Model) -> None:
    if not wholes_of(model.weights):
        return
    files.prepare_saves(model)
    for layer in keras_compat.layers_of(model):
        has_several = sum(table_of(op) is not None for op in keras_compat.operations_of(layer)) > 1
        if has_several and private.attribute_name(_RUN) not in vars(layer):
            private.replace(layer, _RUN, functools.partial(_run, private.get(layer, _RUN)))


class _Deferred:
    output: Nest = None

    def __init__(self, layer: keras.Layer, ids: tf.Tensor, call: Callable[[], Nest]) -> None:
        self.layer, self.ids, self.call = layer, ids, call


@tf.autograph.experimental.do_not_convert
def _run(
    stock: Callable[..., Nest],
    inputs: Nest,
    operation_fn: Callable[[keras.Operation], Callable[..., Nest]] = lambda op: op,
    **options: Keyword,
) -> Nest:
    waiting: list[_Deferred] = []

    def resolve(value: Nest) -> Nest:
        if not isinstance(value, _Deferred):
            return value
        if value in waiting:
            layers, ids, calls = zip(*((d.layer, d.ids, d.call) for d in waiting), strict=True)
            for deferred, output in zip(waiting, run_together(layers, ids, calls), strict=True):
                deferred.output = output
            waiting.clear()
        return value.output

    def run(operation: keras.Operation, *args: Nest, **kwargs: Nest) -> Nest:
        args, kwargs = keras.tree.map_structure(resolve, (args, kwargs))
        call = functools.partial(operation_fn(operation), *args, **kwargs)
        if table_of(operation) and args and tf.is_tensor(args[0]):
            waiting.append(_Deferred(operation, args[0], call))
            return waiting[-1]
        return call()

    if any(map(keras.backend.is_keras_tensor, keras.tree.flatten(inputs))):
        return stock(inputs, operation_fn, **options)
    outputs = stock(inputs, lambda operation: functools.partial(run, operation), **options)
    return keras.tree.map_structure(resolve, outputs)
