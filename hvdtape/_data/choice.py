"""Chooses the source that knows the most about the order of some data."""

import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._compat.types import Nest
from hvdtape._data.file_source import FileSource
from hvdtape._data.parts import is_grain, is_part_of_batches
from hvdtape._data.records import Records
from hvdtape._data.source import DatasetSource, Distribute, Source


def source_of(
    data: Nest, batches: Nest, ranks: Communicator, distribute: Distribute, is_saved: bool
) -> Source:
    """Returns the source for `data`. `batches` is what its loop reads, and `is_saved` says whether
    the loop has backups."""
    if isinstance(data, Records) and (data.files.rank, data.files.size) == (ranks.rank, ranks.size):
        return FileSource(data, distribute)
    if isinstance(data, tf.data.Dataset):
        return DatasetSource(batches, data, ranks.size, is_saved)
    spec = None if batches is data else batches.element_spec
    if is_grain(data) and (
        not spec or all(isinstance(s, tf.TensorSpec) for s in tf.nest.flatten(spec))
    ):
        from hvdtape._data.grain_source import GrainSource

        return GrainSource(data, spec, ranks)
    source = Source(batches)
    source.keeps_order_of_whole = is_part_of_batches(data) or ranks.size == 1
    source.is_sharded_by_batch = True
    return source
