"""A graph's recordings on one device, by signature."""

import functools
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence

import attrs

from millstream.kernels.graphs.recording import Recording
from millstream.memory.buffer import Buffer
from millstream.memory.byteset import overlap
from millstream.memory.lease import Lease
from millstream.memory.spec import Layout

Overlaps = tuple[tuple[int, int, bool], ...]
"""Pairs of a call's buffers that may share bytes, and whether they are the very same elements."""


def overlaps(buffers: Sequence[Buffer]) -> Overlaps:
    numbers: dict[Lease, int] = {}
    places = [
        (numbers.setdefault(each._lease, len(numbers)), each._layout, each._offset)
        for each in buffers
    ]
    return () if len(numbers) == len(places) else _overlaps(tuple(places))


@functools.lru_cache(maxsize=256)
def _overlaps(places: tuple[tuple[int, Layout | None, int], ...]) -> Overlaps:
    found = []
    for (first, one), (second, other) in itertools.combinations(enumerate(places), 2):
        if one[0] == other[0]:
            if one[1] is None or other[1] is None:
                found.append((first, second, False))
            elif overlap(one[1], other[1], other[2] - one[2]):
                found.append((first, second, one == other))
    return tuple(found)


@attrs.define(eq=False)
class CacheEntry:
    recording: Recording
    report: str
    captured: dict[Lease, int]  # The allocations that it holds by reference, numbered.
    shared: Hashable = ()  # Which of those the arguments that it was recorded for lie in.
    kept: Sequence[object] = ()  # So that no other object takes an id that is in its key.

    def sharing(self, buffers: Sequence[Buffer]) -> Hashable:
        captured = self.captured
        if not captured:
            return ()
        pairs = enumerate(buffers)
        return tuple([(at, captured[each._lease]) for at, each in pairs if each._lease in captured])

    @property
    def stale(self) -> bool:
        """Whether a captured buffer was freed. Recording again finds its successor, or its line."""
        for lease in self.captured:  # noqa: SIM110 - a generator would show in a small replay.
            if lease.owner is None:
                return True
        return False


class Cache:
    """The least recently used goes first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, CacheEntry] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, key: Hashable, buffers: Sequence[Buffer]) -> tuple[CacheEntry | None, Hashable]:
        """The entry for this call if there is one, and the key that it is to be under."""
        entry = self._entries.get(key)
        if entry is not None and not entry.stale:
            # What is captured is known only from a recording, so that takes a second look.
            if (shared := entry.sharing(buffers)) != entry.shared:
                self._entries.move_to_end(key)
                return self.find((key, shared), buffers)
            self._entries.move_to_end(key)
            return entry, key
        return None, key

    def add(self, key: Hashable, entry: CacheEntry, identified: Sequence[object]) -> None:
        entries = weakref.ref(self._entries)

        def forget(_: object) -> None:
            if (live := entries()) is not None:
                live.pop(key, None)

        entry.kept = [_keep(each, forget) for each in identified]
        self._entries[key] = entry
        while len(self._entries) > self._capacity:
            self._entries.popitem(last=False)


def _keep(value: object, forget: object) -> object:
    """Weakly if possible, so that a model's recordings, and its buffers, go when it does."""
    try:
        return weakref.ref(value, forget)  # type: ignore[arg-type]
    except TypeError:
        return value
