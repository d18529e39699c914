"""The step of a hooked optimizer whose state is sharded, from the reduced gradients on."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

import keras
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._comm.ownership import Part, Piece
from hvdtape._comm.route import Route
from hvdtape._compat import keras_compat, private
from hvdtape._compat.keras_compat import leaves
from hvdtape._compat.ops import Adasum, Sum
from hvdtape._compat.types import Gradient, Variable
from hvdtape._compat.variables import VariableSet, as_rows, identity, is_overwritten, label, unwrap
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.reducer import reduce_tensors, scale
from hvdtape._training.accumulate import keras_steps
from hvdtape._training.optimizers import (
    are_finite,
    clipping_factor,
    has_own_apply,
    loss_scale,
    scales_loss,
    square_of,
)
from hvdtape._training.sharded.abilities import require_separable
from hvdtape._training.sharded.scattering import Scattering
from hvdtape._training.sharded.shards import Shards
from hvdtape._training.sharded.whole_state import Whole

Apply = Callable[[list[Gradient], list[Variable]], None]


class Sharding:
    def __init__(
        self, optimizer: keras.Optimizer, local: VariableSet, find_route: Callable[[], Route]
    ) -> None:
        """`local` is the set of local variables, which may still grow until the optimizer is
        built."""
        self._optimizer, self._local, self._find_route = optimizer, local, find_route
        workers = find_route().workers
        self._rank, self._size = workers.rank, workers.size
        self._shards: dict[int, Shards] = {}
        steps = {leaf.gradient_accumulation_steps for leaf in leaves(optimizer)}
        if keras_steps(optimizer) == 1 and steps != {None}:
            raise ValueError(
                "shard_optimizer_state needs the same gradient_accumulation_steps in all of the "
                "optimizers that this one holds."
            )
        for leaf in leaves(optimizer):
            require_separable(leaf)
        if any(map(has_own_apply, [optimizer, *leaves(optimizer)])):
            raise ValueError(
                "shard_optimizer_state cannot call your own `apply` or `apply_gradients`, since no "
                "rank has whole gradients. Leave one of the two out."
            )
        self._inner = optimizer.inner_optimizer if scales_loss(optimizer) else optimizer
        for leaf in leaves(optimizer):
            self._take_over(leaf)

    @property
    def wholes(self) -> list[Whole]:
        return [whole for shards in self._shards.values() for whole in shards.wholes]

    def stock_places(self, leaf: keras.Optimizer) -> Sequence[tuple[int, Variable]] | None:
        """Returns the variables that are not sharded, each with its index in stock Keras's list."""
        if id(leaf) not in self._shards:
            return None
        listed = enumerate(self._shards[id(leaf)].view.variables)
        return [(place, v.kept) for place, v in listed if v.kept is not None]

    def scattering(self, options: ReduceOptions) -> Scattering | None:
        """Returns the codec that scatters the sums, or None if each rank needs them all, as in
        Adasum."""
        if options.op is Adasum or not options.codec.reduces_to_owners:
            return None
        rounds = [(found, s.weights) for s in self._shards.values() for found in s.rounds]
        return Scattering(options.codec, rounds)

    def require_known(self, variables: Sequence[Variable]) -> None:
        """Refuses variables that the sharding does not cover, before a step sends anything."""
        self._processes()
        known = VariableSet(w for shards in self._shards.values() for w in shards.weights)
        unsharded = VariableSet(w for shards in self._shards.values() for w in shards.unsharded)
        for variable in variables:
            if variable not in known:
                raise ValueError(
                    f"The optimizer was not built for {label(variable)!r}. Call optimizer.build "
                    "with all the variables that it will update."
                )
            if variable in self._local and variable not in unsharded:
                raise ValueError(
                    f"{label(variable)!r} is local, but its state has been sharded. Call "
                    "register_local_var before the optimizer is built."
                )

    def update(
        self,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
        codec: Scattering | None,
        run: Callable[[Apply, list[Gradient], list[Variable]], None],
    ) -> None:
        """Updates this rank's parts, and gathers the weights. `run` is the hook's way into Keras:
        it calls its first argument with the other two."""
        given = {identity(v): g for g, v in zip(gradients, variables, strict=True) if g is not None}
        if not given:
            raise ValueError("No gradients provided for any variable.")
        scattered = codec.scattered if codec else set()
        updates = [_LeafUpdate(shards, given, scattered) for shards in self._shards.values()]
        updates = [found for found in updates if found.is_needed]
        overflows = self._agree(updates)
        parts, part_gradients = [], []
        for found in updates:
            spare = tf.zeros([1], unwrap(found.shards.spare).dtype)
            if overflows is not None:
                spare = tf.where(overflows, tf.cast(float("nan"), spare.dtype), spare)
            parts += [found.shards.spare, *found.variables]
            part_gradients += [spare, *found.gradients]

        def finish(weight: Variable, values: tf.Tensor) -> tf.Tensor:
            if identity(weight) not in given or getattr(weight, "constraint", None) is None:
                return values
            constrained = tf.cast(weight.constraint(values), values.dtype)
            return constrained if overflows is None else tf.where(overflows, values, constrained)

        with contextlib.ExitStack() as stack:
            for found in updates:
                stack.enter_context(found.shards.updating(found.missing))
                if found.clips:
                    entry = "Optimizer._clip_gradients"
                    stack.enter_context(private.replacing(found.shards.leaf, entry, list))
            run(functools.partial(self._apply, updates), part_gradients, parts)
        for found in updates:
            found.shards.share(self._processes(), finish)

    @contextlib.contextmanager
    def editing(self, changes: bool = True) -> Iterator[None]:
        """Lets Keras act on the parts as it would on the weights. If that `changes` them, all ranks
        must enter, since the weights are gathered afterwards."""
        with contextlib.ExitStack() as stack:
            for shards in self._shards.values():
                stack.enter_context(shards.updating({}))
            yield
        for shards in self._shards.values() if changes else ():
            shards.share(self._processes(), lambda _, values: values)

    def _processes(self) -> Communicator:
        workers = self._find_route().workers
        if (workers.rank, workers.size) != (self._rank, self._size):
            raise RuntimeError(
                f"This optimizer's state was sharded among {self._size} ranks, which are not "
                "those of the job now. Save it in hvd.gathered_state before hvd.shutdown()."
            )
        return workers

    def _agree(self, updates: Sequence["_LeafUpdate"]) -> tf.Tensor | None:
        """Clips by the norms of the whole gradients, and returns whether any rank has an
        overflow."""
        factor, clipping = loss_scale(self._optimizer), [u for u in updates if u.clips]
        sums = [found.squares(factor, self._local) for found in clipping]
        if scales_loss(self._optimizer):
            finite = are_finite(g for found in updates for g in found.gradients)
            sums.append(tf.where(finite, 0.0, 1.0))
        totals = reduce_tensors(Route(workers=self._processes()), sums, ReduceOptions(Sum))
        for found, total in zip(clipping, totals, strict=False):
            found.clip(total, factor)
        return tf.greater(totals[-1], 0) if scales_loss(self._optimizer) else None

    def _apply(
        self, updates: Sequence["_LeafUpdate"], gradients: list[Gradient], parts: list[Variable]
    ) -> None:
        """Applies the parts' gradients. A wrapper of several optimizers would dispatch by the
        model's variables, so each inner one is called directly."""
        inner = self._inner

        def apply_each(grads: list[Gradient], trainable_variables: list[Variable]) -> None:
            start = 0
            for found in updates:
                end = start + 1 + len(found.variables)
                found.shards.leaf.apply(grads[start:end], trainable_variables[start:end])
                start = end
            keras_compat.call_counter(inner).assign_add(1)

        if inner in leaves(inner):
            type(self._optimizer).apply(self._optimizer, gradients, parts)
        elif inner is self._optimizer:
            apply_each(gradients, parts)
        else:
            with private.replacing(inner, "Optimizer.apply", apply_each):
                type(self._optimizer).apply(self._optimizer, gradients, parts)

    def _take_over(self, leaf: keras.Optimizer) -> None:
        finalize = leaf.finalize_variable_values

        def build(variables: Sequence[Variable]) -> None:
            if id(leaf) not in self._shards:
                with tf.init_scope():
                    shards = Shards(leaf, variables, self._local, self._processes)
                self._shards[id(leaf)] = shards
                keras_compat.show_variables_of(leaf, shards.view)
                keras_compat.checkpoint_as(leaf, shards.view)

        def finalize_parts(var_list: Sequence[Variable]) -> None:
            if leaf.use_ema:
                with self.editing():
                    finalize(keras_compat.built_variables(leaf))

        def refuse_checkpoint(*args: object, **kwargs: object) -> NoReturn:
            raise RuntimeError(
                "With shard_optimizer_state=True, build the optimizer before it meets a checkpoint."
            )

        private.replace(leaf, "Optimizer.build", build)
        private.replace(leaf, "Optimizer.finalize_variable_values", finalize_parts)
        private.replace(leaf, "Optimizer._trackable_children", refuse_checkpoint)
        if leaf.built:
            weights, whole = keras_compat.built_variables(leaf), leaf.variables
            keras_compat.unbuild(leaf)
            with keras.name_scope(leaf.name, caller=leaf):
                build(weights)
            for view in self._shards[id(leaf)].view.variables:
                view.assign(whole.pop(0).numpy())


class _LeafUpdate:
    """The gradients of one optimizer's parts on this rank."""

    def __init__(self, shards: Shards, given: Mapping[int, Gradient], scattered: set[int]) -> None:
        self.shards, leaf = shards, shards.leaf
        self.is_needed = any(identity(weight) in given for weight in shards.weights)
        self.clips = (leaf.clipnorm or leaf.global_clipnorm or 0) > 0
        self.variables = [weight for weight in shards.unsharded if identity(weight) in given]
        self.gradients = [given[identity(weight)] for weight in self.variables]
        self.missing: dict[Part, Sequence[Piece]] = {}
        self._parts: list[Part | None] = [None] * len(self.variables)
        for part, variable in shards.parts.items():
            gradient, missing = shards.gradient_of(part, given, scattered)
            if gradient is not None:
                self.variables.append(variable)
                self.gradients.append(gradient)
                self._parts.append(part)
                self.missing |= {part: missing} if missing else {}

    def squares(self, factor: tf.Tensor | None, local: VariableSet) -> tf.Tensor:
        """Returns this rank's contribution to each weight's squared norm, or to the global one."""
        terms = [tf.constant(0.0)] * (len(self.shards.weights) if self._each else 1)
        for gradient, variable, part in zip(
            self.gradients, self.variables, self._parts, strict=True
        ):
            if as_rows(variable) is not None:
                terms[self._norm_of(variable)] += square_of(gradient, factor)
            elif self._each:
                for piece, values in zip(*self._in_pieces(gradient, part), strict=True):
                    terms[piece.whole] = square_of(values, factor)
            elif part or (variable in local and not is_overwritten(variable)):
                terms[0] += square_of(gradient, factor)
        return tf.stack(terms)

    def clip(self, squares: tf.Tensor, factor: tf.Tensor | None) -> None:
        factors = clipping_factor(self.shards.leaf, squares)
        for place, (gradient, part) in enumerate(zip(self.gradients, self._parts, strict=True)):
            if is_overwritten(self.variables[place]):
                continue
            if not self._each or as_rows(self.variables[place]) is not None:
                norm = self._norm_of(self.variables[place])
                self.gradients[place] = scale(gradient, factors[norm])
            elif part is None:
                own = clipping_factor(self.shards.leaf, square_of(gradient, factor))
                self.gradients[place] = scale(gradient, own)
            else:
                pairs = zip(*self._in_pieces(gradient, part), strict=True)
                scaled = [scale(values, factors[piece.whole]) for piece, values in pairs]
                self.gradients[place] = scaled[0] if len(scaled) == 1 else tf.concat(scaled, 0)

    def _norm_of(self, weight: Variable) -> int:
        """Returns the index of the norm by which a whole weight's gradient is clipped."""
        return list(map(identity, self.shards.weights)).index(identity(weight)) if self._each else 0

    @property
    def _each(self) -> bool:
        return bool(self.shards.leaf.clipnorm)

    @staticmethod
    def _in_pieces(gradient: Gradient, part: Part | None) -> tuple[Sequence[Piece], list[Gradient]]:
        if part is None or len(part.pieces) == 1:
            return (part.pieces, [gradient]) if part else ((), [])
        return part.pieces, tf.split(gradient, [piece.size for piece in part.pieces])
