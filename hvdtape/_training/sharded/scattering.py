"""Has the reducer give each rank only its parts of the dense gradients."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import tensorflow as tf

from hvdtape._base.types import Variable
from hvdtape._base.variables import identity
from hvdtape._codecs.codec import Codec, Gradients, Layout, Move, Payload, Reduce, Transfer
from hvdtape._communicator.wire import Wire
from hvdtape._reduction.pacing import WAVES_AHEAD, defer, deferrable_ops
from hvdtape._training.sharded.plan import Round
from hvdtape._training.sharded.transfers import scatter

_MOST_PROGRAMS = 8


@dataclasses.dataclass(unsafe_hash=True, repr=False)
class Scattering(Codec):
    """For one step. The sums of a part's pieces come back joined, as the gradient of the first."""

    codec: Codec
    rounds: Sequence[tuple[Round, Sequence[Variable]]] = dataclasses.field(compare=False)
    """Each with the variables that its numbers stand for."""

    keeps_state, can_be_joined = True, False

    def __post_init__(self) -> None:
        super().__init__(self.codec.name, self.codec.encoding)
        self.scattered: set[int] = set()
        """Those variables' identities. Any other's gradient comes back whole."""

    def with_state(
        self, variables: Mapping[int, Variable] | None, reduce: Reduce
    ) -> list[tf.Tensor]:
        places = {identity(variable): place for place, variable in (variables or {}).items()}
        return reduce(self, functools.partial(self._send, places))

    def layout(self, dtype: tf.DType) -> Layout | None:
        return self.codec.layout(dtype)

    def reduce(self, wire: Wire, payload: Payload) -> Transfer:
        return self.codec.reduce(wire, payload)

    def move(self, wire: Wire, rows: tf.Tensor, send: Move) -> tf.Tensor:
        return self.codec.move(wire, rows, send)

    def _send(
        self, places: Mapping[int, int], wire: Wire, gradients: Gradients
    ) -> dict[int, tf.Tensor]:
        dense = gradients.dense
        totals: dict[int, tf.Tensor] = {}
        producers = dict(zip(dense, deferrable_ops(list(dense.values())), strict=True))
        ends: list[list[tf.Tensor]] = []
        self.scattered.clear()
        with wire.sending_early():
            for whole_round, variables in self.rounds:
                keys = {index: identity(variables[index]) for index in whole_round.weights}
                present = {index: places[key] for index, key in keys.items() if key in places}
                round_ = _only(whole_round, present)
                if not present or not (wire.locality.is_one_host or round_.is_even(wire.size)):
                    continue
                if len(ends) >= WAVES_AHEAD and wire.locality.is_one_host:
                    for end in ends[-WAVES_AHEAD]:
                        defer([producers[place] for place in present.values()], until=end)
                tensors = {index: dense[place] for index, place in present.items()}
                sums = scatter(wire, self.codec, round_, tensors, gradients, len(ends))
                ends.append(sums[:1])
                nothing = tf.zeros([0], dense[next(iter(present.values()))].dtype)
                totals |= dict.fromkeys(present.values(), nothing)
                own = (part for part in round_.parts if part.owner == wire.engine.rank)
                totals |= {present[p.pieces[0].weight]: s for p, s in zip(own, sums, strict=True)}
                self.scattered.update(keys[index] for index in present)
                is_due = len(ends) % -(-len(self.rounds) // _MOST_PROGRAMS) == 0
                if is_due and len(self.rounds) > 1 and not wire.locality.is_one_host:
                    wire.cut()
        return {p: wire.confirm(t) if t.shape[0] else t for p, t in totals.items()}


def _only(round_: Round, weights: Mapping[int, int]) -> Round:
    chosen = ((part, tuple(p for p in part.pieces if p.weight in weights)) for part in round_.parts)
    return Round(tuple(part._replace(pieces=pieces) for part, pieces in chosen if pieces))
