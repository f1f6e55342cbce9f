"""What a buffer is made of, and the views of it. `Buffer` adds the rest of the public surface."""

import os
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, Self

from millstream.base.errors import ClosedError, UsageError
from millstream.base.locks import Lock
from millstream.memory import views
from millstream.memory.allocator import Allocator, Array, HostArray
from millstream.memory.history import Region
from millstream.memory.lease import Lease
from millstream.memory.pending import DynamicShape, Pending, Placed
from millstream.memory.spec import Layout
from millstream.memory.views import index_plainly, plain_key

_learning = Lock()  # Any thread may ask for a shape, and so be the first to learn it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_learning.reset)


class Owner(Protocol):
    """What a buffer asks of its device."""

    allocator: Allocator
    device: object  # As programs know it.
    ops: object  # Has each built-in op as an attribute.

    def check_thread(self) -> None: ...
    def read(self, buffer: Any) -> Coroutine[Any, Any, HostArray]: ...
    def lend(self, buffer: Any, write: bool, native: bool) -> AbstractAsyncContextManager[Any]: ...
    def copy(self, buffer: Any, device: object, out: Any) -> Any: ...


class Elements:
    """The fields are for the rest of the library, whose launch path reads them directly."""

    __slots__ = (
        *("__weakref__", "_array", "_layout", "_lease", "_offset", "_pending", "_region"),
        *("_regions", "_was_pending"),
    )

    def __init__(
        self, lease: Lease, layout: Layout | None, offset: int, region: Region, array: Array
    ) -> None:
        self._place_at(lease, layout, offset, region, array)

    def _place_at(
        self, lease: Lease, layout: Layout | None, offset: int, region: Region, array: Array
    ) -> None:
        """`__init__` as a method, which compiled code can call in C."""
        self._lease = lease
        self._layout = layout
        self._offset = offset
        self._region = region
        self._regions = (region,)  # As the writes of each launch into it.
        self._array = array
        # Set while `_layout` is None. It stays so until the program has seen the shape, even if
        # that is known, so that where a shape error is raised never depends on timing.
        self._pending: Pending | None = None

    @classmethod
    def _over(cls, lease: Lease) -> Self:
        """The buffer that a new lease was allocated for."""
        block = lease.block
        assert block is not None
        return cls(lease, block.layout, 0, lease.storage, block.array)

    @classmethod
    def _awaiting(cls, lease: Lease, source: DynamicShape | Pending) -> Self:
        buffer = cls(lease, None, 0, lease.storage, None)
        buffer._pending = source if isinstance(source, Pending) else Pending(source)
        return buffer

    def __getitem__(self, key: object) -> Self:
        layout, plain = self._layout, plain_key(key)
        if layout is not None and plain is not None:
            self._owner().check_thread()
            chosen, moved = index_plainly(layout, plain)
            return self._at(chosen, self._offset + moved)
        basic = views.basic_key(key)
        if basic is None:
            return self._op("getitem")(self, key)
        return self._view(views.indexing(basic), views.is_run(basic))

    def __setitem__(self, key: object, values: object) -> None:
        plain = plain_key(key)
        if plain is None and views.basic_key(key) is None:
            self._op("setitem")(self, key, values)
            return
        # `x[i] += y` has changed the view in place by the time that Python assigns it back.
        if plain is not None and self._layout is not None and isinstance(values, Elements):
            given: Elements = values
            if given._lease is self._lease and given._lease.owner is not None:
                chosen, moved = index_plainly(self._layout, plain)
                if given._layout is chosen and given._offset == self._offset + moved:
                    self._owner().check_thread()
                    return
        target = self[key]
        if not (isinstance(values, Elements) and target._is(values)):
            self._op("copyto")(target, values, casting="unsafe")

    def _owner(self) -> Owner:
        owner: Owner | None = self._lease.owner
        if owner is None:
            raise ClosedError(f"{self!r} was used after free(). Free it after its last use.")
        return owner

    def _check(self, owner: object, write: bool = False) -> None:
        """Raise unless a task on the device of `owner` may use this buffer."""
        if self._lease.owner is not owner:
            raise UsageError(
                f"{self!r} is on {self._owner()!r}, but the task is for {owner!r}. "
                "Copy it there with buffer.to(device)."
            )
        if write and not self._lease.writable:
            raise UsageError(f"{self!r} wraps a read-only array. Write to a copy() of it.")

    def _op(self, name: str) -> Callable[..., Self]:
        op: Callable[..., Self] = getattr((self._lease.owner or self._owner()).ops, name)
        return op

    def _place(self) -> Placed | Pending:
        if self._pending is not None:
            return self._pending
        assert self._layout is not None
        return Placed(self._layout, self._offset, self._array)

    def _is(self, other: "Elements") -> bool:
        """Whether both are known to be the very same elements."""
        same_place = self._layout is other._layout and self._offset == other._offset
        return self._lease is other._lease and self._layout is not None and same_place

    def _known(self) -> Layout | None:
        pending = self._pending
        if pending is not None and pending.source.layout is not None:
            _learning.call(self._learn, pending, pending.resolve())
        return self._layout

    def _learn(self, pending: Pending, place: Placed) -> None:
        if self._pending is None:
            return
        self._was_pending = pending  # Another thread may be in the middle of reading `_pending`.
        self._offset, self._array = place.offset, place.array
        if self._lease.owner is not None:
            self._region = self._region_of(place.layout, place.offset, pending.source.layout)
            self._regions = (self._region,)
        self._layout, self._pending = place.layout, None

    def _view(self, step: views.Step, keeps_order: bool = False) -> Self:
        self._owner().check_thread()
        if self._pending is not None:
            return self._awaiting(self._lease, self._pending.view(step, keeps_order=keeps_order))
        assert self._layout is not None
        layout, moved = step(self._layout)
        return self._at(layout, self._offset + moved)

    def _at(self, layout: Layout, offset: int) -> Self:
        """Another view of the same allocation, `offset` bytes from its start."""
        lease, owner = self._lease, self._owner()
        block = lease.block
        assert block is not None
        region = self._region_of(layout, offset, block.layout)
        array = region.array
        if array is None:
            array = owner.allocator.array(block.segment, lease.base + offset, layout)
            if region is not lease.storage:
                region.array = array
        return type(self)(lease, layout, offset, region, array)

    def _region_of(self, layout: Layout, offset: int, allocated: Layout | None) -> Region:
        storage = self._lease.storage
        # A view never holds an element twice, so one with as many bytes as its base has them all.
        if allocated is not None and layout.nbytes == allocated.nbytes:
            return storage
        return storage.region(layout, offset)
