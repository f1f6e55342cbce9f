"""Buffers: arrays in a device's memory, whose values may be yet to come."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, Self

import attrs

from millstream.base.errors import ClosedError, DTypeError, ShapeError, UsageError
from millstream.memory import views
from millstream.memory.allocator import Allocator, Array, HostArray
from millstream.memory.history import Region
from millstream.memory.lease import Lease
from millstream.memory.operators import Operators
from millstream.memory.pending import DynamicShape, Pending, Placed
from millstream.memory.spec import DType, Layout, Shape, ShapeLike, as_integers


class Owner(Protocol):
    """What a buffer asks of its device."""

    _allocator: Allocator
    _ops: object  # Has each built-in op as an attribute.

    def _check_thread(self) -> None: ...
    def _read(self, buffer: "Buffer") -> Coroutine[Any, Any, HostArray]: ...
    def _lend(self, buffer: "Buffer", write: bool) -> AbstractAsyncContextManager[HostArray]: ...
    def _copy(self, buffer: "Buffer", device: Any, out: "Buffer | None") -> "Buffer": ...


class Buffer(Operators):
    """An array on a device. Using it submits tasks; only `numpy()` and `borrow()` wait.

    The underscored fields are for the rest of the library, whose launch path reads them directly.
    """

    __slots__ = ("__weakref__", "_array", "_layout", "_lease", "_offset", "_pending", "_region")

    def __init__(
        self, lease: Lease, layout: Layout | None, offset: int, region: Region, array: Array
    ) -> None:
        self._lease = lease
        self._layout = layout
        self._offset = offset
        self._region = region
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

    @property
    def device(self) -> Any:
        """The `ms.Device` that it is on."""
        return self._owner()

    @property
    def shape(self) -> Shape | None:
        """None until the producer of a dynamic shape has ended."""
        layout = self._known()
        return layout.shape if layout else None

    @property
    def dtype(self) -> DType | None:
        layout = self._known()
        if self._pending is not None:
            return self._pending.source.dtype
        return layout.dtype if layout else None

    @property
    def ndim(self) -> int | None:
        layout = self._known()
        return len(layout.shape) if layout else None

    @property
    def size(self) -> int | None:
        layout = self._known()
        return layout.size if layout else None

    @property
    def nbytes(self) -> int | None:
        layout = self._known()
        return layout.nbytes if layout else None

    def numpy(self) -> Coroutine[Any, Any, HostArray]:
        """Await a copy of the values as they are at this call, in the order of submission."""
        return self._owner()._read(self)

    def borrow(self, *, write: bool = False) -> AbstractAsyncContextManager[HostArray]:
        """`async with` this for a NumPy view of the buffer's own memory, valid in the block.

        It waits for earlier tasks that conflict with it, and later ones wait for the block's end.
        """
        return self._owner()._lend(self, write)

    def to(self, device: Any, *, out: "Buffer | None" = None) -> "Buffer":
        """An ordered copy on `device`, in `out` if given. The buffer itself if it is there."""
        return self._owner()._copy(self, device, out)

    def free(self) -> None:
        """Free the memory of this buffer and all its views. Submitted tasks are not harmed."""
        if self._lease.owner is not None:
            self._lease.owner._check_thread()
            self._lease.free()

    def reshape(self, *shape: ShapeLike) -> Self:
        """A view if strides can express the new shape, and otherwise a copy."""
        lengths = _spread(shape)
        if self._pending is None:
            assert self._layout is not None
            as_view = views.can_reshape(self._layout, lengths)
        else:
            as_view = self._pending.contiguous
        source = self if as_view else self._op("copy")(self)
        return source._view(lambda layout: views.reshape(layout, lengths), keeps_order=True)

    def flatten(self) -> Self:
        """The same as `reshape(-1)`: unlike NumPy's, a view where it can be."""
        return self.reshape(-1)

    ravel = flatten

    def transpose(self, *axes: ShapeLike | None) -> Self:
        order = None if not axes or axes[0] is None else _spread(axes)
        return self._view(lambda layout: views.transpose(layout, order))

    @property
    def T(self) -> Self:
        return self.transpose()

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        first, second = as_integers((axis1, axis2))
        return self._view(lambda layout: views.swapaxes(layout, first, second))

    def squeeze(self, axis: ShapeLike | None = None) -> Self:
        axes = None if axis is None else as_integers(axis)
        return self._view(lambda layout: views.squeeze(layout, axes), keeps_order=True)

    def expand_dims(self, axis: ShapeLike) -> Self:
        axes = as_integers(axis)
        return self._view(lambda layout: views.expand_dims(layout, axes), keeps_order=True)

    def __getitem__(self, key: object) -> Self:
        basic = views.basic_key(key)
        if basic is None:
            return self._op("getitem")(self, key)
        return self._view(lambda layout: views.index(layout, basic), keeps_order=_is_run(basic))

    def __setitem__(self, key: object, values: object) -> None:
        if views.basic_key(key) is None:
            self._op("setitem")(self, key, values)
            return
        target = self[key]
        # `x[i] += y` has changed the view in place by the time that Python assigns it back.
        if not (isinstance(values, Buffer) and target._is(values)):
            self._op("copyto")(target, values, casting="unsafe")

    def __len__(self) -> int:
        shape = self.shape
        if shape is None:
            raise ShapeError("The buffer's length is not known yet. Await its numpy() first.")
        if not shape:
            raise DTypeError("A 0-d buffer has no length.")
        return shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        state = "" if self._lease.owner is not None else ", freed"
        try:
            ready = self._pending is None or self._pending.source.layout is not None
            return (
                f"<Buffer {self._place().resolve().layout if ready else 'of unknown shape'}{state}>"
            )
        except ShapeError:
            return f"<Buffer, a view that doesn't fit its base{state}>"

    def __reduce__(self) -> Any:
        raise DTypeError("A buffer can't be pickled. Use buffer.copy() or `await buffer.numpy()`.")

    def _owner(self) -> Owner:
        owner: Owner | None = self._lease.owner
        if owner is None:
            raise ClosedError(f"{self!r} was used after free(). Free it after its last use.")
        return owner

    def _check(self, device: object, *, write: bool = False) -> None:
        """Raise unless a task on `device` may use this buffer."""
        if self._owner() is not device:
            raise UsageError(
                f"{self!r} is on {self.device!r}, but the task is for {device!r}. "
                "Copy it there with buffer.to(device)."
            )
        if write and not self._lease.writable:
            raise UsageError(f"{self!r} wraps a read-only array. Write to a copy() of it.")

    def _op(self, name: str) -> Callable[..., Self]:
        op: Callable[..., Self] = getattr((self._lease.owner or self._owner())._ops, name)
        return op

    def _place(self) -> Placed | Pending:
        if self._pending is not None:
            return self._pending
        assert self._layout is not None
        return Placed(self._layout, self._offset, self._array)

    def _is(self, other: "Buffer") -> bool:
        """Whether both are known to be the very same elements."""
        same_place = self._layout is other._layout and self._offset == other._offset
        return self._lease is other._lease and self._layout is not None and same_place

    def _known(self) -> Layout | None:
        pending = self._pending
        if pending is not None and pending.source.layout is not None:
            layout, self._offset, self._array = pending.resolve()
            if self._lease.owner is not None:
                self._region = self._region_of(layout, self._offset, pending.source.layout)
            self._layout, self._pending = layout, None
        return self._layout

    def _view(self, step: views.Step, *, keeps_order: bool = False) -> Self:
        self._owner()._check_thread()
        if self._pending is not None:
            return self._awaiting(self._lease, self._pending.view(step, keeps_order=keeps_order))
        assert self._layout is not None
        layout, moved = step(self._layout)
        return self._at(layout, self._offset + moved)

    def _at(self, layout: Layout, offset: int) -> Self:
        """Another view of the same allocation, `offset` bytes from its start."""
        lease = self._lease
        assert lease.block is not None
        array = self._owner()._allocator.array(lease.block.segment, lease.base + offset, layout)
        region = self._region_of(layout, offset, lease.block.layout)
        return type(self)(lease, layout, offset, region, array)

    def _region_of(self, layout: Layout, offset: int, allocated: Layout | None) -> Region:
        storage = self._lease.storage
        # A view never holds an element twice, so one with as many bytes as its base has them all.
        if allocated is not None and layout.nbytes == allocated.nbytes:
            return storage
        return storage.region(layout, offset)


def _spread(values: tuple[Any, ...]) -> Shape:
    """Arguments given either as `f(2, 3)` or as `f((2, 3))`."""
    return as_integers(values[0] if len(values) == 1 else values)


def _is_run(key: views.BasicKey) -> bool:
    """Whether the key takes one stretch of rows, so that what was contiguous stays so."""
    return len(key) == 1 and not (isinstance(key[0], slice) and key[0].step not in (None, 1))


@attrs.frozen
class Writes:
    """A buffer that the task changes in place."""

    buffer: Buffer


def writes(buffer: Buffer) -> Writes:
    """Declare that a function or kernel changes this argument in place."""
    if not isinstance(buffer, Buffer):
        raise DTypeError(
            f"ms.writes() takes a Buffer, not a {type(buffer).__name__}. "
            "Make one with stream.upload(array) or dev.wrap(array)."
        )
    return Writes(buffer)
