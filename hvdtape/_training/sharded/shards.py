"""Builds one optimizer for this rank's parts, and moves values between them and the weights."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm.calls import Call, digest_of
from hvdtape._comm.communicator import Communicator, Tensors
from hvdtape._comm.ownership import Part, Piece, join, values_of
from hvdtape._comm.wire import Wire
from hvdtape._compat import keras_compat, private
from hvdtape._compat.placement import HOST
from hvdtape._compat.types import Gradient, Variable
from hvdtape._compat.variables import VariableSet, as_rows, identity, is_overwritten, unwrap
from hvdtape._ops.collectives.tensors import allgather
from hvdtape._training.optimizers import owners_of
from hvdtape._training.sharded.abilities import updates_by_element
from hvdtape._training.sharded.plan import VariableSpec, plan_rounds
from hvdtape._training.sharded.stock_view import ViewVariable, stock_view
from hvdtape._training.sharded.whole_state import Span, Whole, whole_of

_AVERAGES = "Optimizer._model_variables_moving_average"


class Shards:
    def __init__(
        self,
        leaf: keras.Optimizer,
        weights: Sequence[Variable],
        local: VariableSet,
        find_processes: Callable[[], Communicator],
    ) -> None:
        """`leaf` is an optimizer that is not built yet, and wraps no other."""
        self.find_processes, rank, size = (
            find_processes,
            find_processes().rank,
            find_processes().size,
        )
        self.leaf, self.weights, self.rank = leaf, list(weights), rank
        self.view = view = stock_view(leaf, weights)
        self._view_states = _states(view)
        described = [
            VariableSpec(
                0 if _is_own(weight, local) else int(np.prod(weight.shape)),
                unwrap(weight).dtype.name,
                sum(int(np.prod(state.shape)) for state in self._view_states[identity(weight)]),
                keras_compat.decays(view, weight) if updates_by_element(leaf, weight) else None,
            )
            for weight in weights
        ]
        self.rounds = plan_rounds(described, size)
        self._digest = str(digest_of(described))
        self.unsharded = [w for w, found in zip(weights, described, strict=True) if not found.size]
        """The variables of which every rank updates its own."""
        own = (
            part for found in reversed(self.rounds) for part in found.parts if part.owner == rank
        )
        self.parts = {part: self._variable_for(part) for part in own}
        """The variable of each part that this rank owns, in the reverse order of the rounds."""
        # A rank may own none of a step's gradients. This dummy makes Keras count or skip that step
        # too.
        self.spare = _flat_variable(tf.zeros([1], unwrap(weights[0]).dtype), "spare")
        self._build()
        self.states = _states(leaf)
        """The optimizer's slots, by the identity of the variable that they belong to."""
        self.wholes: list[Whole] = []
        """The slots that are sharded. This rank may hold a part of each, or nothing."""
        self._connect_view()
        self._averages = private.get(leaf, _AVERAGES)
        if self._averages is not None:
            vars(leaf)[_AVERAGES.partition(".")[2]] = _Withheld()

    def gradient_of(
        self, part: Part, gradients: Mapping[int, Gradient], scattered: set[int]
    ) -> tuple[Gradient, list[Piece]]:
        """Returns a part's gradient, and its pieces that have none. `gradients` is keyed by
        identity."""
        keys = [identity(self.weights[piece.whole]) for piece in part.pieces]
        missing = [
            p for p, key in zip(part.pieces, keys, strict=True) if gradients.get(key) is None
        ]
        if len(missing) == len(keys):
            return None, missing
        if not part.is_flat:
            whole, shape = gradients[keys[0]], self.parts[part].shape
            return tf.reshape(whole, shape) if keys[0] in scattered else whole, missing
        arrived = {p: key for p, key in zip(part.pieces, keys, strict=True) if key in scattered}
        if len(arrived) == len(keys):
            return gradients[keys[0]], missing
        values = {piece: tf.zeros([piece.size], self.parts[part].dtype) for piece in missing}
        if arrived:
            sums = tf.split(gradients[next(iter(arrived.values()))], [p.size for p in arrived])
            values.update(zip(arrived, sums, strict=True))
        pairs = zip(part.pieces, keys, strict=True)
        return join(
            [values[p] if p in values else _slice(p, gradients[k]) for p, k in pairs]
        ), missing

    @contextlib.contextmanager
    def updating(self, missing: Mapping[Part, Sequence[Piece]]) -> Iterator[None]:
        """Lets Keras update the parts. The `missing` pieces keep their values and their slots."""
        for part, variable in self.parts.items():
            if part.is_flat:
                unwrap(variable).assign(self._values_of(part), read_value=False)
        kept = [
            (unwrap(variable), tf.convert_to_tensor(variable), part, pieces)
            for part, pieces in missing.items()
            for variable in (self.parts[part], *self.states[identity(self.parts[part])])
        ]
        stock = private.get(self.leaf, "Optimizer._backend_update_step")

        def update_step(*args: object, **kwargs: object) -> None:
            stock(*args, **kwargs)
            for variable, before, part, pieces in kept:
                flags = tf.repeat([p in pieces for p in part.pieces], [p.size for p in part.pieces])
                variable.assign(tf.where(flags, before, variable))

        with contextlib.ExitStack() as stack:
            stack.enter_context(
                private.replacing(self.leaf, "Optimizer._backend_update_step", update_step)
            )
            if self._averages is not None:
                name = _AVERAGES.partition(".")[2]
                stack.callback(vars(self.leaf).update, {name: vars(self.leaf)[name]})
                vars(self.leaf)[name] = self._averages
            yield

    def share(
        self, processes: Communicator, finish: Callable[[Variable, tf.Tensor], tf.Tensor]
    ) -> None:
        """Gathers the updated parts into the weights on all ranks. `finish` may change the values
        of each weight that was updated in pieces, before they are assigned."""
        own = [[p for p in found.parts if p.owner == self.rank] for found in self.rounds]

        def send(wire: Wire, inputs: Tensors) -> Tensors:
            take = iter(inputs).__next__
            for found, parts in zip(self.rounds, own, strict=True):
                dtype = unwrap(self.weights[found.weights[0]]).dtype
                in_pieces = {p.whole for s in found.parts if s.is_flat for p in s.pieces}
                shared = wire.share(found.parts, [take() for _ in parts], dtype)
                for index, vector in shared.done().items():
                    weight = self.weights[index]
                    values = vector if len(weight.shape) == 1 else tf.reshape(vector, weight.shape)
                    values = finish(weight, values) if index in in_pieces else values
                    unwrap(weight).assign(values, read_value=False)
            return []

        inputs = [tf.convert_to_tensor(self.parts[part]) for parts in own for part in parts]
        call = Call("the updated weights", (("plan", self._digest),), is_static=True)
        processes.run(call, send, inputs)

    def holder_of(self, index: int, place: int) -> tuple[Variable, slice | None] | None:
        """Returns the variable on this rank, if any, that holds some of a weight's slot, and its
        stretch of that. The stretch is None if it holds the whole slot, and nothing else."""
        if index not in self.own_pieces:
            return None
        part, piece, offset = self.own_pieces[index]
        state = self.states[identity(self.parts[part])][place]
        return state, slice(offset, offset + piece.size) if part.is_flat else None

    @functools.cached_property
    def own_pieces(self) -> dict[int, tuple[Part, Piece, int]]:
        found = {}
        for part in self.parts:
            offset = 0
            for piece in part.pieces:
                found[piece.whole], offset = (part, piece, offset), offset + piece.size
        return found

    def _values_of(self, part: Part) -> tf.Tensor:
        wholes = (tf.convert_to_tensor(unwrap(self.weights[p.whole])) for p in part.pieces)
        return join(list(map(values_of, part.pieces, wholes)))

    def _variable_for(self, part: Part) -> Variable:
        first = self.weights[part.pieces[0].whole]
        if not part.is_flat:
            return first
        # With this name, a pattern that excludes from weight decay matches only if it matches all
        # pieces.
        name = first.name.rpartition("/")[2].replace(":", "_")
        with tf.device(unwrap(first).device):
            variable = _flat_variable(self._values_of(part), name)
        if not keras_compat.decays(self.view, first):
            keras_compat.exclude_from_decay(self.leaf, variable)
        return variable

    def _build(self) -> None:
        """Builds the optimizer for the parts. Accumulators stay whole, so a window needs no message
        before its end."""
        leaf, steps = self.leaf, self.leaf.gradient_accumulation_steps
        leaf.gradient_accumulation_steps = None
        type(leaf).build(leaf, [self.spare, *self.unsharded, *self.parts.values()])
        leaf.gradient_accumulation_steps, leaf.built = steps, True
        if steps:
            keras_compat.add_accumulators(leaf, self.weights)
        keras_compat.set_optimized_variables(leaf, self.weights)

    def _connect_view(self) -> None:
        view, leaf, unsharded = self.view, self.leaf, VariableSet(self.unsharded)
        pairs = list(zip(_sums(view), _sums(leaf), strict=True))
        for index, weight in enumerate(self.weights):
            wholes = self._view_states[identity(weight)]
            if weight in unsharded:
                pairs += zip(wholes, self.states[identity(weight)], strict=True)
            else:
                for place, slot in enumerate(wholes):
                    slot.hvdtape_whole = _WholeSlot(self, slot, index, place)
                    self.wholes.append(slot.hvdtape_whole)
        others = self._view_states[None], self.states[None]
        if len(others[0]) != len(others[1]) or any(len(whole.shape) for whole in others[0]):
            raise ValueError(
                f"shard_optimizer_state cannot tell which state of {type(leaf).__name__} belongs "
                "to which variable. Make it with add_variable_from_reference, and keep it in "
                "lists that have one entry for each variable."
            )
        for whole, own in [*pairs, *zip(*others, strict=True)]:
            whole.kept, whole.hvdtape_whole = own, whole_of(own)


class _WholeSlot(Whole):
    remedy = (
        "This rank holds only a part of the optimizer's state, because of "
        "shard_optimizer_state=True. To read or save it, have all ranks enter `with "
        "hvd.gathered_state(optimizer):`. To reset a variable, assign it "
        "keras.ops.zeros(variable.shape) on every rank."
    )

    def __init__(self, shards: Shards, slot: ViewVariable, index: int, place: int) -> None:
        """`index` is that of the slot's weight, and `place` its own among that weight's slots."""
        super().__init__(slot.shape, slot.dtype)
        self._shards, self._index, self._place = shards, index, place

    @property
    def processes(self) -> Communicator:
        return self._shards.find_processes()

    def gather(self, span: Span) -> np.ndarray:
        with tf.device(HOST):
            own = tf.zeros([0], self.dtype)
            if holder := self._shards.holder_of(self._index, self._place):
                own = tf.reshape(holder[0], [-1])[holder[1] or slice(None)]
            (vector,), _ = allgather(self.processes, [tf.identity(own)])
        return np.asarray(vector).reshape(self.shape)

    def take_own(self, span: Span, values: np.ndarray) -> None:
        state, stretch = self._shards.holder_of(self._index, self._place) or (None, None)
        if stretch:
            piece = self._shards.own_pieces[self._index][1]
            unwrap(state)[stretch].assign(values.reshape(-1)[piece.start :][: piece.size])
        elif state is not None:
            state.assign(values)


class _Withheld:
    def __iter__(self) -> Iterator[Variable]:
        raise RuntimeError(
            "With shard_optimizer_state=True, no rank has all the moving averages. Use "
            "finalize_variable_values, or give SwapEMAWeights to the fit of a model that "
            "hvd.distribute has prepared, on every rank."
        )


def _is_own(weight: Variable, local: VariableSet) -> bool:
    return weight in local or is_overwritten(weight) or as_rows(weight) is not None


def _flat_variable(values: tf.Tensor, name: str) -> Variable:
    return keras.Variable(values, dtype=values.dtype.name, name=name)


def _sums(optimizer: keras.Optimizer) -> list[Variable]:
    return keras_compat.accumulators(optimizer) if optimizer.gradient_accumulation_steps else []


def _states(optimizer: keras.Optimizer) -> dict[int | None, list[Variable]]:
    """Groups the optimizer's slots by the identity of their variable. Counters come under None."""
    owners, sums = owners_of(optimizer), set(map(id, _sums(optimizer)))
    found = collections.defaultdict(list)
    for state in optimizer.variables:
        if id(state) not in sums:
            found[owners.get(id(state))].append(state)
    return found


def _slice(piece: Piece, whole: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    """Returns a piece of a gradient. Of a sparse one, only the rows that it touches are made
    dense."""
    if not isinstance(whole, tf.IndexedSlices):
        return values_of(piece, whole)
    width = whole.values.shape[1:].num_elements()
    first, rows = piece.start // width, -(-(piece.start % width + piece.size) // width)
    places = tf.where(whole.indices < first + rows, whole.indices - first, -1)
    # Rows with a negative index are dropped.
    dense = tf.math.unsorted_segment_sum(whole.values, places, rows)
    return values_of(piece._replace(start=piece.start % width), dense)
