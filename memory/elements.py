"""What a buffer is made of, and the views of it. `Buffer` adds the rest of the public surface."""

import os
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, Self

from millstream.base.errors import ClosedError, ShapeError, UsageError
from millstream.base.locks import Lock
from millstream.base.sites import caller, updates_an_item
from millstream.memory import views
from millstream.memory.allocator import Allocator, Array, HostArray
from millstream.memory.history import Region
from millstream.memory.lease import Lease
from millstream.memory.pending import Outline, Pending, Placed
from millstream.memory.read_only import CHOSEN_BY_BUFFER, ELEMENT, Mirror, ReadOnly
from millstream.memory.spec import Layout, compacted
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

    def add_element(self, element: Any) -> None:
        """Give this view memory of its own before anything writes the bytes that it is over."""

    def add_mirror(self, mirror: Mirror) -> None:
        """Make the copy again after each write to its source."""

    def free(self, buffer: Any) -> None: ...


class Elements:
    """The fields are for the rest of the library, whose launch path reads them directly."""

    __slots__ = (
        *("__weakref__", "_array", "_layout", "_lease", "_offset", "_pending", "_read_only"),
        *("_region", "_regions", "_scalar", "_was_pending"),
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
        self._read_only: ReadOnly | None = None
        # Whether NumPy would have a scalar here, and not a 0-d array. While the number of axes is
        # unknown, it says that this is a scalar if it turns out to have none.
        self._scalar = False

    @classmethod
    def _over(cls, lease: Lease) -> Self:
        """The buffer that a new lease was allocated for."""
        block = lease.block
        assert block is not None
        return cls(lease, block.layout, 0, lease.storage, block.array)

    @classmethod
    def _awaiting(cls, lease: Lease, pending: Pending) -> Self:
        buffer = cls(lease, None, 0, lease.storage, None)
        buffer._pending = pending
        return buffer

    def __getitem__(self, key: object) -> Self:
        layout, plain = self._layout, plain_key(key)
        if layout is not None and plain is not None and not self._scalar:
            owner = self._owner()
            owner.check_thread()
            chosen, moved = index_plainly(layout, plain)
            view = self._at(chosen, self._offset + moved)
            if not chosen.shape:
                view._scalar, view._read_only = True, ELEMENT
                owner.add_element(view)
            return view
        basic = views.basic_key(key)
        if basic is None:
            return self._chosen_by_arrays(key)
        view = self._view(views.indexing(basic), views.axes_added(basic), views.is_run(basic))
        view._scalar = ... not in basic and not view._outline().ndim
        if view._scalar:
            if view._is_scalar():
                view._read_only = ELEMENT
            self._owner().add_element(view)
        return view

    def __setitem__(self, key: object, values: object) -> None:
        layout, plain = self._layout, plain_key(key)
        if isinstance(values, float) and layout is not None and layout.dtype.kind in "iu":
            values = int(values)  # As in NumPy, so that NaN and what is too large raise.
        if layout is not None and plain is not None:
            self._owner().check_thread()
            chosen, moved = index_plainly(layout, plain)
            # `x[i:j] += y` has changed the view in place by the time that Python assigns it back.
            if isinstance(values, Elements):
                given: Elements = values
                in_place = given._layout is chosen and given._offset == self._offset + moved
                if in_place and given._lease is self._lease:
                    return
            target = self._at(chosen, self._offset + moved)
        elif (basic := views.basic_key(key)) is None:
            self._op("setitem")(self, key, values)
            return
        else:
            target = self._derive(views.indexing(basic), self._outline(views.axes_added(basic)))
        if not (isinstance(values, Elements) and target._is(values)):
            self._op("copyto")(target, values, casting="unsafe")

    def _chosen_by_arrays(self, key: Any) -> Self:
        """To NumPy a scalar is as good as an int, so a key with no other arrays selects a view."""
        items = key if isinstance(key, tuple) else (key,)
        is_view = all(map(_is_basic, items))
        chosen = self._op("getitem")(self, key, out=self._room_for(items) if is_view else None)
        if any(item is ... for item in items):
            chosen._scalar = False
        if chosen._is_scalar():
            chosen._read_only = ELEMENT
        elif is_view:
            chosen._mirror(CHOSEN_BY_BUFFER, "getitem", self, (key,))
        return chosen

    def _room_for(self, items: tuple[Any, ...]) -> Self | None:
        """If NumPy's view would have gaps, memory with gaps too, of which `ravel` makes a copy."""
        known = [item for item in items if not isinstance(item, Elements) or item._is_scalar()]
        key = views.basic_key(tuple(0 if isinstance(item, Elements) else item for item in items))
        if self._layout is None or key is None or len(known) < len(items):
            return None
        view, _ = views.index(self._layout, key)
        if view.contiguous or view.repeats:
            return None
        room = compacted(view, view.shape)
        count = (room.high - room.low) // room.dtype.itemsize
        return self._op("zeros_like")(self, shape=count)._at(room, -room.low)

    def _update(self, name: str, other: object) -> Self:
        """An in-place operator, which for a scalar makes a new one."""
        op, mirror = self._op(name), self._read_only
        if self._scalar and self._outline().ndim is None and self._known() is None:
            op(self, other, out=self._unless_scalar())
        elif self._scalar:
            return op(self, other)
        elif type(mirror) is Mirror and mirror.op == "getitem" and updates_an_item(caller()):
            # `x[k] += y` is a write to `x`, though Python makes it by way of the row.
            mirror.source._check(self._owner(), True)
            target = self._twin()
            target._read_only = None
            op(self, other, out=target)
            self._op("setitem")(mirror.source, *mirror.arguments, mirror.copy)
        else:
            op(self, other, out=self)
        return self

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
        if write and self._read_only is not None:
            raise UsageError(f"{self!r} {self._read_only.reason}")

    def _op(self, name: str) -> Callable[..., Self]:
        ops: Any = (self._lease.owner or self._owner()).ops
        op: Callable[..., Self] = (self._scalar and ops._of_scalars.get(name)) or getattr(ops, name)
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

    def _outline(self, added: int | None = 0, keeps_order: bool = True) -> Outline:
        """What is certain of this buffer, or of a view of it that has `added` more axes."""
        pending, layout = self._pending, self._layout
        if pending is None:
            assert layout is not None
            dtype, ndim, contiguous = Outline(layout.dtype, len(layout.shape), layout.contiguous)
        else:
            dtype, ndim, contiguous = pending.outline
        ndim = None if ndim is None or added is None else max(0, ndim + added)
        return Outline(dtype, ndim, contiguous and keeps_order)

    def _is_scalar(self) -> bool:
        """Whether it is known to be one."""
        return self._scalar and self._outline().ndim == 0

    def _known(self) -> Layout | None:
        pending = self._pending
        if pending is not None and pending.source.layout is not None:
            _learning.call(self._learn, pending, pending.resolve())
        return self._layout

    def _learn(self, pending: Pending, place: Placed) -> None:
        if self._pending is not pending:
            return
        self._was_pending = pending  # Another thread may be in the middle of reading `_pending`.
        self._offset, self._array = place.offset, place.array
        if self._lease.owner is not None:
            self._region = self._region_of(place.layout, place.offset, pending.source.layout)
            self._regions = (self._region,)
        self._scalar = self._scalar and not place.layout.shape
        self._layout, self._pending = place.layout, None

    def _view(self, step: views.Step, added: int | None = 0, keeps_order: bool = False) -> Self:
        """The view with `added` more axes. With `keeps_order`, it is contiguous if this is."""
        outline = None if self._pending is None else self._outline(added, keeps_order)
        return self._view_as(step, outline)

    def _view_as(self, step: views.Step, outline: Outline | None) -> Self:
        """A view, which needs its outline only if the shape is dynamic. A scalar shares nothing."""
        if not self._is_scalar():
            return self._derive(step, outline)
        view = self._op("copy")(self)._derive(step, outline)
        view._scalar = view._outline().ndim == 0
        return view

    def _derive(self, step: views.Step, outline: Outline | None) -> Self:
        self._owner().check_thread()
        if self._pending is None:
            assert self._layout is not None
            layout, moved = step(self._layout)
            return self._at(layout, self._offset + moved)
        assert outline is not None
        view = self._awaiting(self._lease, self._pending.view(step, outline))
        view._read_only = self._read_only
        return view

    def _twin(self) -> Self:
        """Another buffer over the same elements."""
        return self._derive(views.whole, self._outline())

    def _duplicate(self) -> Self:
        """Another object that is this buffer in every way, as it is now."""
        other = type(self)(self._lease, self._layout, self._offset, self._region, self._array)
        other._pending, other._read_only, other._scalar = (
            self._pending,
            self._read_only,
            self._scalar,
        )
        return other

    def _unless_scalar(self) -> Self:
        """A view whose users fail if it turns out to have no axes, and so to be a scalar."""
        return self._derive(_refuse_scalar, self._outline())

    def _mirror(self, reason: str, op: str, source: "Elements", arguments: Any) -> None:
        """This is the new result of `op(source, *arguments)`, where NumPy would have a view."""
        self._read_only = mirror = Mirror(reason, op, source, arguments, self._twin())
        self._owner().add_mirror(mirror)

    def _move_to(self, other: "Elements") -> None:
        """Be the elements of `other` from now on."""
        read_only, scalar = self._read_only, self._scalar
        self.__class__ = type(other)  # A graph has a subclass.
        type(other).__init__(
            self, other._lease, other._layout, other._offset, other._region, other._array
        )
        self._pending, self._read_only, self._scalar = other._pending, read_only, scalar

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
        view = type(self)(lease, layout, offset, region, array)
        view._read_only = self._read_only
        return view

    def _region_of(self, layout: Layout, offset: int, allocated: Layout | None) -> Region:
        storage = self._lease.storage
        if allocated is not None and layout.nbytes == allocated.nbytes and not layout.repeats:
            return storage
        return storage.region(layout, offset)


def _is_basic(item: object) -> bool:
    if isinstance(item, Elements):
        dtype, ndim, _ = item._outline()
        return item._scalar and not ndim and (dtype is None or dtype.kind != "b")
    return views.basic_key((item,)) is not None


def _refuse_scalar(layout: Layout) -> views.Moved:
    if not layout.shape:
        raise ShapeError(
            "A buffer turned out to be a scalar, but it or its source was changed in place before "
            "its number of axes was known. Write `a = a + b` for `a += b` and `x[0, ...] += b` for "
            "`x[0] += b`, take a copy() of it, or await the source's numpy() first."
        )
    return layout, 0
