"""Has the reducer give each rank only its parts of the dense gradients."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

import tensorflow as tf

from hvdtape._comm.ownership import Part
from hvdtape._comm.payloads import BucketLayout, Terms
from hvdtape._comm.pending import Pending
from hvdtape._comm.wire import Wire
from hvdtape._compat.ops import Sum
from hvdtape._compat.types import Variable
from hvdtape._compat.variables import identity
from hvdtape._ops.codecs.codec import Codec, Gradients, MakeCall, Move
from hvdtape._ops.reduction.owners import to_owners
from hvdtape._ops.reduction.pipeline import Transfer, run_in_waves
from hvdtape._ops.reduction.plan import DEFAULT_BUCKET_BYTES
from hvdtape._training.sharded.plan import Round


@dataclasses.dataclass(unsafe_hash=True, repr=False)
class Scattering(Codec):
    """A codec for one step. The sums of a part's pieces come back joined, as the first's
    gradient."""

    codec: Codec
    rounds: Sequence[tuple[Round, Sequence[Variable]]] = dataclasses.field(compare=False)
    """Each round, with the variables that its numbers refer to."""

    keeps_state, can_be_joined = True, False

    def __post_init__(self) -> None:
        super().__init__(self.codec.name, self.codec.encoding)
        self.scattered: set[int] = set()
        """The identities of the variables that were scattered. Other gradients come back whole."""

    def with_state(
        self, variables: Mapping[int, Variable] | None, reduce: MakeCall
    ) -> list[tf.Tensor]:
        places = {identity(variable): place for place, variable in (variables or {}).items()}
        return reduce(self, functools.partial(self._send, places))

    def layout(self, dtype: tf.DType) -> BucketLayout | None:
        return self.codec.layout(dtype)

    def reduce(self, wire: Wire, values: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]:
        return self.codec.reduce(wire, values, terms)

    def move(self, wire: Wire, rows: tf.Tensor, send: Move) -> tf.Tensor:
        return self.codec.move(wire, rows, send)

    def _send(
        self, places: Mapping[int, int], wire: Wire, gradients: Gradients
    ) -> dict[int, tf.Tensor]:
        dense, firsts = gradients.dense, []
        transfers: list[Transfer[list[tf.Tensor]]] = []
        totals: dict[int, tf.Tensor] = {}
        self.scattered.clear()
        for found, variables in self.rounds:
            keys = {index: identity(variables[index]) for index in found.weights}
            present = {index: places[key] for index, key in keys.items() if key in places}
            parts = _only(found, present)
            if not (parts and wire.scatters_well(parts)):
                continue
            wholes = {index: dense[place] for index, place in present.items()}
            terms = Terms(Sum, gradients.weight, gradients.divisor, len(transfers))
            transfers.append(to_owners(wire, self.codec, parts, wholes, terms))
            firsts += [present[part.pieces[0].whole] for part in parts if part.owner == wire.rank]
            nothing = tf.zeros([0], next(iter(wholes.values())).dtype)
            totals |= dict.fromkeys(present.values(), nothing)
            self.scattered.update(keys[index] for index in present)
        sums = itertools.chain(*run_in_waves(wire, transfers, DEFAULT_BUCKET_BYTES))
        return totals | dict(zip(firsts, map(wire.confirm, sums), strict=True))


def _only(round_: Round, weights: Mapping[int, int]) -> list[Part]:
    chosen = ((part, tuple(p for p in part.pieces if p.whole in weights)) for part in round_.parts)
    return [part._replace(pieces=pieces) for part, pieces in chosen if pieces]
