"""A graph's recordings on one device, by signature."""

import functools
import hashlib
import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence

import attrs

from millstream.base.units import size_text
from millstream.kernels.graphs import reasons
from millstream.kernels.graphs.call import Call
from millstream.kernels.graphs.core import GraphStep
from millstream.kernels.graphs.guards.watches import Guards
from millstream.kernels.graphs.program import (
    UploadStep,
)
from millstream.kernels.graphs.replay.recording import Recording
from millstream.kernels.plans.ties import Tie
from millstream.memory.allocator import HostArray
from millstream.memory.core import Lease

_BYTES_EACH = 512 << 10  # Of the host's arrays, for each recording that a cache has room for.
_USUAL_CAPACITY = 64
_REMEMBERED = 256
_LEAST_BYTES = 4 << 10  # A smaller upload is not counted.
# A graph records on nearly every call if it has made this many recordings in this many calls.
_RECORDINGS, _CALLS = 18, 20


@attrs.define(eq=False)
class CacheEntry:
    recording: Recording
    origin: dict[str, str]  # For `explain`: why it was recorded, and what was.
    facets: reasons.Facets
    captured: dict[Lease, int]  # The allocations that it holds by reference, numbered.
    weights: dict[Hashable, int]  # The size of each large value that it keeps.
    guards: Guards
    reached: frozenset[int]  # The ids of the objects that the function has without being given.
    shared: Hashable = ()  # The `sharing` of the call that it was recorded for.
    tie: Tie | None = None

    def sharing(self, call: Call) -> Hashable:
        """Which arguments lie in a captured allocation, and which are themselves captured."""
        captured, reached = self.captured, self.reached
        leases = enumerate([each.lease for each in call.buffers] if captured else ())
        found = [(at, captured[lease]) for at, lease in leases if lease in captured]
        if not reached.isdisjoint(call.objects):
            found += [(~at, each) for at, each in enumerate(call.objects) if each in reached]
        return tuple(found)

    @property
    def stale(self) -> bool:
        """Whether a captured buffer was freed. Recording again finds its successor, or its line."""
        return any(lease.owner is None for lease in self.captured)


class Cache:
    """The least recently used goes first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # Of the arrays that only recordings other than the newest keep.
        self._most_bytes = _BYTES_EACH * max(capacity, _USUAL_CAPACITY)
        self._entries: OrderedDict[Hashable, CacheEntry] = OrderedDict()
        self._arrays: weakref.WeakValueDictionary[Hashable, HostArray]
        self._arrays = weakref.WeakValueDictionary()
        self._calls = 0
        self._recorded_at: deque[int] = deque(maxlen=_RECORDINGS)
        self._latest: reasons.Facets | None = None
        self._evicted: deque[int] = deque(maxlen=_REMEMBERED)  # The hashes of their keys.
        self._lapsed: dict[int, str] = {}  # Likewise, with why each could not be used again.
        self.unkept = 0  # How many of the latest recordings in a row changed what they read.

    @property
    def churns(self) -> bool:
        """Whether nearly every call records."""
        recorded = self._recorded_at
        return len(recorded) == _RECORDINGS and self._calls - recorded[0] < _CALLS

    def find(self, key: Hashable, call: Call) -> tuple[CacheEntry | None, Hashable]:
        """The entry for this call if there is one, and the key that it is to be under."""
        self._calls += 1
        while (entry := self._entries.get(key)) is not None and not entry.stale:
            self._entries.move_to_end(key)
            # What is captured is known only from a recording, so that takes a second look.
            if (shared := entry.sharing(call)) == entry.shared:
                return (entry if entry.guards.hold() else None), key
            key = key, shared
        return None, key

    def why(self, key: Hashable, facets: reasons.Facets) -> str:
        """Why there is no entry under this key. Empty for the first call."""
        if self._latest is None:
            return ""
        if (entry := self._entries.get(key)) is not None:
            return entry.guards.change() or "a buffer that it captured has been freed"
        if (cause := self._lapsed.get(hash(key))) is not None:
            return cause
        if hash(key) in self._evicted:
            return (
                f"its recording had left the cache, which keeps cache_size={self._capacity} "
                f"of them and {size_text(self._most_bytes)} of their arrays"
            )
        earlier = [entry.facets for entry in reversed(self._entries.copy().values())]
        found = reasons.difference(facets, [*earlier, self._latest])
        return found or "an argument differs in which captured buffer it is a part of"

    def weigh(self, steps: Sequence[GraphStep], guards: Guards, nbytes: int) -> dict[Hashable, int]:
        """What a recording keeps, if its key and attributes take `nbytes`.

        Equal uploads come to be shared.
        """
        weights: dict[Hashable, int] = {id(each): len(each.data) for each in guards.arrays}
        for step in steps:
            if type(step) is UploadStep and step.values.nbytes >= _LEAST_BYTES:
                values = step.values
                digest = (
                    values.dtype,
                    values.shape,
                    values.strides,
                    hashlib.sha256(values.ravel("K").view("uint8").data).digest(),
                )
                step.values = self._arrays.setdefault(digest, values)
                weights[digest] = values.nbytes
        return weights | {object(): nbytes}

    def count(self, facets: reasons.Facets) -> None:
        """A call is being recorded."""
        self._recorded_at.append(self._calls)
        self._latest = reasons.outlived(facets)

    def forget(self, key: Hashable, cause: str) -> None:
        """From any thread: the recording under this key can't be used again."""
        if len(self._lapsed) >= _REMEMBERED:
            self._lapsed.clear()
        self._lapsed[hash(key)] = cause
        self._entries.pop(key, None)

    def add(self, key: Hashable, entry: CacheEntry, objects: Sequence[object]) -> None:
        """Keep it while the objects live."""
        self._lapsed.pop(hash(key), None)
        entries = self._entries
        entry.tie = Tie(objects, functools.partial(_drop, weakref.ref(entries), key))
        entries[key] = entry
        entries.move_to_end(key)
        weights, total = dict(entry.weights), 0
        for age, (old_key, old) in enumerate(reversed(entries.copy().items())):
            own = sum(size for value, size in old.weights.items() if value not in weights)
            if age >= self._capacity or total + own > self._most_bytes:
                entries.pop(old_key, None)
                self._evicted.append(hash(old_key))
            else:
                total += own
                weights |= old.weights


def _drop(entries: "weakref.ref[OrderedDict[Hashable, CacheEntry]]", key: Hashable) -> None:
    if (live := entries()) is not None:
        live.pop(key, None)
