"""The choices that shape a reduction, checked once."""

import dataclasses
import numbers
from collections.abc import Mapping

from hvdtape._codecs import Compression, CompressionLike, parse_compression
from hvdtape._codecs.codec import Codec
from hvdtape._ops import Average, ReduceOp, Sum, parse_op
from hvdtape._reduction.plan import DEFAULT_BUCKET_BYTES

# These tune Horovod and do not change results.
_IGNORED = (
    "device_dense",
    "device_sparse",
    "gradient_predivide_factor",
    "groups",
    "ignore_name_scope",
    "name",
    "num_groups",
    "use_locking",
)


@dataclasses.dataclass(frozen=True)
class Options:
    op: ReduceOp | None = None
    """None averages across processes and sums across replicas, as Keras scales the loss."""
    codec: Codec = Compression.none
    sparse_as_dense: bool = False
    bucket_bytes: int = DEFAULT_BUCKET_BYTES
    extra_settings: tuple[tuple[str, str], ...] = ()
    """More that the ranks must agree on."""
    given_name: str | None = None

    def settings(self) -> tuple[tuple[str, str], ...]:
        return (
            ("op", (self.op or Average).value),
            ("compression", repr(self.codec)),
            ("bucket_bytes", str(self.bucket_bytes)),
            *self.extra_settings,
        )


def gradient_options(
    op: str | None, compression: CompressionLike, sparse_as_dense: bool, bucket_bytes: int | None
) -> Options:
    return Options(
        None if op is None else parse_op(op, (Sum, Average)),
        parse_compression(compression),
        bool(sparse_as_dense),
        DEFAULT_BUCKET_BYTES if bucket_bytes is None else positive("bucket_bytes", bucket_bytes),
    )


def positive(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name}={value!r} cannot be used. Pass a whole number, 1 or more.")
    return int(value)


def check_horovod_keywords(function: str, keywords: Mapping[str, object]) -> None:
    """Accepts Horovod's tuning keywords, and refuses those that would change the result."""
    for name, value in keywords.items():
        if name == "process_set":
            if value is not None:
                raise NotImplementedError(
                    f"{function}(process_set=...): process sets are not offered by hvdtape yet. "
                    "Leave the argument out to use all ranks."
                )
        elif name == "scale_local_gradients":
            if value:
                raise ValueError(
                    "scale_local_gradients=True is not offered: local gradients stay unscaled. "
                    "Leave it out, and divide them by hvd.size() if you need that."
                )
        elif name not in _IGNORED:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
