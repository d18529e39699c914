"""Gives a metric of the user's all ranks' rows, unless its state is a sum over rows.

A root of a mean, say, cannot be put together from the ranks' own roots.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from hvdtape._compat import keras_compat, private
from hvdtape._compat.types import Nest
from hvdtape._fit.losses.global_loss import GlobalLoss
from hvdtape._fit.losses.pooled import form_of_function, is_from_keras
from hvdtape._fit.losses.row_mixing import Form
from hvdtape._fit.metrics.states import splits_by_rows, with_parts
from hvdtape._fit.state import ModelState


class PooledMetrics:
    def __init__(self, state: ModelState, loss: GlobalLoss) -> None:
        self._state, self._loss = state, loss
        self._pooled: dict[int, keras.Metric] = {}
        self._forms = weakref.WeakKeyDictionary[keras.Metric, Form | None]()

    @property
    def variables(self) -> set[int]:
        """The ids of the pooled metrics' variables, which are the same on all ranks."""
        return {id(v) for metric in self._pooled.values() for v in metric.variables}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Pools the metrics during one trace, or one eager step."""
        model = self._state.model
        compiled = private.get(model, "Model._compile_metrics")
        with contextlib.ExitStack() as stack:

            def wrap(metrics: list[keras.Metric]) -> None:
                for metric in (found for found in metrics if not is_from_keras(found)):
                    update = functools.partial(self._update, metric, metric.update_state)
                    stack.enter_context(private.replacing(metric, "Metric.update_state", update))

            @tf.autograph.experimental.do_not_convert
            def build(*args: Nest) -> None:
                type(compiled).build(compiled, *args)
                wrap(_outermost(compiled))

            if self._state.members.hops:
                # Other metrics that the model holds may take other arguments, and are left alone.
                wrap([metric for metric in model.metrics if _wraps_function(metric)])
                if compiled is not None and compiled.built:
                    wrap(_outermost(compiled))
                elif compiled is not None:
                    stack.enter_context(private.replacing(compiled, "CompileMetrics.build", build))
            yield

    @tf.autograph.experimental.do_not_convert
    def _update(
        self,
        metric: keras.Metric,
        stock: Callable[..., None],
        y_true: Nest,
        y_pred: Nest,
        sample_weight: Nest = None,
    ) -> None:
        if metric not in self._forms:
            self._forms[metric] = None  # Set first, since finding the form calls this method too.
            self._forms[metric] = _form_of(metric, y_true, y_pred)
        form, loss = self._forms[metric], self._loss
        masks = [keras_compat.mask_of(batch) for batch in tf.nest.flatten(y_pred)]
        is_weighted = any(found is not None for found in (sample_weight, *masks))
        if form in (None, Form.EACH_ROW):
            stock(y_true, y_pred, sample_weight=sample_weight)
        elif form in (Form.MEAN, Form.MEAN_OF_TOKENS) and not is_weighted:
            tokens = loss.tokens(y_pred) if form is Form.MEAN_OF_TOKENS else None
            stock(y_true, y_pred, sample_weight=loss.share(tokens))
        else:
            self._pooled[id(metric)] = metric
            probe = functools.partial(_state_after, metric, stock)
            y_true, y_pred, sample_weight = loss.gather([y_true, y_pred, sample_weight], probe)
            stock(y_true, y_pred, sample_weight=sample_weight)


def _outermost(compiled: keras.Metric) -> list[keras.Metric]:
    """Returns the metrics that the user has passed to `compile`, without those inside them."""
    held = [m for m in with_parts([compiled]) if not type(m).__module__.endswith("compile_utils")]
    inner = {id(part) for metric in held for part in with_parts([metric])[1:]}
    return [metric for metric in held if id(metric) not in inner]


def _wraps_function(metric: keras.Metric) -> bool:
    return type(metric).update_state is keras.metrics.MeanMetricWrapper.update_state


def _form_of(metric: keras.Metric, y_true: Nest, y_pred: Nest) -> Form | None:
    if _wraps_function(metric):
        options = private.get(metric, "MeanMetricWrapper._fn_kwargs")
        function = functools.partial(private.get(metric, "MeanMetricWrapper._fn"), **options)
        return form_of_function(function, metric.dtype, y_true, y_pred, unknown=Form.POOLED)
    with tf.init_scope():
        return Form.EACH_ROW if splits_by_rows(metric) else Form.POOLED


def _state_after(metric: keras.Metric, update: Callable[..., None], *arguments: Nest) -> Nest:
    zeros = [(variable, tf.zeros(variable.shape, variable.dtype)) for variable in metric.variables]
    with keras.StatelessScope(zeros) as scope:
        if zeros:  # With no variables, its state is elsewhere, and would count the rows twice.
            update(*arguments[:2], sample_weight=arguments[2])
    return [scope.get_current_value(variable) for variable in metric.variables]
