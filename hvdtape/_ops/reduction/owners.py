"""Half an allreduce: each member gets the sums of the parts that it owns, and no others."""

from collections.abc import Sequence

import tensorflow as tf

from hvdtape._comm.ownership import Part, Wholes
from hvdtape._comm.payloads import Terms
from hvdtape._comm.pending import Pending
from hvdtape._comm.wire import Wire
from hvdtape._ops.codecs.codec import Codec
from hvdtape._ops.reduction.dense import fitting
from hvdtape._ops.reduction.packing import cast
from hvdtape._ops.reduction.pipeline import Transfer


def to_owners(
    wire: Wire, codec: Codec, parts: Sequence[Part], wholes: Wholes, terms: Terms
) -> Transfer[list[tf.Tensor]]:
    """Returns a transfer whose result has a vector for each of this member's parts."""
    dtype = next(iter(wholes.values())).dtype
    codec, layout = fitting(codec, dtype)

    def start() -> Pending[list[tf.Tensor]]:
        wide = {number: cast(tensor, layout.dtype) for number, tensor in wholes.items()}
        sums = wire.reduce_to_owners(codec, layout, parts, wide, terms)
        return sums.then(lambda totals: [cast(total, dtype) for total in totals])

    size_bytes = sum(part.size for part in parts) * layout.dtype.size
    return Transfer(start, list(wholes.values()), size_bytes)
