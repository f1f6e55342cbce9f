"""The views of a buffer that the native core leaves to Python, and its other inner workings."""

import os
from collections.abc import Callable
from typing import Any, Self

from millstream.base.errors import ClosedError, ShapeError, UsageError
from millstream.base.native import Lock
from millstream.base.sites import caller, updates_an_item
from millstream.memory import views
from millstream.memory.core import DynamicOutput, Lease, Owner, Pending, Placed, View
from millstream.memory.layout import Layout, compacted
from millstream.memory.outline import Outline
from millstream.memory.read_only import CHOSEN_BY_BUFFER, ELEMENT, OF_DYNAMIC_SHAPE, Mirror
from millstream.memory.spec import Shape

_learning = Lock()  # Any thread may ask for a shape, and so be the first to learn it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_learning.reset)


class Elements(View):
    """What the rest of the library asks of a buffer. `Buffer` adds what programs do."""

    __slots__ = ()

    @classmethod
    def over(cls, lease: Lease) -> Self:
        """The buffer that a new lease was allocated for."""
        return cls(lease, lease.storage.layout)

    @classmethod
    def awaiting(cls, lease: Lease, pending: Pending) -> Self:
        buffer = cls(lease, None)
        buffer.pending = pending
        return buffer

    @classmethod
    def of_output(cls, output: DynamicOutput) -> Self:
        return cls.awaiting(output.lease, output.pending)

    def select(self, key: object) -> Self:
        """`self[key]`, for any key."""
        basic = views.basic_key(key)
        if basic is None:
            return self._chosen_by_arrays(key)
        view = self.view_by(views.indexing(basic), views.axes_added(basic), views.is_run(basic))
        view.scalar = ... not in basic and not view.outline().ndim
        if view.scalar:
            if view.is_scalar():
                view.read_only = ELEMENT
            self.owner().add_element(view)
        return view

    def assign(self, key: object, values: object) -> None:
        """`self[key] = values`, for any key."""
        basic = views.basic_key(key)
        if basic is None:
            self.op("_assign")(self, key, values)
            return
        target = self.derive(views.indexing(basic), self.outline(views.axes_added(basic)))
        # `x[key] += y` has changed the view in place by the time that Python assigns it back.
        if not (isinstance(values, Elements) and target.is_same(values)):
            self.op("copyto")(target, values, casting="unsafe")

    def _chosen_by_arrays(self, key: object) -> Self:
        """To NumPy a scalar is as good as an int, so a key with no other arrays selects a view."""
        items = key if isinstance(key, tuple) else (key,)
        is_view = all(map(_is_basic, items))
        chosen = self.op("getitem")(self, key, out=self._room_for(items) if is_view else None)
        if any(item is ... for item in items):
            chosen.scalar = False
        if chosen.is_scalar():
            chosen.read_only = ELEMENT
        elif is_view:
            chosen.mirror(CHOSEN_BY_BUFFER, "getitem", self, (key,))
        return chosen

    def _room_for(self, items: tuple[object, ...]) -> Self | None:
        """If NumPy's view would have gaps, memory with gaps too, of which `ravel` makes a copy."""
        known = [item for item in items if not isinstance(item, Elements) or item.is_scalar()]
        key = views.basic_key(tuple(0 if isinstance(item, Elements) else item for item in items))
        if self.layout is None or key is None or len(known) < len(items):
            return None
        view, _ = views.index(self.layout, key)
        if view.contiguous or view.repeats:
            return None
        room = compacted(view, view.shape)
        count = (room.high - room.low) // room.dtype.itemsize
        return self.op("zeros_like")(self, shape=count).at(room, -room.low)

    def update(self, name: str, other: object) -> Self:
        """An in-place operator, which for a scalar makes a new one."""
        op, mirror = self.op(name), self.read_only
        if self.scalar and self.outline().ndim is None and self.known_layout() is None:
            op(self, other, out=self.unless_scalar())
        elif self.scalar:
            return op(self, other)
        elif type(mirror) is Mirror and mirror.op == "getitem" and updates_an_item(caller()):
            # `x[k] += y` is a write to `x`, though Python makes it by way of the row.
            mirror.source.check_use(self.owner(), True)
            target = self.twin()
            target.read_only = None
            op(self, other, out=target)
            self.op("setitem")(mirror.source, *mirror.arguments, mirror.copy)
        else:
            op(self, other, out=self)
        return self

    def owner(self) -> Owner:
        owner = self.lease.owner
        if owner is None:
            raise ClosedError(f"{self!r} was used after free(). Free it after its last use.")
        return owner

    def check_use(self, owner: object, write: bool = False) -> None:
        """Raise unless a task on the device of `owner` may use this buffer."""
        if self.lease.owner is not owner:
            raise UsageError(
                f"{self!r} is on {self.owner()!r}, but the task is for {owner!r}. "
                "Copy it there with buffer.to(device)."
            )
        if write and self.read_only is not None:
            raise UsageError(f"{self!r} {self.read_only.reason}")

    def op(self, name: str) -> Callable[..., Self]:
        ops = self.owner().ops
        op: Callable[..., Self] = (self.scalar and ops.of_scalars.get(name)) or getattr(ops, name)
        return op

    def is_same(self, other: "Elements") -> bool:
        """Whether both are known to be the very same elements."""
        same_place = self.layout is other.layout and self.offset == other.offset
        return self.lease is other.lease and self.layout is not None and same_place

    def outline(self, added: int | None = 0, keeps_order: bool = True) -> Outline:
        """What is certain of this buffer, or of a view of it that has `added` more axes."""
        pending, layout = self.pending, self.layout
        if pending is None:
            assert layout is not None
            dtype, ndim, contiguous = Outline(layout.dtype, len(layout.shape), layout.contiguous)
        else:
            dtype, ndim, contiguous = pending.outline
        ndim = None if ndim is None or added is None else max(0, ndim + added)
        return Outline(dtype, ndim, contiguous and keeps_order)

    def is_scalar(self) -> bool:
        """Whether it is known to be one."""
        return self.scalar and (self.layout is not None or self.outline().ndim == 0)

    def known_layout(self) -> Layout | None:
        pending = self.pending
        if pending is not None and pending.is_published:
            _learning.call(self._learn, pending, pending.resolve())
        return self.layout

    def _learn(self, pending: Pending, place: Placed) -> None:
        if self.pending is pending:
            self.settle(place.layout, place.offset, place.array)

    def view_by(self, step: views.Step, added: int | None = 0, keeps_order: bool = False) -> Self:
        """The view with `added` more axes. With `keeps_order`, it is contiguous if this is."""
        outline = None if self.pending is None else self.outline(added, keeps_order)
        return self.view_as(step, outline)

    def view_as(self, step: views.Step, outline: Outline | None) -> Self:
        """A view, which needs its outline only if the shape is dynamic. A scalar shares nothing."""
        if not self.is_scalar():
            return self.derive(step, outline)
        view = self.op("copy")(self).derive(step, outline)
        view.scalar = view.outline().ndim == 0
        return view

    def derive(self, step: views.Step, outline: Outline | None) -> Self:
        self.owner().check_thread()
        if self.pending is None:
            assert self.layout is not None
            layout, moved = step(self.layout)
            return self.at(layout, self.offset + moved)
        assert outline is not None
        view = self.awaiting(self.lease, self.pending.view(step, outline))
        view.read_only = self.read_only
        return view

    def as_scalar_if_so(self, result: Self, out: object) -> Self:
        if out is None and result is not self:
            result.scalar = self.scalar
        return result

    def reshaped(self, shape: Shape, *, needs_contiguous: bool) -> Self:
        _, ndim, contiguous = self.outline()
        layout = self.layout
        if contiguous or ndim == 0:
            as_view = True
        elif layout is None:
            as_view = ndim == 1 and not needs_contiguous
        else:
            as_view = not needs_contiguous and views.can_reshape(layout, shape)
        if as_view:
            return self.laid_out_as(shape)
        copy = self.op("copy")(self, "C")
        copy.scalar = False
        copy = copy.laid_out_as(shape)
        if layout is None:
            copy.mirror(OF_DYNAMIC_SHAPE, "_follow_reshape", self, (shape, needs_contiguous))
        return copy

    def laid_out_as(self, shape: Shape) -> Self:
        outline = None if self.pending is None else self.outline()._replace(ndim=len(shape))
        return self.view_as(lambda layout: views.reshape(layout, shape), outline)

    def twin(self) -> Self:
        """Another buffer over the same elements."""
        return self.derive(views.whole, self.outline())

    def duplicate(self) -> Self:
        """Another object that is this buffer in every way, as it is now."""
        other = type(self)(self.lease, self.layout, self.offset)
        other.pending, other.read_only, other.scalar = self.pending, self.read_only, self.scalar
        return other

    def unless_scalar(self) -> Self:
        """A view whose users fail if it turns out to have no axes, and so to be a scalar."""
        return self.derive(_refuse_scalar, self.outline())

    def mirror(self, reason: str, op: str, source: "Elements", arguments: Any) -> None:
        """This is the new result of `op(source, *arguments)`, where NumPy would have a view."""
        self.read_only = mirror = Mirror(reason, op, source, arguments, self.twin())
        self.owner().add_mirror(mirror)

    def move_to(self, other: "Elements") -> None:
        """Be the elements of `other` from now on."""
        self.__class__ = type(other)  # A graph has a subclass.
        View.__init__(self, other.lease, other.layout, other.offset)
        self.pending = other.pending


def _is_basic(item: object) -> bool:
    if isinstance(item, Elements):
        dtype, ndim, _ = item.outline()
        return item.scalar and not ndim and (dtype is None or dtype.kind != "b")
    return views.basic_key((item,)) is not None


def _refuse_scalar(layout: Layout) -> views.Moved:
    if not layout.shape:
        raise ShapeError(
            "A buffer turned out to be a scalar, but it or its source was changed in place before "
            "its number of axes was known. Write `a = a + b` for `a += b` and `x[0, ...] += b` for "
            "`x[0] += b`, take a copy() of it, or await the source's numpy() first."
        )
    return layout, 0
