"""Who last touched which bytes.

An allocation, and each distinct view of it, is a `Region` that remembers its last writer and the
readers since. Tasks on one lane run in order anyway, so which views overlap is asked only
between lanes. All of this belongs to the loop's thread while a buffer lives.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, Protocol, TypeAlias

from millstream.memory.byteset import ByteSet, overlap
from millstream.memory.footprints import EVERYTHING, Footprint
from millstream.memory.spec import Layout
from millstream.memory.view_index import ViewIndex

_CROWD = 32  # Below this size a collection isn't worth sweeping.
_FEW = 16
_MOST_KNOWN = 2048


class User(Protocol):
    """A task, as memory sees it."""

    @property
    def id(self) -> int:
        """Rises in submit order."""

    @property
    def lane(self) -> Hashable:
        """Users that share a lane run in order."""

    @property
    def done(self) -> bool: ...

    @property
    def spent(self) -> bool:
        """Whether no later task can need to know of it."""


Access: TypeAlias = tuple[Any, "Region", bool]
"""A user, a region that it uses, and whether it writes that."""


class Region:
    """Some bytes of an allocation."""

    __slots__ = ("_crowd", "_writer_lane", "array", "marks", "readers", "views", "writer")

    def __init__(self, marks: list[Any], views: "ViewHistory | None") -> None:
        self.writer: Any = None
        self._writer_lane: Hashable = None
        self.readers: dict[Hashable, Any] = {}  # The latest on each lane, which implies the rest.
        self.marks = marks  # The allocation's failed bytes: one list, shared by all its regions.
        self.views = views  # Shared likewise, once the allocation has a view.
        self.array: Any = None  # A view's, kept for when an equal view is made.
        self._crowd = _CROWD  # How many readers there may be before the spent ones are swept out.

    def bytes(self) -> ByteSet:
        raise NotImplementedError

    def footprint(self) -> Footprint:
        return EVERYTHING

    def allocation(self) -> "Storage":
        raise NotImplementedError

    def own_accesses(self) -> list[Access]:
        """The uses of this very region."""
        found: list[Access] = [] if self.writer is None else [(self.writer, self, True)]
        for reader in self.readers.values():
            found.append((reader, self, False))
        return found

    def accesses(self) -> list[Access]:
        """The uses of every region that shares a byte with this one."""
        found = self.allocation().own_accesses()
        if self.views is not None:
            found += [each for each in self.views.accesses() if each[1].overlaps(self)]
        return found

    def _has_conflicts(self, lane: Hashable, writing: bool) -> bool:
        if self.writer is not None and self._writer_lane is not lane:
            return True
        return writing and len(self.readers) > (lane in self.readers)

    def _forget(self) -> None:
        self.writer = self._writer_lane = None
        if self.readers:
            self.readers.clear()

    def _add_conflicts(self, lane: Hashable, writing: bool, found: list[Any]) -> None:
        if self.writer is not None and self._writer_lane is not lane:
            found.append(self.writer)
        if writing and self.readers:
            for theirs, reader in self.readers.items():
                if theirs is not lane:
                    found.append(reader)

    def _sweep_readers(self) -> None:
        self.readers = {lane: each for lane, each in self.readers.items() if not each.spent}
        self._crowd = max(_CROWD, 2 * len(self.readers))


class Storage(Region):
    """All the bytes of an allocation."""

    __slots__ = ("holds", "layout", "shared")

    def __init__(self, layout: Layout | None) -> None:
        Region.__init__(self, [], None)
        self.layout = layout  # None while the shape is unknown.
        # Users that order nothing, but during which the memory must not be reused.
        self.holds: deque[User] | None = None
        self.shared = False  # Whether it has been carved among several leases.

    @property
    def nbytes(self) -> int | None:
        return None if self.layout is None else self.layout.nbytes

    def bytes(self) -> ByteSet:
        # An output with no bytes must still be able to carry its producer's failure.
        layout = self.layout
        return ByteSet.of(layout, 0) if layout and layout.size else ByteSet.everything()

    def allocation(self) -> "Storage":
        return self

    def region(self, layout: Layout, offset: int) -> Region:
        if self.views is None:
            self.views = ViewHistory(self)
        return self.views.region(layout, offset)

    def wait_for(self, user: User) -> None:
        """Have every use of this new allocation come after `user`."""
        self._writer_lane, self.writer = user.lane, user

    def hold(self, user: User) -> None:
        if self.holds is None:
            self.holds = deque()
        holds = self.holds
        # Each call looks at two, in turn, which clears out the ended ones as fast as they come.
        for _ in range(min(2, len(holds))):
            if holds[0].done:
                holds.popleft()
            else:
                holds.rotate(-1)
        holds.append(user)

    def unfinished(self, where: Footprint | None = None) -> list[User]:
        """The users that have not ended. With `where`, only those that may touch those bytes."""
        found: list[User] = []
        if self.writer is not None and not self.writer.done:
            found.append(self.writer)
        for user in self.readers.values():
            if not user.done:
                found.append(user)
        if self.holds is not None or self.views is not None:
            others = list(self.holds or ())
            if self.views is not None and where is not None:
                others += self.views.users_within(where)
            elif self.views is not None:
                others += [access[0] for access in self.views.accesses()]
            found += [user for user in others if not user.done]
        return found

    def renew(self, lane: Hashable) -> list[User] | None:
        """Forget its users, so as to serve a new allocation on `lane`, and return them.

        Returns None, having done nothing, if one on another lane may still use it.
        """
        if self.views is not None or self.marks or self.holds or self.shared:
            return None
        if self.writer is None or (self._writer_lane is not lane and not self.writer.done):
            return None
        users = [self.writer]
        for theirs, reader in self.readers.items():
            if theirs is not lane and not reader.done:
                return None
            users.append(reader)
        self._forget()
        return users

    def dissolve(self) -> None:
        """Break the cycles among the regions, so that they go without the garbage collector."""
        if self.views is not None:
            self.views.dissolve()
            self.views = None


class Subregion(Region):
    """The bytes of one view."""

    __slots__ = ("_footprint", "is_empty", "layout", "offset")

    def __init__(self, views: "ViewHistory", layout: Layout, offset: int) -> None:
        Region.__init__(self, views.storage.marks, views)
        self.layout = layout
        self.offset = offset
        self.is_empty = not layout.size
        self._footprint: Footprint | None = None

    def bytes(self) -> ByteSet:
        return ByteSet.of(self.layout, self.offset)

    def allocation(self) -> Storage:
        assert self.views is not None
        return self.views.storage

    def footprint(self) -> Footprint:
        if self._footprint is None:
            self._footprint = Footprint.of(self.layout, self.offset)
        return self._footprint

    def overlaps(self, other: Region) -> bool:
        if not isinstance(other, Subregion):
            return not self.is_empty
        return overlap(self.layout, other.layout, other.offset - self.offset)


class ViewHistory:
    """The uses of one allocation's views, since all of it was last written.

    While the views are few, an access looks at each. Beyond that, it asks a `ViewIndex`.
    """

    __slots__ = ("_few", "_index", "_known", "storage")

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._known: dict[tuple[Layout, int], Subregion] = {}
        self._few: list[Subregion] = []  # In the order of their first use.
        self._index: ViewIndex | None = None

    def region(self, layout: Layout, offset: int) -> Subregion:
        """Equal views share a region, so that a later use takes the place of an earlier one."""
        key = layout, offset
        region = self._known.get(key)
        if region is None:
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            region = self._known[key] = Subregion(self, layout, offset)
        return region

    def add_conflicts(
        self, lane: Hashable, region: Region, writing: bool, found: list[Any]
    ) -> None:
        if isinstance(region, Subregion):
            if region.is_empty:
                return
            self._take_up(region)
        if self._index is not None:
            self.storage._add_conflicts(lane, writing, found)
            found += self._index.conflicts(lane, region, writing)
            return
        others: list[Region] = []
        for other in self._few:
            if other._has_conflicts(lane, writing) and other.overlaps(region):
                others.append(other)
        if others:
            others = self._in_order(region, [self.storage, *others])
        else:
            others.append(self.storage)
        for each in others:
            each._add_conflicts(lane, writing, found)

    def note(self, user: User, lane: Hashable, region: Subregion) -> None:
        self._take_up(region)
        if self._index is not None:
            self._index.note(user, lane, region)

    def accesses(self) -> list[Any]:
        if self._index is not None:
            return self._index.accesses()
        return [access for region in self._few for access in region.own_accesses()]

    def users_within(self, where: Footprint) -> list[User]:
        if self._index is not None:
            return self._index.users_within(where)
        return [user for user, region, _ in self.accesses() if region.footprint().meets(where)]

    def clear(self) -> None:
        """A write of everything implies all that came before it."""
        self._index = None
        for region in self._few:
            region._forget()

    def dissolve(self) -> None:
        self._index, self._few = None, []
        self._known.clear()

    def _take_up(self, region: Any) -> None:
        if self._index is not None or region in self._few:
            return
        region._forget()  # Any users that it has are from before the last write of everything.
        if len(self._few) < _FEW:
            self._few.append(region)
        else:
            self._index, self._few = ViewIndex(self.accesses()), []

    def _in_order(self, region: Region, others: list[Region]) -> list[Region]:
        """A task waits for its conflicts from the last back, so stored schedules need this order.

        It is the region itself, the older views by width and place, the whole, and the newer views.
        """
        few = self._few
        age = few.index(region) if isinstance(region, Subregion) else -1
        widths = [(each.layout.high - each.layout.low).bit_length() for each in few]
        places = {self.storage: (2, 0, 0), region: (0, 0, 0)}
        for position, each in enumerate(few):
            if position < age:
                places[each] = 1, widths.index(widths[position]), each.offset + each.layout.low
            elif position > age:
                places[each] = 3, position, 0
        return sorted(others, key=places.__getitem__)


def conflicts(lane: Hashable, reads: Sequence[Region], writes: Sequence[Region]) -> list[Any]:
    """The users on other lanes that these accesses must come after, finished or not."""
    found: list[Any] = []
    for region in reads:
        if region.views is not None:
            region.views.add_conflicts(lane, region, False, found)
        elif region.writer is not None and region._writer_lane is not lane:
            found.append(region.writer)
    for region in writes:
        if region.views is not None:
            region.views.add_conflicts(lane, region, True, found)
        elif region.readers or region._writer_lane is not lane:
            region._add_conflicts(lane, True, found)
    return found


def record(user: User, lane: Hashable, reads: Sequence[Region], writes: Sequence[Region]) -> None:
    """Enter accesses that have just been through `conflicts`. Doing so twice does no harm."""
    written = writes[0] if writes else None
    for region in reads:
        if region is written:  # The write implies the read.
            continue
        if region.views is not None and isinstance(region, Subregion):
            region.views.note(user, lane, region)
        region.readers[lane] = user
        if len(region.readers) > region._crowd:
            region._sweep_readers()
    for region in writes:
        if region.views is not None:
            if isinstance(region, Subregion):
                region.views.note(user, lane, region)
            else:
                region.views.clear()
        region._writer_lane, region.writer = lane, user
        if region.readers:
            region.readers.clear()
