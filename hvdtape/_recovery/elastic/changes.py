"""The changes to an elastic job that are announced, and so can wait for a step's end."""

from collections.abc import Collection
from types import FrameType

from hvdtape._comm.job.membership import Membership

_NONE, _HOSTS, _SIGTERM = range(3)


class HostsUpdatedInterrupt(RuntimeError):
    """Raised on all ranks at the same point. `elastic.run` catches it."""

    def __init__(self, wishes: Collection[int] = ()) -> None:
        super().__init__("Workers are about to leave or join.")
        self.is_for_sigterm = _SIGTERM in wishes


class Changes:
    def __init__(self, membership: Membership) -> None:
        self.got_sigterm = False
        self._membership = membership

    def on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self.got_sigterm = True

    @property
    def wish(self) -> int:
        """The change that this rank asks the others for, or zero."""
        if self.got_sigterm:
            return _SIGTERM
        return _HOSTS if self._membership.status.hosts_changed else _NONE
