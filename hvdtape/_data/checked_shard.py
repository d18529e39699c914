"""`Dataset.shard`, which also records digests of the elements that come before it.

Calling a function for each element would cost more than reading a small one. So the elements pass
in windows, which copy nothing, and only the first few of each window are hashed.
"""

import collections
import math
import secrets

import numpy as np
import tensorflow as tf

from hvdtape._comm.monitors.shard_log import DataDigest, ShardLog
from hvdtape._compat.placement import HOST
from hvdtape._compat.types import Nest
from hvdtape._data import lineage
from hvdtape._data.digests import plain_tensors
from hvdtape._data.lineage import Dataset

_WINDOW_BYTES, _MOST_IN_WINDOW, _LEAST_IN_WINDOW = 8 << 20, 4096, 8
_FIRST_ELEMENTS, _LATER_ELEMENTS = 32, 2
_GUESSED_SIZE, _GUESSED_STRING_BYTES = 128, 8 << 10


class CheckedShard(Dataset):
    """To `lineage`, this is a single shard stage whose input is the whole data."""

    def __init__(self, whole: Dataset, rank: int, size: int, log: ShardLog) -> None:
        self._whole, self._window = whole, _window_size(whole.element_spec)
        recorder = _Recorder(whole, self._window, log)
        with tf.device(HOST):
            windows = whole.window(self._window).enumerate()
            # Two iterators may be read at once, so each marks its windows.
            marks = Dataset.range(1).map(_unconverted(recorder.begin_pass))
            marks = marks.flat_map(_unconverted(lambda mark: Dataset.from_tensors(mark).repeat()))
            # Prefetch the next window, or a slow source would deliver in bursts.
            marked = Dataset.zip((marks, windows)).prefetch(1)
            part = marked.flat_map(_unconverted(recorder.open_window)).shard(size, rank)
            if (count := int(whole.cardinality())) >= 0:
                own = len(range(rank, count, size))
                part = part.apply(tf.data.experimental.assert_cardinality(own))
        self._part = part
        super().__init__(tf.data.experimental.to_variant(part))

    def _inputs(self) -> list[Dataset]:
        return [self._whole]

    @property
    def element_spec(self) -> Nest:
        return self._whole.element_spec


class _Recorder:
    def __init__(self, whole: Dataset, window: int, log: ShardLog) -> None:
        self._log, self._window = log, window
        specs = tf.nest.flatten(whole.element_spec)
        dtypes = ", ".join(spec.dtype.name for spec in specs if hasattr(spec, "dtype"))
        self._stream = log.name_stream(f"a dataset of {dtypes}")
        self._may_be_endless = lineage.may_be_endless(whole)
        self._may_be_augmented = lineage.may_be_augmented(whole)
        self._passes: dict[int, str] = {}
        """Each pass's name, by its iterator's mark. A restored iterator has a mark that is not
        here."""
        self._begun: collections.Counter[int] = collections.Counter()

    def begin_pass(self, _: tf.Tensor) -> tf.Tensor:
        def draw_mark() -> np.int64:
            mark, era = secrets.randbits(63), self._log.era
            self._begun[era] += 1
            self._passes = dict(list(self._passes.items())[-8:]) | {
                mark: f"{era}.{self._begun[era]}"
            }
            return np.int64(mark)

        return tf.reshape(tf.numpy_function(draw_mark, [], tf.int64), [])

    def open_window(self, mark: tf.Tensor, numbered: tuple[tf.Tensor, Nest]) -> Dataset:
        number, columns = numbered
        elements = Dataset.zip(columns) if tf.nest.is_nested(columns) else columns

        def digests_of(*element: Nest) -> tf.Tensor:
            words = (tf.fingerprint(tensor[None])[0] for tensor in plain_tensors(element))
            return tf.stack([tf.constant(0, tf.int64), *(tf.bitcast(w, tf.int64) for w in words)])

        first = elements.take(
            tf.cast(tf.where(number == 0, _FIRST_ELEMENTS, _LATER_ELEMENTS), tf.int64)
        )
        digests = first.map(_unconverted(digests_of)).batch(_FIRST_ELEMENTS).get_single_element()
        length = tf.nest.flatten(columns)[0].cardinality()
        with tf.control_dependencies(
            [tf.numpy_function(self._note, [mark, number, length, digests], [])]
        ):
            variant = tf.identity(tf.data.experimental.to_variant(elements))
        return tf.data.experimental.from_variant(variant, elements.element_spec)

    def _note(self, mark: np.int64, number: np.int64, length: np.int64, rows: np.ndarray) -> None:
        if begun := self._passes.get(int(mark)):
            digests = [hash((int(length), *column)) for column in rows.T[1:].tolist()]
            telling = list(range(len(digests))) if self._may_be_augmented else None
            entry = DataDigest(digests, telling, self._may_be_endless, bool(length < self._window))
            self._log.add(self._stream, f"{begun}.{number}", entry)


def _window_size(element_spec: Nest) -> int:
    def guess_bytes(spec: tf.TypeSpec) -> int:
        shape, dtype = getattr(spec, "shape", None), getattr(spec, "dtype", tf.string)
        sizes = shape if shape is not None and shape.rank is not None else [None, None]
        each = _GUESSED_STRING_BYTES if dtype == tf.string else dtype.size
        return each * math.prod(_GUESSED_SIZE if size is None else size for size in sizes)

    each = sum(map(guess_bytes, tf.nest.flatten(element_spec)))
    return min(max(_WINDOW_BYTES // max(each, 1), _LEAST_IN_WINDOW), _MOST_IN_WINDOW)


_unconverted = tf.autograph.experimental.do_not_convert
