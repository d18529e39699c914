"""Brings the ranks' state into agreement. Every function is collective."""

import collections
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.communicator import Communicator
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._compat import keras_compat
from hvdtape._compat.ops import Average, Max
from hvdtape._compat.placement import HOST
from hvdtape._compat.seeds import SEED_STRIDE
from hvdtape._compat.types import Variable
from hvdtape._compat.variables import is_seed, local_copies
from hvdtape._ops.collectives.exchanges import alltoall
from hvdtape._ops.collectives.tensors import broadcast_bytes
from hvdtape._ops.collectives.variables import assign_from, assign_reduced
from hvdtape._training.state.compare import gather_checksums
from hvdtape._training.state.inventory import SHARED, Inventory, Kind, Placement
from hvdtape._training.state.packing import pack, unpack
from hvdtape._training.state.snapshot import Snapshot


def shared_variables(inventory: Inventory) -> list[Variable]:
    """Returns what a broadcast sends. It leaves out codec state, which other ranks may not have
    yet."""
    return inventory.without(Kind.CODEC).placed(*SHARED).variables


def average(workers: Communicator, inventory: Inventory, shares: Sequence[float]) -> None:
    """Gives every rank the mean of the averaged entries. Each rank's counts by its share."""
    if any(shares):
        own = shares[workers.rank]
        averaged = inventory.placed(Placement.AVERAGED)
        for op in (Average, Max):
            variables = [entry.holder for entry in averaged if entry.op is op]
            assign_reduced(workers, variables, op, own * len(shares) / sum(shares))


def settle_windows(workers: Communicator, inventory: Inventory, root: int) -> None:
    """Averages the sums of each half-filled window, which keeps their total.

    Ranks whose window is empty are new, or have not loaded the root's file, and so do not count.
    """
    for start, window in inventory.windows.items():
        own = not window.is_empty()
        has_sums = workers.exchange_json("windows", own)
        if has_sums[root]:
            sums = inventory.where(lambda entry, start=start: entry.key.startswith(start))  # type: ignore[misc]
            average(workers, sums, has_sums)
            window.note_settled()


def settle_residuals(workers: Communicator, inventory: Inventory) -> None:
    """Averages what a codec has yet to send."""
    average(workers, inventory.of(Kind.CODEC), [1] * workers.size)


def separate_seeds(workers: Communicator, states: Sequence[Variable]) -> None:
    """Shifts seeds that are equal on several ranks, which would draw the same dropout masks.
    `states` are those of Keras's or TensorFlow's generators."""
    states = [keras_compat.global_seed_state(), *states]
    places = [0 if is_seed(state) else -1 for state in states]  # The other words count the draws.
    own = [int(local_copies(s)[0].numpy()[place]) for s, place in zip(states, places, strict=True)]
    earlier = [seeds for rank, seeds in workers.poll("seeds", own).items() if rank < workers.rank]
    for number, (state, place) in enumerate(zip(states, places, strict=True)):
        if any(seeds[number : number + 1] == own[number : number + 1] for seeds in earlier):
            shift = np.zeros(state.shape, np.int64)
            shift[place] = workers.rank * SEED_STRIDE
            for copy in local_copies(state):
                copy.assign_add(tf.cast(shift, copy.dtype))


def broadcast_snapshot(workers: Communicator, snapshot: Snapshot, root: int) -> Snapshot:
    """Returns the root's snapshot. The other ranks need not know its keys."""
    if workers.is_alone:  # Packing would copy it.
        return snapshot
    own = pack(snapshot) if workers.rank == root else b""
    return unpack(broadcast_bytes(workers, own, root, "the training state"))


def distinct_snapshots(workers: Communicator, snapshot: Snapshot) -> list[Snapshot]:
    """Returns the ranks' distinct snapshots, on every rank."""
    notes = workers.exchange(Call("each rank's own state"), pack(snapshot))
    return list(map(unpack, notes.distinct().values()))


def gather_snapshots(workers: Communicator, snapshot: Snapshot, root: int) -> list[Snapshot]:
    """Returns each rank's snapshot on `root`, and nothing elsewhere. A strategy's workers all get
    them."""
    if workers.is_alone:
        return [snapshot]
    own = pack(snapshot)
    if not isinstance(workers, ProcessCommunicator):
        return list(map(unpack, workers.exchange(Call("each rank's own state"), own)))
    with tf.device(HOST):
        splits = tf.constant(len(own) * (np.arange(workers.size) == root))
        data = tf.constant(np.frombuffer(own, np.uint8))
        joined, lengths = alltoall(workers, data, splits, None, on_host=True)
    if workers.rank != root:
        return []
    return [unpack(part.tobytes()) for part in np.split(joined.numpy(), np.cumsum(lengths)[:-1])]


class OneSidedChanges:
    """Notices variables that only some ranks have changed, and has the other ranks follow."""

    def __init__(self, workers: Communicator, variables: Sequence[Variable]) -> None:
        self._workers, self._variables = workers, variables
        self._known = self._checksums()

    def spread(self) -> None:
        """Copies each change to the ranks that lack it. Conflicting changes are left to the drift
        check."""
        table, sources = self._checksums(), collections.defaultdict(list)
        for variable, sums, known in zip(self._variables, table.T, self._known.T, strict=True):
            ranks = np.flatnonzero(sums != known)
            if len(ranks) < len(sums) and len(set(sums[ranks])) == 1:
                sources[int(ranks[0])].append(variable)
                sums[:] = sums[ranks[0]]
        for rank, variables in sources.items():
            assign_from(self._workers, variables, rank)
        self._known = table

    def _checksums(self) -> np.ndarray:
        table = gather_checksums(self._workers, self._variables).numpy()
        return np.array(table[:: len(table) // self._workers.size])
