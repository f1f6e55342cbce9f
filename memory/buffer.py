"""Buffers: arrays in a device's memory, whose values may be yet to come."""

from collections.abc import Coroutine, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Self

import attrs

from millstream.base.errors import DTypeError, ShapeError
from millstream.memory import views
from millstream.memory.allocator import HostArray
from millstream.memory.elements import Elements
from millstream.memory.operators import Operators
from millstream.memory.spec import DType, Shape, ShapeLike, as_integers


class Buffer(Elements, Operators):
    """An array on a device. Using it submits tasks; only `numpy()` and `borrow()` wait."""

    __slots__ = ()

    @property
    def device(self) -> Any:
        """The `ms.Device` that it is on."""
        return self._owner().device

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
        return self._owner().read(self)

    def borrow(
        self, *, write: bool = False, native: bool = False
    ) -> AbstractAsyncContextManager[Any]:
        """`async with` this for a NumPy view of the buffer's own memory, valid in the block.

        It waits for earlier tasks that conflict with it, and later ones wait for the block's end.
        With `native`, it gives the device's own array instead: on a PyTorch device, a tensor.
        """
        return self._owner().lend(self, write, native)

    def to(self, device: Any, *, out: "Buffer | None" = None) -> "Buffer":
        """An ordered copy on `device`, in `out` if given. The buffer itself if it is there."""
        copy: Buffer = self._owner().copy(self, device, out)
        return copy

    def free(self) -> None:
        """Free the memory of this buffer and all its views. Submitted tasks are not harmed."""
        if self._lease.owner is not None:
            self._lease.owner.check_thread()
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

    @property
    def mT(self) -> Self:
        """A view with the last two axes exchanged."""
        return self.swapaxes(-2, -1)

    @property
    def real(self) -> Self:
        """A view of the real parts. If the shape is dynamic, a copy."""
        return self._part("real")

    @real.setter
    def real(self, values: object) -> None:
        self._set_part("real", values)

    @property
    def imag(self) -> Self:
        """A view of the imaginary parts. If there are none or the shape is dynamic, a copy."""
        return self._part("imag")

    @imag.setter
    def imag(self, values: object) -> None:
        self._set_part("imag", values)

    def _has_view(self, part: str) -> bool:
        return self._layout is not None and (part == "real" or self._layout.dtype.kind == "c")

    def _part(self, part: str) -> Self:
        if not self._has_view(part):
            return self._op(part)(self)
        return self._view(lambda layout: views.complex_part(layout, part == "imag"))

    def _set_part(self, part: str, values: object) -> None:
        if not self._has_view(part):
            raise DTypeError(f"Can't set .{part} of {self!r}: it must be complex, of known shape.")
        self._part(part)[...] = values

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        first, second = as_integers((axis1, axis2))
        return self._view(lambda layout: views.swapaxes(layout, first, second))

    def squeeze(self, axis: ShapeLike | None = None) -> Self:
        axes = None if axis is None else as_integers(axis)
        return self._view(lambda layout: views.squeeze(layout, axes), keeps_order=True)

    def expand_dims(self, axis: ShapeLike) -> Self:
        axes = as_integers(axis)
        return self._view(lambda layout: views.expand_dims(layout, axes), keeps_order=True)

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


def _spread(values: tuple[Any, ...]) -> Shape:
    """Arguments given either as `f(2, 3)` or as `f((2, 3))`."""
    return as_integers(values[0] if len(values) == 1 else values)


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
