"""The interface of an engine: a library that moves tensors, such as Horovod or MPI."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import tensorflow as tf

from hvdtape._compat.ops import ReduceOp

if TYPE_CHECKING:
    from mpi4py import MPI

MAX_COUNTED_BYTES = 1 << 30  # MPI and Horovod count in 32 bits.


class Member(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def rank(self) -> int | tf.Tensor: ...


class Engine(Member, Protocol):
    """Four collectives. Members call them in the same order.

    `key` tells apart those that are under way together. `allreduce` gets int32, int64, float32
    or float64; the others get uint8, int64, float16, float32 or float64 and must leave every bit
    as it is.
    """

    sums_float16: bool
    """Whether `allreduce` also sums float16, and takes the maximum of uint8."""
    max_bytes: int | None
    """The most bytes that a member may send or receive in one `allgather` or `alltoall`."""

    @property
    def prefers_allreduce(self) -> bool:
        """Whether 16-bit values travel faster by `allreduce` than by the other collectives."""

    def allreduce(self, tensor: tf.Tensor, key: str, op: ReduceOp, divisor: int) -> tf.Tensor:
        """The sum, minimum, maximum or product, which is then divided by `divisor`."""

    def allgather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        """The members' tensors joined along the first axis, whose length may differ."""

    def alltoall(self, tensor: tf.Tensor, key: str, splits: tf.Tensor | None = None) -> tf.Tensor:
        """Sends the i-th of `size` parts to member i, and joins the parts received.

        The parts are equal. A launcher's engine also takes a vector and its parts' lengths.
        """

    def broadcast(self, tensor: tf.Tensor, key: str, root: int) -> tf.Tensor:
        """The tensor of member `root`."""


@runtime_checkable
class ScattersSums(Protocol):
    """An engine with a collective for what is otherwise an `alltoall` and a sum."""

    def reducescatter(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        """Member i gets the sum of the i-th of `size` equal parts."""


class RollCall(Protocol):
    """A way for ranks to say in which call they wait, while the collectives are stuck."""

    def post(self, position: int) -> bool:
        """Publishes this rank's position, and returns whether that succeeded."""

    def read(self) -> dict[int, int] | None:
        """The last position that each rank has posted, or None if there is no answer."""

    def relay(self) -> None:
        """Passes on what others have posted. Every rank calls this often during a stall."""

    def gather(self, note: str) -> list[str]:
        """Returns every rank's note. Unlike the collectives, it makes no tensor."""

    def close(self) -> None: ...


class Topology(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    cross_rank: int = 0
    cross_size: int = 1
    is_homogeneous: bool = True


class ProcessEngine(Member, Protocol):
    """The library that has joined the processes which a launcher started."""

    rank: int
    members: Sequence[int]
    """Each member's rank in the job."""
    topology: Topology
    """The topology of the whole job, even if this engine serves a subset."""
    roll_call: RollCall | None
    comm: "MPI.Intracomm | None"
    """A communicator of the members on which the native library may send, if there is one."""
    has_nccl: bool
    """Whether it moves a GPU's tensors without copying them to the host."""

    def subset(self, ranks: Sequence[int]) -> "ProcessEngine | None":
        """Every member calls it. Those among `ranks` get an engine of their own."""

    def remove_subset(self, ranks: Sequence[int]) -> None:
        """Removes a subset whose engine has been shut down. Every member calls this."""

    def shutdown(self) -> None: ...

    def abort(self) -> None:
        """Ends the other ranks, if the launcher would not."""
