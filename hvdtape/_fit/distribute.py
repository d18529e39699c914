"""`distribute`, and the `fit` and `evaluate` that it gives a model."""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable

import keras

from hvdtape._comm.job import current
from hvdtape._compat import keras2, keras_compat, private
from hvdtape._compat.numbers import switch
from hvdtape._compat.types import Keyword, Nest
from hvdtape._data.records import reading_together
from hvdtape._fit.call import FitCall, supervisors
from hvdtape._fit.callbacks.selection import JobCallbacks
from hvdtape._fit.callbacks.swap import swap_together
from hvdtape._fit.interception import intercepting
from hvdtape._fit.metrics.logs import parse_method
from hvdtape._fit.state import ModelState
from hvdtape._fit.trainer import Trainer, attach
from hvdtape._fit.verify.automatic import FirstStepCheck
from hvdtape._training import optimizer
from hvdtape._training.embedding.sharing import prepare_tables
from hvdtape._training.hook import hook_of

_Stock = Callable[..., Nest]
_Arguments = dict[str, Keyword]


def distribute(
    model: keras.Model,
    sync_batch_norm: bool = True,
    verify: bool = True,
    *,
    distribute_reduction_method: str = "auto",
    **hook_options: Keyword,
) -> keras.Model:
    """Makes a model train on all ranks as it would in one process, in `fit` or in your own loop.

    Every rank calls it, and then `fit`, `train_on_batch` and `evaluate`, each with its own part of
    the data. A model that is not compiled gets rank 0's weights at once.

    Args:
        model: A Keras model that is compiled or built. It stays distributed if you compile it.
        sync_batch_norm: Whether batch norm takes the statistics of all ranks' batches. That costs
            each such layer one message in the forward pass, and one in the backward pass.
        verify: Whether to check your own step and the division of the data, and to stop if they
            would not give one process's result.
        distribute_reduction_method: How to combine values that a custom step returns and that
            are no metric's result: "sum", "mean", "first", "concat", or "auto", which sums a
            strategy's replicas and takes the sample-weighted mean across processes. "auto"
            gives way to the model's attribute of the same name.
        **hook_options: Those of `DistributedOptimizer`, for each optimizer that the model holds.

    Returns:
        The same model.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x = hvd.shard(np.arange(5.0)[:, None])
        >>> history = hvd.distribute(model).fit(x, 2 * x, verbose=0)
        >>> hvd.assert_in_sync(model.weights)
    """
    keras2.refuse(model, "hvd.distribute")
    if not isinstance(model, keras.Model):
        raise TypeError(f"model={model!r} is no Keras 3 model. Pass a keras.Model.")
    if not (model.compiled or model.built):
        raise ValueError(
            "The model is not compiled and not built. Do either, then call hvd.distribute."
        )
    if hook_options and not model.compiled:
        raise ValueError(
            f"The model is not compiled, so it has no optimizer for {', '.join(hook_options)}. "
            "Compile it first, or pass these to your loop's tape or hvd.DistributedOptimizer."
        )
    sync_batch_norm, verify = switch("sync_batch_norm", sync_batch_norm), switch("verify", verify)
    method = parse_method(distribute_reduction_method)
    options = optimizer.hook_options(**hook_options)
    hook = getattr(model, "optimizer", None) is not None and hook_of(model.optimizer)
    if hook and hook_options and hook.options != options:
        raise ValueError(
            "The model's optimizer is already hooked, with other options. Give the options "
            "once, to either hvd.DistributedOptimizer or hvd.distribute."
        )
    options = hook.options if hook else options
    current.processes(model.distribute_strategy, options.process_set)
    trainer = attach(model)
    state = trainer.state
    state.options = dataclasses.replace(
        state.options,
        hook=options,
        reduction_method=method,
        sync_batch_norm=sync_batch_norm,
        verify=verify,
        first_step_check=state.options.first_step_check or FirstStepCheck(state),
    )
    trainer.follow_job()  # The options may name a process set.
    trainer.prepare_parts()
    prepare_tables(model)
    for name, replacement in (("fit", _fit), ("evaluate", _evaluate)):
        private.replace(model, f"Model.{name}", intercepting(trainer, name, replacement))
    config = functools.partial(_compile_config, state)
    private.replace(model, "Model.get_compile_config", config)
    if state.processes:
        state.processes.shard_log.verify, state.processes.shard_log.is_due = verify, True
    # A worker that joins an elastic job gets here alone. Its state comes with `elastic.run`.
    if not (state.workers.is_alone or current.in_elastic_job()):
        state.separate_seeds()
        if not model.compiled:
            state.require_adapted_alike()
            state.broadcast(training=False)
    return model


def _compile_config(state: ModelState) -> Nest:
    """Refuses Keras's wrappers for scikit-learn, which call this to clone the model that they
    train."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if state.members.hops and any(name.endswith("sklearn_wrapper") for name in callers):
        raise ValueError(
            "This wrapper would train a clone of the distributed model, on each rank alone. Give "
            "it a function that builds, compiles and distributes the model, or warm_start=True."
        )
    return type(state.model).get_compile_config(state.model)


def _fit(trainer: Trainer, stock: _Stock, arguments: _Arguments) -> Nest:
    call = FitCall(trainer, stock, arguments)
    with call.cleanup:
        return supervisors[-1](call)


def _evaluate(trainer: Trainer, stock: _Stock, arguments: _Arguments) -> Nest:
    validation, options = keras_compat.is_validation(arguments), trainer.options
    # If only some ranks evaluate, each of them does it alone.
    together = options.all_validate if validation else options.same_callbacks
    exact_logs, cleanup = options.exact_test_logs, contextlib.ExitStack()
    if together and not validation:
        job = JobCallbacks(trainer.state, "evaluate", arguments.get("callbacks"), {})
        arguments |= {
            "callbacks": job.callbacks(),
            **({"verbose": 0} if trainer.state.rank else {}),
        }
        swap_together(trainer.state, job, arguments["callbacks"], cleanup)
        if not options.in_fit:
            trainer.state.require_adapted_alike()
            trainer.state.check_pipelines(None, arguments.get("x"))
        trainer.current_pass(training=False).begin(needs_broadcast=not options.in_fit)
        exact_logs = job.any("reads_test_batches")
    data = arguments.get("x") if together and not validation else None
    within_evaluate = trainer.within(
        in_evaluate=True, evaluates_together=together, exact_test_logs=exact_logs
    )
    with cleanup, reading_together(data), within_evaluate:
        return stock(**arguments)
