"""A graph's recordings on one device, by signature."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence

import attrs

from millstream.kernels.graphs.recording import Recording
from millstream.kernels.request import may_overlap
from millstream.memory.buffer import Buffer
from millstream.memory.lease import Lease

Overlaps = tuple[tuple[int, int, bool], ...]
"""Pairs of a call's buffers that may share bytes, and whether they are the very same elements."""


def overlaps(buffers: Sequence[Buffer]) -> Overlaps:
    if len({buffer._lease for buffer in buffers}) == len(buffers):
        return ()
    found = []
    open_spans: dict[Lease, list[tuple[float, int]]] = {}
    for (start, stop), position in sorted(zip(map(_span, buffers), range(len(buffers)))):  # noqa: B905
        buffer = buffers[position]
        reaching = [each for each in open_spans.get(buffer._lease, ()) if each[0] > start]
        for _, other in reaching:
            if may_overlap(buffer, buffers[other]):
                found.append((*sorted((other, position)), buffer._is(buffers[other])))
        open_spans[buffer._lease] = [*reaching, (stop, position)]
    return tuple(sorted(found))  # type: ignore[arg-type]


def _span(buffer: Buffer) -> tuple[float, float]:
    layout = buffer._layout
    if layout is None:
        return -float("inf"), float("inf")
    return buffer._offset + layout.low, buffer._offset + layout.high


@attrs.define(eq=False)
class Entry:
    recording: Recording
    report: str
    captured: dict[Lease, int]  # The allocations that it holds by reference, numbered.
    shared: Hashable = ()  # Which of those the arguments that it was recorded for lie in.
    held: Sequence[object] = ()  # So that no other object takes an id that is in its key.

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
        self._entries: OrderedDict[Hashable, Entry] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, key: Hashable, buffers: Sequence[Buffer]) -> tuple[Entry | None, Hashable]:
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

    def add(self, key: Hashable, entry: Entry, identified: Sequence[object]) -> None:
        entries = weakref.ref(self._entries)

        def forget(_: object) -> None:
            if (live := entries()) is not None:
                live.pop(key, None)

        entry.held = [_hold(each, forget) for each in identified]
        self._entries[key] = entry
        while len(self._entries) > self._capacity:
            self._entries.popitem(last=False)


def _hold(value: object, forget: object) -> object:
    """Weakly if possible, so that a model's recordings, and its buffers, go when it does."""
    try:
        return weakref.ref(value, forget)  # type: ignore[arg-type]
    except TypeError:
        return value
