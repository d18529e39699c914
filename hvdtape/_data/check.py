"""Stops a loop whose ranks would not use every row once."""

import socket
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from hvdtape._comm.calls import digest_of
from hvdtape._comm.communicator import Communicator
from hvdtape._comm.consensus import require_same
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._compat.placement import HOST
from hvdtape._compat.types import Nest
from hvdtape._data import lineage
from hvdtape._data.digests import as_tensors, digest_of_head, row_digests, sample_of
from hvdtape._data.parts import is_grain, is_part_of_batches, row_count, rows_of
from hvdtape._data.records import Records

_OFF = "hvd.distribute(model, verify=False) turns this check off."


def check_pipelines(ranks: ProcessCommunicator, training_data: Nest, other_data: Nest) -> None:
    """Refuses pipelines that would mix up the ranks' rows. All ranks call it before they read any
    data. `other_data`, such as validation data, need not be sharded."""
    if ranks.shard_log.verify is False:
        return
    ranks.shard_log.begin_loop()
    datasets = [d for d in (training_data, other_data) if isinstance(d, tf.data.Dataset)]
    divided = (d for d in datasets if d is training_data or lineage.nodes(d, "Shard"))
    files = (path for d in divided if not isinstance(d, Records) for path in lineage.cache_files(d))
    own = [[f"{socket.gethostname()}:{path}" for path in files], any(map(_zips_records, datasets))]
    caches, zips = zip(*ranks.exchange_json("the input pipeline", own), strict=True)
    paths = [path for found in caches for path in set(found)]
    if len(set(paths)) < len(paths):
        raise ValueError(
            f"Several ranks cache their parts of the data in {max(paths, key=paths.count)}, so "
            "each would read another's. Put hvd.rank() into that path."
        )
    if any(zips):
        raise ValueError(
            "A dataset from hvd.shard_files is zipped with other data, which is not cut at the "
            "same records. Pass one set of files, and open each one's partner inside `read`."
        )


def require_one_order(workers: Communicator, *data: Nest) -> None:
    """Refuses shuffles that differ between a strategy's workers, each of which reads all the data
    and keeps a part of each batch."""
    datasets = (found for found in data if isinstance(found, tf.data.Dataset))
    own = [seeds for found in datasets for seeds in lineage.seeds_that_workers_share(found)]
    problem = (
        "The strategy's workers would each shuffle the data in another way, and so repeat some "
        f"rows and miss others. Give each shuffle a seed, the same on all workers. {_OFF}"
    )
    require_same(workers.exchange_json, "the shuffles", own, problem)
    if [0, 0] in own:  # A shuffle with no seed.
        raise ValueError(problem)


class SameData:
    """Notices that all ranks train on the same finite data. All ranks call each method together.

    Data in memory, or the first batch, shows that at once. Other data, which each rank may shuffle
    in its own way, shows it at the end of the first pass.
    """

    def __init__(self, ranks: ProcessCommunicator, data: Nest, arrays: Nest = None) -> None:
        """`arrays` are the arrays that the batches come from, if those are known."""
        self._ranks, self._is_sharded, is_endless = ranks, _is_sharded(data), False
        if isinstance(data, tf.data.Dataset):
            is_endless, arrays = lineage.is_endless(data), lineage.tensors_in_memory(data)
        with tf.device(HOST):
            self._samples = [] if self._is_sharded else list(_samples(arrays))
        self._sums_rows = not (self._is_sharded or is_endless or self._samples)
        self._heads: list[int] | None = None
        self._sums: list[_Rows] = []

    def see(self, batch: Nest) -> None:
        """Takes each batch of the first pass, or None when this rank has none."""
        if self._heads is None:
            pairs = self._samples or [(t, t) for t in _as_tensors(batch) if not self._is_sharded]
            self._heads = [digest_of_head(head) for _, head in pairs]
            self._compare(self._summed([rows for rows, _ in pairs], []))
        if self._sums_rows:
            self._sums = self._summed(_as_tensors(batch), self._sums)

    def end_pass(self) -> None:
        self._compare(self._sums)

    def _summed(self, tensors: list[tf.Tensor], sums: list["_Rows"]) -> list["_Rows"]:
        sums = sums or [_Rows() for _ in tensors]
        for rows, tensor in zip(sums, tensors, strict=False):
            rows.add(row_digests(tensor))
        return sums

    def _compare(self, sums: list["_Rows"]) -> None:
        twins = self._ranks.shard_log.twins
        pairs = zip(sums, self._heads or (), strict=False)
        is_telling = any(s.varies and head not in twins for s, head in pairs)
        own = digest_of([rows.total for rows in sums]) if is_telling else None
        if len(notes := self._ranks.poll("the ranks' own data", own)) == 1 and notes[0]:
            raise RuntimeError(
                "All ranks were given the same data, so every rank would train on each row. Give "
                f"each its own part, with hvd.shard or hvd.shard_files. {_OFF}"
            )


class _Rows:
    """A digest of one tensor's rows that does not depend on their order."""

    def __init__(self) -> None:
        self.total, self.varies = 0, False
        self._first: np.uint64 | None = None

    def add(self, digests: np.ndarray) -> None:
        if len(digests):
            self._first = digests[0] if self._first is None else self._first
            self.varies = self.varies or bool((digests != self._first).any())
            self.total = (self.total + int(digests.sum())) % 2**64


def _is_sharded(data: Nest) -> bool:
    if isinstance(data, tf.data.Dataset):
        # With a cache file, hosts that share a disk may all read one rank's part.
        is_divided = lineage.nodes(data, "Shard") and not lineage.cache_files(data)
        return bool(is_divided or lineage.nodes(data, "Records"))
    if is_grain(data):
        from hvdtape._data import grain_source

        return grain_source.is_sharded(data)
    return is_part_of_batches(data)


def _zips_records(dataset: tf.data.Dataset) -> bool:
    for zipped in lineage.nodes(dataset, "Zip"):
        finite = [part for part in lineage.inputs(zipped) if not _is_filler(part)]
        files = [{id(r.files) for r in lineage.nodes(part, "Records")} for part in finite]
        if any(files) and any(found != files[0] for found in files):
            return True
    return False


def _is_filler(dataset: tf.data.Dataset) -> bool:
    """Whether it is endless data, such as noise, of which any element goes with any record."""
    return lineage.is_endless(dataset) and not lineage.nodes(dataset, "Records")


def _samples(arrays: Nest) -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
    """Yields, for each array, a sample of its rows, and its first rows."""
    for array in tf.nest.flatten(arrays):
        if rows := row_count(array):
            chosen = sample_of(rows, int(np.prod([size or 1 for size in array.shape[1:]])))
            parts = (_as_tensors(rows_of(array, found)) for found in (chosen, slice(2)))
            yield from zip(*parts, strict=True)


def _as_tensors(batch: Nest) -> list[tf.Tensor]:
    return [tensor for tensor in as_tensors(batch) if tensor.shape.rank]
