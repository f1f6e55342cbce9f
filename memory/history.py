"""Who last touched which bytes.

Each distinct view of an allocation is a `Region` that remembers its last writer and the readers
since. Overlap is worked out once, when a region is first used, so that an access looks only at the
regions it shares bytes with. All of this belongs to the loop's thread while a buffer lives.
"""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Protocol

from millstream.memory.byteset import ByteSet, overlap
from millstream.memory.extents import Extents
from millstream.memory.spec import Layout

# Below this size a collection isn't worth sweeping.
_CROWD = 32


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


class Region:
    """Some bytes of an allocation."""

    __slots__ = ("crowd", "marks", "overlapping", "readers", "views", "writer")

    writer: Any
    readers: dict[Hashable, Any]  # The latest on each lane, which implies the others.
    crowd: int  # How many readers there may be before the spent ones are swept out.
    overlapping: dict["Region", None]  # An ordered set, itself included. Empty until attached.
    marks: list[Any]  # The allocation's failed bytes: one list, shared by all its regions.
    views: "_Views | None"  # Shared likewise, once the allocation has a view.

    def bytes(self) -> ByteSet:
        raise NotImplementedError

    def attach(self) -> dict["Region", None]:
        return self.overlapping

    def users(self) -> Iterator[User]:
        if self.writer is not None:
            yield self.writer
        yield from self.readers.values()


class Storage(Region):
    """All the bytes of an allocation."""

    __slots__ = ("holds", "layout", "shared")

    def __init__(self, layout: Layout | None) -> None:
        self.layout = layout  # None while the shape is unknown.
        self.writer = None
        self.readers = {}
        self.crowd = _CROWD
        self.overlapping = {self: None}
        self.marks = []
        self.views = None
        # Users that order nothing, but during which the memory must not be reused.
        self.holds: Sequence[User] = ()
        self.shared = False  # Whether it has been carved among several leases.

    @property
    def nbytes(self) -> int | None:
        return None if self.layout is None else self.layout.nbytes

    def bytes(self) -> ByteSet:
        # An output with no bytes must still be able to carry its producer's failure.
        layout = self.layout
        return ByteSet.of(layout, 0) if layout and layout.size else ByteSet.everything()

    def region(self, layout: Layout, offset: int) -> Region:
        if self.views is None:
            self.views = _Views(self)
        return self.views.known.get((layout, offset)) or View(self.views, layout, offset)

    def hold(self, user: User) -> None:
        holds = self.holds = self.holds if isinstance(self.holds, deque) else deque()
        # Each call looks at two, in turn, which clears out the ended ones as fast as they come.
        for _ in range(min(2, len(holds))):
            if holds[0].done:
                holds.popleft()
            else:
                holds.rotate(-1)
        holds.append(user)

    def unfinished(self) -> list[User]:
        found = [hold for hold in self.holds if not hold.done] if self.holds else []
        for region in self.overlapping:
            if region.writer is not None and not region.writer.done:
                found.append(region.writer)
            for reader in region.readers.values():
                if not reader.done:
                    found.append(reader)
        return found

    def unfinished_within(self, low: int, high: int) -> list[User]:
        """For one part of several. The loop may be using the others, so this reads snapshots."""
        users = list(self.holds)
        for region in list(self.overlapping):
            if type(region) is not View or (region.low < high and low < region.high):
                users += (region.writer, *region.readers.values())
        return [user for user in users if user is not None and not user.done]

    def renew(self, lane: Hashable) -> bool:
        """Become a new allocation's storage, if that is simple. `lane` is as for `reallocate`."""
        if self.views is not None or self.marks or self.holds or self.shared:
            return False
        readers = self.readers
        if lane is None:
            self.writer = None
            readers.clear()
            return True
        # Its history stays, all on the lane whose next write of everything will replace it.
        alone = not readers or (len(readers) == 1 and lane in readers)
        return alone and self.writer is not None and self.writer.lane is lane

    def dissolve(self) -> None:
        """Break the cycles among the regions, so that they go without the garbage collector."""
        if self.views is not None:
            for region in self.views.attached:
                region.overlapping.clear()
            self.views.known.clear()
            self.views.attached = Extents()
            self.views = None
        self.overlapping.clear()


class View(Region):
    """The bytes of one view."""

    __slots__ = ("high", "layout", "low", "offset", "swept")

    views: "_Views"

    def __init__(self, views: "_Views", layout: Layout, offset: int) -> None:
        self.writer = None
        self.readers = {}
        self.crowd = _CROWD
        self.overlapping = {}
        self.marks = views.storage.marks
        self.views = views
        self.layout = layout
        self.offset = offset
        self.low = offset + layout.low
        self.high = offset + layout.high
        self.swept = False

    def bytes(self) -> ByteSet:
        return ByteSet.of(self.layout, self.offset)

    def attach(self) -> dict[Region, None]:
        self.views.attach(self)
        return self.overlapping


class _Views:
    """The attached views of one allocation."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.known: dict[tuple[Layout, int], View] = {}
        self.attached: Extents[View] = Extents()
        self._count = 0
        self._respite = 0  # Uses of a crowded region that are to pass before it is swept again.
        self._crowd = _CROWD

    def attach(self, view: View) -> None:
        layout = view.layout
        if view.swept:
            self._crowd += 2  # It was swept out while still in use, so sweeps come too often.
        neighbours: list[Region] = [
            other
            for other in self.attached.meeting(view)
            if overlap(layout, other.layout, other.offset - view.offset)
        ]
        if layout.size:
            neighbours.append(self.storage)
        view.overlapping = dict.fromkeys([view, *neighbours])
        for other in neighbours:
            other.overlapping[view] = None
        self.attached.add(view)
        self._count += 1
        self.known[layout, view.offset] = view

    def tidy(self, used: Region) -> None:
        """Detach views that have nothing left to tell, if there are enough to slow things."""
        if self._count > self._crowd:
            self._sweep(list(self.attached))
            self._crowd = max(self._crowd, 2 * self._count)
        elif len(used.overlapping) > _CROWD:
            self._respite -= 1
            if self._respite < 0:
                self._sweep([other for other in used.overlapping if isinstance(other, View)])
                # Those that are left are in use, and sweeping costs far more than passing them.
                self._respite = _CROWD if len(used.overlapping) > _CROWD else 0

    def _sweep(self, candidates: list[View]) -> None:
        spent = [view for view in candidates if all(user.spent for user in view.users())]
        for view in spent:
            neighbours, view.overlapping = view.overlapping, {}
            for other in neighbours:
                other.overlapping.pop(view, None)
            view.swept = True
            view.writer = None
            view.readers.clear()
            self.known.pop((view.layout, view.offset), None)
            self.attached.remove(view)
        self._count -= len(spent)


def conflicts(lane: Hashable, reads: Sequence[Region], writes: Sequence[Region]) -> list[Any]:
    """The users on other lanes that these accesses must come after, finished or not."""
    found = []
    for region in reads:
        for other in region.overlapping or region.attach():
            writer = other.writer
            if writer is not None and writer.lane is not lane:
                found.append(writer)
    for region in writes:
        for other in region.overlapping or region.attach():
            writer = other.writer
            if writer is not None and writer.lane is not lane:
                found.append(writer)
            if other.readers:
                for reader in other.readers.values():
                    if reader.lane is not lane:
                        found.append(reader)
    return found


def record(user: User, reads: Sequence[Region], writes: Sequence[Region]) -> None:
    """Enter accesses that have just been through `conflicts`."""
    viewed = False
    for region in reads:
        readers = region.readers
        readers[user.lane] = user
        if len(readers) > region.crowd:
            region.readers = {lane: each for lane, each in readers.items() if not each.spent}
            region.crowd = max(_CROWD, 2 * len(region.readers))
        if region.views is not None:
            viewed = True
    for region in writes:
        if region.views is not None:
            viewed = True
            if type(region) is Storage:
                _supersede(region)
        region.writer = user
        if region.readers:
            region.readers.clear()
    if viewed:
        # Only now, when each region holds its new user and so is safe from the sweep.
        for region in (*reads, *writes):
            if region.views is not None:
                region.views.tidy(region)


def record_alone(user: User, reads: Sequence[Region], written: Region) -> bool:
    """`conflicts` and `record` in one, for the usual case: no views, and no other lane.

    Returns False, having done nothing, in any other.
    """
    lane = user.lane
    for region in reads:
        writer = region.writer
        if region.views is not None or (writer is not None and writer.lane is not lane):
            return False
        if lane not in region.readers and len(region.readers) >= region.crowd:
            return False
    writer, readers = written.writer, written.readers
    if written.views is not None or (writer is not None and writer.lane is not lane):
        return False
    if readers:
        if len(readers) > 1 or lane not in readers:
            return False
        readers.clear()
    for region in reads:
        if region is not written:
            region.readers[lane] = user
    written.writer = user
    return True


def _supersede(storage: Storage) -> None:
    """A write of everything implies all that came before it."""
    for region in storage.overlapping:
        region.writer = None
        region.readers.clear()
