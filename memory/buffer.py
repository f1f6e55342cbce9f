"""Buffers: arrays in a device's memory, whose values may be yet to come."""

from collections.abc import Coroutine, Iterator
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, NoReturn, Self

import attrs
import numpy as np

from millstream.base.errors import DTypeError, ShapeError, UsageError
from millstream.memory import views
from millstream.memory.allocator import HostArray
from millstream.memory.layout import Layout
from millstream.memory.operators import Operators
from millstream.memory.outline import Outline
from millstream.memory.read_only import AS_IN_NUMPY, OF_DYNAMIC_SHAPE
from millstream.memory.spec import DType, Shape, ShapeLike, as_integers


class Buffer(Operators):
    """An array on a device. Using it submits tasks; only `numpy()` and `borrow()` wait."""

    __slots__ = ()

    @property
    def device(self) -> Any:
        """The `ms.Device` that it is on."""
        return self.owner().device

    @property
    def shape_known(self) -> bool:
        """False until the task that decides a dynamic shape has ended."""
        return self._asked_layout() is not None

    @property
    def shape(self) -> Shape:
        return self._needed("shape").shape

    @shape.setter
    def shape(self, shape: object) -> None:
        raise NoSuchAttribute("A buffer's shape can't be set. Write `x = x.reshape(shape)`.")

    @property
    def dtype(self) -> DType:
        dtype = None if self.pending is None else self.outline().dtype
        return self._needed("dtype").dtype if dtype is None else dtype

    @property
    def ndim(self) -> int:
        ndim = None if self.pending is None else self.outline().ndim
        return len(self._needed("number of axes").shape) if ndim is None else ndim

    @property
    def size(self) -> int:
        return self._needed("size").size

    @property
    def nbytes(self) -> int:
        return self._needed("size").nbytes

    def _needed(self, what: str) -> Layout:
        layout = self.layout or self._asked_layout()
        if layout is None:
            raise ShapeError(
                f"This buffer's {what} is not known yet, since it depends on values that are still "
                "to be computed. Await its numpy(), or the task that makes it, first. To go on "
                "without waiting, as a graph must, use np.count_nonzero(mask) or np.where."
            )
        return layout

    def _asked_layout(self) -> Layout | None:
        if self.pending is not None and self.lease.owner is not None:
            self.lease.owner.asked()
        return self.known_layout()

    def numpy(self) -> Coroutine[Any, Any, HostArray]:
        """Await a copy of the values as they are at this call, in the order of submission."""
        return self.owner().read(self)

    def borrow(
        self, *, write: bool = False, native: bool = False
    ) -> AbstractAsyncContextManager[Any]:
        """`async with` this for a NumPy view of the buffer's own memory, for use in the block.

        It waits for earlier tasks that conflict with it, and later ones wait for the block's end.
        With `native`, it gives the device's own array instead: on a PyTorch device, a tensor.
        """
        return self.owner().lend(self, write, native)

    def to(self, device: object, *, out: "Buffer | None" = None) -> "Buffer":
        """An ordered copy on `device`, in `out` if given. The buffer itself if it is there."""
        copy: Buffer = self.owner().copy(self, device, out)
        return copy

    def to_device(self, device: object, /, *, stream: object = None) -> "Buffer":
        """The array API standard's name for `to`."""
        if stream is not None:
            raise UsageError("to_device() takes no stream=. Call it inside `with stream:`.")
        return self.to(device)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        """The array API standard's functions. Those that make a buffer do so on this device."""
        return self.op("_array_namespace")(self, api_version)

    def __dlpack__(self, /, **options: object) -> NoReturn:
        raise ExchangeError(
            "A buffer's values may not have been computed yet, so DLPack can't export it. Export "
            "`await buffer.numpy()`, or the array that `async with buffer.borrow()` gives."
        )

    __dlpack_device__ = __dlpack__

    def __bool__(self) -> NoReturn:  # type: ignore[override]
        raise DTypeError(
            "A buffer's values may not have been computed yet, so it is neither true nor false. "
            "Use `await buffer.numpy()`, or choose with np.where. If a library asks, turn its "
            "checks off, as scikit-learn's assume_finite=True does, or give it arrays in a task: "
            "`await stream.run(function, buffer)`."
        )

    def free(self) -> None:
        """Free the memory of this buffer and all its views. Submitted tasks are not harmed."""
        if self.lease.owner is not None:
            self.lease.owner.free(self)

    def copy(self, order: str = "C", *, out: object = None, stream: object = None) -> Self:
        """A copy. As with NumPy's method, it is in C order unless `order` says otherwise."""
        return self.as_scalar_if_so(self.op("copy")(self, order, out=out, stream=stream), out)

    def astype(
        self,
        dtype: object,
        order: str = "K",
        casting: str = "unsafe",
        *,
        copy: bool = True,
        out: object = None,
        stream: object = None,
    ) -> Self:
        """A copy in another dtype. With `copy=False`, the buffer itself if it needs no change."""
        options = {
            "casting": casting,
            "copy": copy or self.is_scalar(),
            "out": out,
            "stream": stream,
        }
        return self.as_scalar_if_so(self.op("astype")(self, dtype, order, **options), out)

    def fill(self, value: object) -> None:
        """Set every element to `value`, in place. As in NumPy, a scalar stays as it is."""
        if not self.is_scalar():
            self.op("copyto")(self, value, casting="unsafe")

    def conjugate(self, out: object = None, *, stream: object = None) -> Self:
        """The complex conjugates. Of real numbers, the buffer itself, as with NumPy's method."""
        dtype = self.outline().dtype
        if out is None and dtype is not None and dtype.kind in "biuf":
            return self
        result = self.op("conjugate")(self, out=out, stream=stream)
        if out is None and dtype is None:
            result.mirror(OF_DYNAMIC_SHAPE, "_follow_if_real", self, ())
        return result

    conj = conjugate

    def reshape(self, *shape: ShapeLike, order: str = "C") -> Self:
        """A view if strides can express the new shape, and otherwise a copy."""
        if _is_fortran(order):
            return self.T.reshape(_spread(shape)[::-1]).T
        given = shape[0] if len(shape) == 1 and type(shape[0]) is tuple else shape
        if shape and (view := self.reshaped_plainly(given)) is not None:
            return view
        return self.reshaped(_spread(shape), needs_contiguous=False)

    def ravel(self, order: str = "C") -> Self:
        """With one axis: a view if the buffer is contiguous in that order, and otherwise a copy."""
        source = self.T if _is_fortran(order) else self
        view = source.reshaped_plainly((-1,))
        return source.reshaped((-1,), needs_contiguous=True) if view is None else view

    def flatten(self, order: str = "C") -> Self:
        """A copy with one axis."""
        return self.op("copy")(self.T if _is_fortran(order) else self, "C").laid_out_as((-1,))

    def transpose(self, *axes: ShapeLike | None) -> Self:
        order = None if not axes or axes[0] is None else _spread(axes)
        return self.view_by(lambda layout: views.transpose(layout, order))

    if not TYPE_CHECKING:
        T = Operators.T  # So that `dir` lists it.

    @property
    def mT(self) -> Self:
        """A view with the last two axes exchanged."""
        return self.swapaxes(-2, -1)

    @property
    def real(self) -> Self:
        """A view of the real parts."""
        return self._part(imaginary=False)

    @real.setter
    def real(self, values: object) -> None:
        self.real[...] = values

    @property
    def imag(self) -> Self:
        """A view of the imaginary parts. If there are none, zeros that can't be written."""
        dtype = self.outline().dtype
        if dtype is not None and dtype.kind == "c":
            return self._part(imaginary=True)
        copy = self.op("_imag")(self)
        copy.scalar = self.scalar
        if dtype is None:
            copy.mirror(OF_DYNAMIC_SHAPE, "_imag", self, ())
        else:
            copy.read_only = AS_IN_NUMPY
        return copy

    @imag.setter
    def imag(self, values: object) -> None:
        dtype = self.outline().dtype
        if dtype is None or dtype.kind != "c":
            raise DTypeError(f"Can't set .imag of {self!r}: it must be known to be complex.")
        self.imag[...] = values

    def _part(self, *, imaginary: bool) -> Self:
        dtype, ndim, contiguous = self.outline()
        part = dtype if dtype is None else np.empty(0, dtype).real.dtype
        outline = Outline(part, ndim, contiguous and dtype is not None and dtype.kind != "c")
        return self.view_as(lambda layout: views.complex_part(layout, imaginary), outline)

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        first, second = as_integers((axis1, axis2))
        return self.view_by(lambda layout: views.swapaxes(layout, first, second))

    def squeeze(self, axis: ShapeLike | None = None) -> Self:
        axes = None if axis is None else as_integers(axis)
        added = -len(axes) if axes is not None else 0 if self.outline().ndim == 0 else None
        return self.view_by(lambda layout: views.squeeze(layout, axes), added, True)

    def expand_dims(self, axis: ShapeLike) -> Self:
        axes = as_integers(axis)
        return self.view_by(lambda layout: views.expand_dims(layout, axes), len(axes), True)

    def __len__(self) -> int:
        shape = self._needed("length").shape
        if not shape:
            raise DTypeError("A 0-d buffer has no length.")
        return shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __hash__(self) -> int:
        if self.scalar and not (self.known_layout() and self.ndim):
            raise DTypeError(
                "A scalar buffer can't be a key or a set's member, since its value may not have "
                "been computed yet. Use `(await buffer.numpy()).item()`, or ops.unique or ops.take."
            )
        return object.__hash__(self)

    def __repr__(self) -> str:
        state = "" if self.lease.owner is not None else ", freed"
        try:
            pending, layout = self.pending, self.layout
            if pending is not None and self.lease.owner is not None:
                self.lease.owner.asked()
            if pending is not None and pending.is_published:
                layout = pending.resolve().layout
            return f"<Buffer {layout or 'of unknown shape'}{state}>"
        except ShapeError:
            return f"<Buffer, a view that doesn't fit its base{state}>"

    def __reduce__(self) -> Any:
        raise DTypeError("A buffer can't be pickled. Use buffer.copy() or `await buffer.numpy()`.")


class NoSuchAttribute(DTypeError, AttributeError):
    """One of an array's that a buffer lacks. `hasattr` expects an `AttributeError` here."""


class ExchangeError(DTypeError, BufferError):
    """Memory can't pass through DLPack. Its callers expect a `BufferError` here."""


class _Lacking:
    """Stands where an array has an attribute. `__getattr__` would slow down every other lookup."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, buffer: object, owner: type | None = None) -> NoReturn:
        raise NoSuchAttribute(
            f"A buffer has no .{self.name}. "
            "Use that inside an @ms.kernel, or on `await buffer.numpy()`."
        )


for _name in set(dir(np.ndarray)) - set(dir(Buffer)):
    if not _name.startswith("_"):
        setattr(Buffer, _name, _Lacking(_name))


def _is_fortran(order: str) -> bool:
    if order not in ("C", "F"):
        raise DTypeError(f"A buffer's elements are read in order 'C' or 'F', not {order!r}.")
    return order == "F"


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
