"""The choices that shape a reduction, checked once."""

import dataclasses

from hvdtape._compat.numbers import switch, whole_number
from hvdtape._compat.ops import Adasum, Average, ReduceOp, Sum, parse_op
from hvdtape._ops.codecs import Compression, CompressionLike, parse_compression
from hvdtape._ops.codecs.codec import Codec
from hvdtape._ops.reduction.plan import DEFAULT_BUCKET_BYTES


@dataclasses.dataclass(frozen=True)
class ReduceOptions:
    op: ReduceOp | None = None
    """None averages across processes and sums across replicas, as Keras scales the loss."""
    codec: Codec = Compression.none
    sparse_as_dense: bool = False
    bucket_bytes: int = DEFAULT_BUCKET_BYTES
    extra_settings: tuple[tuple[str, str], ...] = ()
    """Further settings that the ranks must agree on."""
    given_name: str | None = None
    horovod_style: bool = False
    """Whether the call comes from Horovod's modules, and so raises Horovod's kinds of error."""
    shards_state: bool = False
    """Whether the sums go to an optimizer whose state is sharded."""

    def settings(self) -> tuple[tuple[str, str], ...]:
        return (
            ("op", (self.op or Average).value),
            ("compression", repr(self.codec)),
            ("bucket_bytes", str(self.bucket_bytes)),
            *self.extra_settings,
        )


def gradient_options(
    op: str | None, compression: CompressionLike, sparse_as_dense: bool, bucket_bytes: int | None
) -> ReduceOptions:
    parsed = None if op is None else parse_op(op, (Sum, Average, Adasum))
    return ReduceOptions(
        parsed,
        parse_compression(compression),
        switch("sparse_as_dense", sparse_as_dense) or parsed is Adasum,
        DEFAULT_BUCKET_BYTES
        if bucket_bytes is None
        else whole_number("bucket_bytes", bucket_bytes),
    )
