"""Finds out which ranks of a communicator can share memory, and connects them."""

import collections
import contextlib
import dataclasses
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from hvdtape._comm.consensus import Exchange
from hvdtape._comm.engines.horovod import records_timeline
from hvdtape._comm.engines.launcher import is_elastic, is_on_one_host
from hvdtape._comm.engines.protocol import ProcessEngine
from hvdtape._compat.log import logger
from hvdtape._native.group import Address, Group

SETTING = "HVDTAPE_SHARED_MEMORY"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@dataclasses.dataclass(frozen=True)
class Locality:
    """Which members share memory. All fields but `group` are the same on every member."""

    hosts: Sequence[Sequence[int]] = ()
    """The members on each host. Empty if none share memory."""
    group: Group | None = None
    """The members on this host, if there are several."""
    obstacle: str = ""
    """Why none share memory."""

    @property
    def is_one_host(self) -> bool:
        return len(self.hosts) == 1

    def describe(self, library: str) -> str:
        if self.hosts:
            return (
                f"shared memory within each of {len(self.hosts)} hosts, and {library} between them"
            )
        return f"{library} alone, with no shared memory, because {self.obstacle}"

    def couriers(self, rank: int, size: int) -> tuple[list[int], list[int]]:
        """Says who carries each host's sum of a shard to its owner, as `src/shards.h` explains.

        Returns, for each owner, the index of its courier among the ranks of this host; and, for
        each host, the member that carries this rank's own shard.
        """
        hosts = self.hosts or [[member] for member in range(size)]
        places = {member: place for host in hosts for place, member in enumerate(host)}
        of_host = [places[owner] % (self.group.size if self.group else 1) for owner in range(size)]
        return of_host, [host[places[rank] % len(host)] for host in hosts]


def obstacle_in_environment() -> str:
    """Returns why this process may not share memory, or an empty string. Raises for a bad
    setting."""
    setting = os.environ.get(SETTING, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{SETTING}={setting!r} is unknown. Use 0 to turn it off, or 1.")
    if not setting and records_timeline():
        return "HOROVOD_TIMELINE is set, and shows only what Horovod carries"
    return f"{SETTING} is 0" if setting == "0" else ""


def expects_shared_memory_alone() -> bool:
    """Guesses, before the ranks can talk, whether shared memory will carry all of their
    messages."""
    may_change = is_elastic() or tf.config.list_physical_devices("GPU")
    return is_on_one_host() and not (may_change or obstacle_in_environment())


def find_locality(engine: ProcessEngine, exchange: Exchange, silence_limit: float) -> Locality:
    """Connects the ranks of each host, on all ranks together. If one host fails, none shares
    memory."""
    own = _host()
    names, obstacles = zip(
        *exchange("the search for hosts", [own, obstacle_in_environment()]), strict=True
    )
    hosts = collections.defaultdict(list)
    for index, name in enumerate(names):
        hosts[name].append(index)
    if len(hosts) == len(names):
        return Locality(obstacle="each rank has a host to itself")
    if obstacle := next(filter(None, obstacles), ""):
        return Locality(obstacle=obstacle)
    group, problem = _connect(engine, hosts[own], exchange, silence_limit)
    if not (problem := next(filter(None, exchange("the start of shared memory", problem)), "")):
        return Locality(list(hosts.values()), group)
    if group:
        group.close()
    if engine.rank == 0:
        logger.warning(
            "Ranks on one host cannot share memory, which makes them slower: %s. Run them as one "
            "user and in one container, or set %s=0.",
            problem,
            SETTING,
        )
    return Locality(obstacle=problem)


def _host() -> str:
    """Names this host. Containers, and the names given to `horovodrun`, count as separate hosts."""
    boot = ""
    with contextlib.suppress(OSError):  # Some sandboxes hide it.
        boot = _BOOT_ID.read_text()[:8]
    return f"{os.environ.get('HOROVOD_HOSTNAME') or socket.gethostname()} {boot}"


def _connect(
    engine: ProcessEngine, local: Sequence[int], exchange: Exchange, silence_limit: float
) -> tuple[Group | None, str]:
    """Returns this host's group, or what went wrong. Its first member makes the segment."""
    rank, members = local.index(engine.rank), [engine.members[index] for index in local]
    group, address, problem = None, None, ""
    try:
        if rank == 0 and len(local) > 1:
            made = Address.of_new_segment()
            group, address = Group(made.descriptor, rank, members, silence_limit), made
    except OSError as error:
        problem = f"rank {members[rank]} cannot make the segment: {error}"
    offered = exchange("the offer of shared memory", address)[local[0]]
    try:
        if rank and offered:
            group = Group(Address(*offered).open(), rank, members, silence_limit)
    except OSError as error:
        problem = f"rank {members[rank]} cannot open the segment: {error}"
    return group, problem
