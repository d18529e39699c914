"""What a model holds on each rank during `fit`, and when that is brought into agreement."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence

import keras
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._comm.job import current
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._comm.route import Route
from hvdtape._compat import keras_compat
from hvdtape._compat.layers import is_synchronized, note_as_known
from hvdtape._compat.log import logger
from hvdtape._compat.types import Json, Nest, RankSet, Variable
from hvdtape._compat.variables import VariableSet, identity, is_seed
from hvdtape._data.check import check_pipelines, require_one_order
from hvdtape._fit.layers.aggregation import has_aggregation, layer_variables
from hvdtape._fit.metrics.logs import parse_method
from hvdtape._fit.options import FitOptions
from hvdtape._ops.collectives.variables import assign_from
from hvdtape._training.batch_norm import synchronize_layers
from hvdtape._training.hook import Hook, hook_of
from hvdtape._training.optimizers import build, optimizers_of
from hvdtape._training.sharded import whole_state
from hvdtape._training.sharded.update import Sharding
from hvdtape._training.state import sync
from hvdtape._training.state.compare import require_close
from hvdtape._training.state.inventory import Entry, Inventory, Kind, Placement, take_inventory
from hvdtape._training.state.preprocessing import (
    caching_layers,
    refresh,
    require_adapted_alike,
    require_same_state,
)
from hvdtape._training.state.snapshot import Snapshot, restore

BuiltFor = Sequence[Sequence[int | None]]
"""For each optimizer, the indices of its variables among the model's weights."""


class ModelState:
    def __init__(self, model: keras.Model, members: Route) -> None:
        self.model = model
        self.members = members
        self.process_set: RankSet | None = None
        self.root = 0
        self.local = VariableSet()
        """Local variables that are registered here, and not with an optimizer."""
        self.samples_since_averaging = 0
        self.generation = 0
        """Grows when a broadcast changes values that traces hold as constants."""
        self.passes_done = 0
        """The number of finished passes over arrays or files, which seeds the next one's order."""
        self.options = FitOptions()

    @property
    def reduction_method(self) -> str:
        """`distribute`'s argument or, if that is "auto", the model's attribute."""
        given = self.options.reduction_method
        attribute = getattr(self.model, "distribute_reduction_method", "auto")
        return parse_method(attribute if given == "auto" else given)

    @property
    def hooks(self) -> list[Hook]:
        return [hook for hook in map(hook_of, optimizers_of(self.model)) if hook]

    @property
    def local_variables(self) -> VariableSet:
        return VariableSet([*self.local, *(v for hook in self.hooks for v in hook.local_variables)])

    @property
    def tables(self) -> list[whole_state.Whole]:
        """The tables of the model's `ShardedEmbedding` layers, if they are shared among ranks."""
        return whole_state.wholes_of(self.model.weights)

    @property
    def shardings(self) -> list[Sharding]:
        return [hook.sharding for hook in self.hooks if hook.sharding]

    @contextlib.contextmanager
    def gathered(self, receivers: Collection[int]) -> Iterator[None]:
        """Lets the `receivers` save the whole job's state. All ranks must enter."""
        sync.settle_windows(self.workers, inventory := self.inventory(), self.root)
        with whole_state.gathered(inventory.wholes, receivers):
            yield

    @property
    def workers(self) -> Communicator:
        return self.members.workers

    @property
    def processes(self) -> ProcessCommunicator | None:
        return self.workers if isinstance(self.workers, ProcessCommunicator) else None

    @property
    def rank(self) -> int:
        return self.workers.rank

    def exchange(self, name: str, note: Json) -> list[Json]:
        return self.workers.exchange_json(name, note)

    def inventory(self, callbacks: Sequence[Entry] = ()) -> Inventory:
        model = self.model
        return take_inventory(
            [*model.weights, *filter(is_seed, model.variables)],
            optimizers_of(model),
            local=self.local,
            averaged=self.moving_statistics(),
            metrics=model.metrics,
            others=[Entry("seed.global", Placement.PER_RANK, keras_compat.global_seed_state())],
            callbacks=callbacks,
        )

    def aggregated_variables(self) -> list[keras.Variable]:
        """Returns the variables to combine after each step. A strategy does that for its own."""
        found = list(filter(has_aggregation, layer_variables(self.model))) if self.processes else []
        return self._replicated(found, self.inventory()) if found else []

    def moving_statistics(self) -> list[Variable]:
        """Returns the statistics of plain batch norm, which each rank learns from its own
        batches."""
        return [
            variable
            for layer in keras_compat.layers_of(self.model)
            if isinstance(layer, keras.layers.BatchNormalization)
            if layer.built and layer.trainable and not is_synchronized(layer)
            for variable in layer.non_trainable_weights
        ]

    def synchronize_layers(self) -> bool:
        """Synchronises batch norm, except in layers with local variables. Returns whether any
        changed."""
        local = self.local_variables

        def is_wanted(layer: keras.Layer) -> bool:
            is_shared = not any(weight in local for weight in layer.weights)
            return bool(layer.synchronized or (self.options.sync_batch_norm and is_shared))

        has_changed = synchronize_layers(self.model, self.process_set, is_wanted)
        note_as_known(self.model.weights)
        return has_changed

    def separate_seeds(self) -> None:
        held = (v for layer in keras_compat.layers_of(self.model) for v in vars(layer).values())
        generators = [found.state for found in held if isinstance(found, tf.random.Generator)]
        sync.separate_seeds(self.workers, [*filter(is_seed, self.model.variables), *generators])

    def require_adapted_alike(self) -> None:
        if self.options.verify and not self.workers.is_alone:
            require_adapted_alike(self.workers, keras_compat.layers_of(self.model), self.root)

    def check_pipelines(self, training_data: Nest, other_data: Nest) -> None:
        if processes := self.processes:
            processes.shard_log.verify = self.options.verify
            check_pipelines(processes, training_data, other_data)
        elif self.options.verify and not self.workers.is_alone:
            require_one_order(self.workers, training_data, other_data)

    def built_for(self) -> BuiltFor:
        places = {identity(variable): index for index, variable in enumerate(self.model.weights)}
        return [
            [places.get(identity(v)) for v in keras_compat.optimized_variables(optimizer)]
            for optimizer in optimizers_of(self.model)
        ]

    def build_optimizers(self, built_for: BuiltFor) -> None:
        """Builds the optimizers on every rank, because a strategy's workers create variables
        together."""
        weights = self.model.weights
        with self.model.distribute_strategy.scope():
            for optimizer, indices in zip(optimizers_of(self.model), built_for, strict=False):
                known = [index for index in indices if index is not None and index < len(weights)]
                if indices and known == indices and not optimizer.built:
                    build(optimizer, [weights[index] for index in known])

    def broadcast(self, training: bool) -> None:
        if (workers := self.workers).is_alone:
            return
        if training:
            # The root may have loaded optimizer state for which the others have no variables yet.
            self.build_optimizers(self.exchange("optimizers", self.built_for())[self.root])
            inventory = self.inventory()
            whole_state.require_loaded_alike(inventory.wholes)
            sync.settle_windows(workers, inventory, self.root)
            self.separate_seeds()
        else:
            inventory = self.inventory().of(Kind.WEIGHT)
            whole_state.require_loaded_alike(self.tables)
        layers = keras_compat.layers_of(self.model)
        assign_from(workers, sync.shared_variables(inventory), self.root)
        if any(list(map(refresh, caching_layers(layers)))):
            self.generation += 1
            self.model.predict_function = None
        require_same_state(workers, layers)

    def restore(
        self,
        inventory: Inventory,
        load: Callable[[Inventory], Snapshot],
        ranks_before: int,
        newer: Snapshot | None = None,
        broadcasts: bool = True,
    ) -> Snapshot:
        """Restores the state on all ranks together.

        `load` sets the root's variables, and returns what this rank must set itself: its own
        values, and those of codecs and callbacks. Values in `newer` override both.
        """
        own, newer = load(inventory), newer or {}
        self.samples_since_averaging = 0
        for hook in self.hooks:
            size = self.workers.size
            hook.carry_window(ranks_before or size, size, self.rank == self.root)
        if newer:
            restore(inventory, newer)
        if broadcasts:
            self.broadcast(training=True)
        restore(inventory, {key: newer.get(key, value) for key, value in own.items()})
        return own

    def repeat_samples(self, reason: str) -> None:
        """Refuses a resume that would repeat samples. It only warns with `verify=False`, and in an
        elastic job, which cannot choose its ranks."""
        if self.options.verify and not current.in_elastic_job():
            raise ValueError(
                f"The backup cannot be resumed exactly, and nothing was changed. {reason} Resume "
                "with the same data, ranks and batch size until that pass has ended, or accept "
                "this with hvd.distribute(model, verify=False)."
            )
        if self.rank == 0:
            logger.warning("%s", reason)

    def average_moving_statistics(self) -> None:
        if not self.workers.is_alone and self.moving_statistics():
            counts = self.exchange("moving statistics", self.samples_since_averaging)
            sync.average(self.workers, self.inventory().of(Kind.WEIGHT), counts)
        self.samples_since_averaging = 0

    def settle(self, residuals: bool) -> Inventory:
        """Averages the state that differs by rank, so that any one rank's copy can be saved or
        sent."""
        self.workers.backend.settle()
        self.average_moving_statistics()
        inventory = self.inventory()
        sync.settle_windows(self.workers, inventory, self.root)
        if residuals:
            sync.settle_residuals(self.workers, inventory)
        return inventory

    def end_epoch(self) -> None:
        inventory = self.settle(residuals=False)
        self._undo_rounding(inventory)
        if self.processes:
            self.processes.finite_check.look_everywhere()
            self._require_equal_layers(inventory)

    def _undo_rounding(self, inventory: Inventory) -> None:
        """Makes nearly equal weights equal again, since GPUs may round the same update
        differently."""
        found = require_close(
            self.workers,
            self._replicated(self.model.trainable_weights, inventory),
            "These variables differ between ranks: {}. The step or a callback changes them on some "
            "ranks only, or by gradients that were not reduced. Change them alike on all ranks, "
            "or register them as local variables.",
        )
        if found:
            slots = sync.shared_variables(inventory.of(Kind.OPTIMIZER))
            assign_from(self.workers, [*found, *slots], self.root)

    def _require_equal_layers(self, inventory: Inventory) -> None:
        own = [v for v in layer_variables(self.model) if not has_aggregation(v)]
        require_close(
            self.workers,
            self._replicated(own, inventory) if self.options.verify else [],
            "Each rank has updated these non-trainable variables in its own way: {}. To combine "
            "them, pass aggregation='sum' or 'mean' to add_weight. One that is meant to differ "
            "needs optimizer.register_local_var.",
        )

    @staticmethod
    def _replicated(variables: Sequence[Variable], inventory: Inventory) -> list[Variable]:
        replicated = VariableSet(inventory.placed(Placement.REPLICATED).variables)
        return [variable for variable in variables if variable in replicated]
