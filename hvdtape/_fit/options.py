"""The one record of how a model's steps are to run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from hvdtape._compat.types import Json
from hvdtape._training.hook import HookOptions

if TYPE_CHECKING:
    from hvdtape._fit.batches import Batch
    from hvdtape._fit.epochs import EpochIterator, Epochs
    from hvdtape._fit.step import Step


class CollectiveDecision(Protocol):
    """Something that the ranks decide together before each execution, such as whether to save."""

    def propose(self, position: int) -> Json:
        """Returns this rank's vote for the execution at that position in the epoch."""

    def decide(self, proposals: dict[int, Json], leader: int | None, position: int) -> None:
        """Runs on every rank, with the votes by rank. One that repeats an earlier rank's may be
        left out. `leader` is the first rank that has data for the execution, or None if a broadcast
        has just made the ranks' state equal."""


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """The defaults are those of a model that only has Horovod's callbacks."""

    # `distribute` sets these.
    hook: HookOptions | None = None
    reduction_method: str = "auto"
    sync_batch_norm: bool = False
    verify: bool = False
    first_step_check: "Callable[[Step, str, Batch], None] | None" = None
    """Gets the reduction method and this rank's first batch, once the ranks' state is equal."""

    # A call of `fit` or `evaluate` sets these for as long as it runs.
    in_fit: bool = False
    in_evaluate: bool = False
    evaluates_together: bool | None = None
    """Whether all ranks take part in this `evaluate`. If None, they do when there is a hook."""
    all_validate: bool = True
    same_callbacks: bool = True
    exact_train_logs: bool = False
    """Whether a callback reads each batch's logs, which must then be those of the whole job."""
    exact_test_logs: bool = False
    looks_ahead: bool = False
    """Whether a rank may announce its next batch before this batch's callbacks have run."""
    decisions: Sequence[CollectiveDecision] = ()
    after_steps: Callable[[], None] | None = None
    """Runs after an epoch's last training step."""
    take_data: "Callable[[EpochIterator], Epochs] | None" = None
    awaited_call: str | None = None
    """The name of Keras's method, while a subclass's override of it has yet to call it."""
