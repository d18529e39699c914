"""Lists every piece of a job's training state, with a stable key and the way that ranks hold it.

Broadcasts, checks, backups and elastic changes all read this list. A key says where a piece stands
in its model, never what it is called, so it also fits a model that is made anew.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import keras

from hvdtape._compat import keras_compat
from hvdtape._compat.keras_compat import leaves
from hvdtape._compat.ops import Average, Max, ReduceOp
from hvdtape._compat.types import Nest, Variable
from hvdtape._compat.variables import VariableSet, as_rows, identity, is_overwritten, is_seed
from hvdtape._ops.codecs.state import RESIDUAL, named_parts
from hvdtape._training.accumulate import Window
from hvdtape._training.hook import hook_of, sharding_of
from hvdtape._training.optimizers import own_variables, slots_of
from hvdtape._training.sharded.whole_state import Whole, wholes_of


class Placement(enum.Enum):
    REPLICATED = "the same on all ranks"
    AVERAGED = "each rank's own, but only their mean matters"
    PER_RANK = "each rank's own, which a new rank can do without"
    LOCAL = "a part of the model that no other rank has"
    SHARDED = "a part of a table or of the optimizer's state, which files hold whole"


SHARED = (Placement.REPLICATED, Placement.AVERAGED)
"""The placements for which one rank's copy will do for all, once `AVERAGED` ones are averaged."""
OWN = (Placement.PER_RANK, Placement.LOCAL)


class Kind(enum.Enum):
    """The kind of an entry. Its value is the first word of the entry's key."""

    WEIGHT = "weight"
    SEED = "seed"
    RATE = "rate"
    OPTIMIZER = "optimizer"
    WINDOW = "window"
    CODEC = "codec"
    METRIC = "metric"
    CALLBACK = "callback"
    DATA = "data"

    @classmethod
    def of_key(cls, key: str) -> "Kind":
        return cls(key.partition(".")[0])


class Stateful(Protocol):
    """An object with state outside variables. Neither side may change a value after handing it
    over."""

    def get_training_state(self) -> Nest: ...

    def set_training_state(self, state: Nest) -> None: ...


class Entry(NamedTuple):
    key: str
    placement: Placement
    holder: Variable | Stateful
    op: ReduceOp = Average
    """The reduction that makes it equal on all ranks, if it is `AVERAGED`."""

    @property
    def kind(self) -> Kind:
        return Kind.of_key(self.key)


@dataclasses.dataclass(frozen=True)
class Inventory:
    """The state that exists at one moment. A first step adds more, such as an optimizer's slots."""

    entries: Sequence[Entry]
    weights: Sequence[Variable]
    """The model's variables. The keys of weights and codecs hold indices into this list."""
    windows: dict[str, Window]
    """The accumulation windows, by the prefix of their entries' keys."""
    wholes: Sequence[Whole]
    """What the `SHARDED` entries are parts of."""

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def where(self, chosen: Callable[[Entry], object]) -> "Inventory":
        return dataclasses.replace(self, entries=list(filter(chosen, self.entries)))

    def of(self, *kinds: Kind) -> "Inventory":
        return self.where(lambda entry: entry.kind in kinds)

    def without(self, *kinds: Kind) -> "Inventory":
        return self.where(lambda entry: entry.kind not in kinds)

    def placed(self, *placements: Placement) -> "Inventory":
        return self.where(lambda entry: entry.placement in placements)

    @property
    def variables(self) -> list[Variable]:
        return [entry.holder for entry in self.without(Kind.CALLBACK)]


def take_inventory(
    variables: Sequence[Variable],
    optimizers: Sequence[keras.Optimizer] = (),
    *,
    local: Iterable[Variable] = (),
    averaged: Iterable[Variable] = (),
    metrics: Sequence[keras.Metric] = (),
    others: Sequence[Entry] = (),
    callbacks: Sequence[Entry] = (),
) -> Inventory:
    """Lists the state. `local` names local variables beyond those that the optimizers know of."""
    hooks = {place: hook for place, hook in enumerate(map(hook_of, optimizers)) if hook}
    own = VariableSet([*local, *(v for hook in hooks.values() for v in hook.local_variables)])
    slots = VariableSet(v for optimizer in optimizers for v in slots_of(optimizer, own))
    statistics = VariableSet(averaged)
    entries: dict[int, Entry] = {}

    def add(key: str, variable: Variable, placement: Placement, op: ReduceOp = Average) -> None:
        """Adds an entry, unless the variable already has one."""
        placement = Placement.LOCAL if variable in own or variable in slots else placement
        placement = placement if as_rows(variable) is None else Placement.SHARDED
        entries.setdefault(identity(variable), Entry(key, placement, variable, op))

    windows = {f"window.{place}.": hook.window for place, hook in hooks.items() if hook.window}
    for start, window in windows.items():
        add(f"{start}weight_sum", window.weight_sum, Placement.AVERAGED)
        for counter in window.own_counters:
            add(f"{start}steps", counter, Placement.REPLICATED)
        for place, variable in enumerate(window.variables):
            placement = Placement.LOCAL if variable in own else Placement.AVERAGED
            op = Max if is_overwritten(variable) else Average
            add(f"{start}{place}", window.sums[identity(variable)], placement, op)
    for place, rate in enumerate(rate_variables(optimizers)):
        add(f"rate.{place}", rate, Placement.REPLICATED)
    for number, optimizer in enumerate(optimizers):
        for inner, part in [*enumerate(leaves(optimizer)), ("outer", optimizer)]:
            sharding, start = sharding_of(optimizer), f"optimizer.{number}.{inner}"
            whole = sharding.stock_places(part) if sharding else None
            for place, variable in whole or enumerate(own_variables(part)):
                add(f"{start}.{place}", variable, Placement.REPLICATED)
            for place, variable in enumerate(own_variables(part) if whole else ()):
                add(f"{start}.part{place}", variable, Placement.SHARDED)
    for place, seed in enumerate(filter(is_seed, variables)):
        add(f"seed.{place}", seed, Placement.PER_RANK)
    for place, variable in enumerate(variables):
        placement = Placement.AVERAGED if variable in statistics else Placement.REPLICATED
        add(f"weight.{place}", variable, placement)
    for key, part in named_parts(variables).items():
        add(key, part, Placement.AVERAGED if key.endswith(RESIDUAL) else Placement.REPLICATED)
    for number, metric in enumerate(metrics):
        for place, variable in enumerate(metric.variables):
            add(f"metric.{number}.{place}", variable, Placement.PER_RANK)
    rows = wholes_of(entry.holder for entry in entries.values())
    if own or rows:  # A callback may keep a copy of the weights.
        callbacks = [entry._replace(placement=Placement.PER_RANK) for entry in callbacks]
    wholes = [w for hook in hooks.values() if hook.sharding for w in hook.sharding.wholes]
    return Inventory([*entries.values(), *others, *callbacks], variables, windows, wholes + rows)


def rate_variables(optimizers: Iterable[keras.Optimizer]) -> list[keras.Variable]:
    found = (leaf for optimizer in optimizers for leaf in leaves(optimizer))
    return [v for v in map(keras_compat.learning_rate_variable, found) if v is not None]
