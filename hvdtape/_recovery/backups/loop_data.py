"""The passes that a custom loop makes over its data, and the way back to one of them."""

from collections.abc import Iterator

import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._compat.types import Json, Nest
from hvdtape._data import lineage
from hvdtape._data.batches import sample_count
from hvdtape._data.choice import source_of
from hvdtape._data.feed import Feed, Reader
from hvdtape._data.source import Place, fill_caches
from hvdtape._fit.state import ModelState
from hvdtape._recovery.resumption import ITERATOR
from hvdtape._training.state.snapshot import Snapshot


class LoopData:
    """An epoch may pass over several datasets. Each is known by the number of its *call*."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._feeds: dict[int, tuple[Nest, Feed]] = {}
        self._passes: dict[str, Json] = {}
        """For each call, the number of its next pass, and the seeds of its data's shuffles."""
        self._stored: Snapshot = {}
        self._loop_began = 0
        self._caught_up: set[int] = set()

    @property
    def passes(self) -> Json:
        return self._passes

    def iterators(self) -> Snapshot:
        """Returns this rank's iterator states. Restored ones are kept until their calls are
        reached."""
        own = {f"{ITERATOR}.{call}": feed.state() for call, (_, feed) in self._feeds.items()}
        return {key: state for key, state in (self._stored | own).items() if state}

    def restore(self, passes: Json, own: Snapshot, loop_began: int) -> None:
        """Takes a backup's passes. Datasets made before `loop_began` were also read in the earlier
        ones."""
        self._passes, self._loop_began = dict(passes), loop_began
        self._stored = {key: value for key, value in own.items() if key.startswith(ITERATOR)}

    def open(self, call: int, data: Nest, place: Json) -> tuple[Feed, Reader]:
        """Starts a pass, on all ranks together. `place` is given if the pass was interrupted."""
        is_first, state = call not in self._feeds, self._stored.pop(f"{ITERATOR}.{call}", None)
        found = None
        if feed := next((feed for known, feed in self._feeds.values() if known is data), None):
            if isinstance(data, Iterator):
                raise ValueError(
                    "backup.batches got the same iterator again, whose place no restart could "
                    "find. Pass a dataset, or make a new iterator for each pass."
                )
        else:
            number, seeds = self._passes.get(str(call), (0, None))
            feed = self._make_feed(data, number if seeds == _seeds(data) else 0)
            if is_first and (place or feed.place.number):
                start = Place(**place) if place else Place(feed.place.number)
                all_lasted = self._catch_up(feed, data, start.number)
                state = state if any(start.batches) or all_lasted else None
                found = feed.resume(start, state, 1, self._state.repeat_samples)
        self._feeds[call] = data, feed
        self._note(feed)
        return feed, found[0] if found else iter(feed)

    def end_pass(self, feed: Feed) -> None:
        feed.end_pass()
        self._note(feed)

    def _make_feed(self, data: Nest, number: int) -> Feed:
        ranks = self._state.workers
        source = source_of(data, data, ranks, lambda dataset: dataset, is_saved=True)
        feed = Feed(source, getattr(data, "element_spec", None), ranks, number, sample_count)
        feed.keeps_place = True
        return feed

    def _note(self, feed: Feed) -> None:
        for call, (data, known) in self._feeds.items():
            if known is feed:
                self._passes[str(call)] = [feed.place.number, _seeds(data)]

    def _catch_up(self, feed: Feed, data: Nest, passes: int) -> bool:
        """Advances the shuffles' seeds as the earlier passes did. Returns whether all shuffles are
        old enough to have been part of those."""
        if feed.source.is_numbered or not isinstance(data, tf.data.Dataset):
            return True
        shuffles = lineage.nodes(data, "Shuffle")
        lasting = {
            tf_compat.time_of(s): s for s in shuffles if tf_compat.time_of(s) < self._loop_began
        }
        if passes and lasting:
            fill_caches(data)
        for time in lasting.keys() - self._caught_up:
            for _ in range(passes):
                iter(lasting[time])
        self._caught_up |= lasting.keys()
        return all(tf_compat.time_of(shuffle) in lasting for shuffle in shuffles)


def _seeds(data: Nest) -> Json:
    is_dataset = isinstance(data, tf.data.Dataset)
    return list(map(lineage.seeds, lineage.nodes(data, "Shuffle"))) if is_dataset else []
