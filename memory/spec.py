"""What an array is (`Spec`) and how it lies in memory (`Layout`)."""

import functools
import importlib
import math
import operator
import threading
import weakref
from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeAlias

import attrs
import numpy as np
from numpy.typing import DTypeLike

from millstream.base.errors import DTypeError, ShapeError

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
DType: TypeAlias = np.dtype[Any]

ALIGNMENT = 512
_MOST_AXES = 64  # NumPy's.
_MOST_ELEMENTS = 2**56  # Strides must fit in 63 bits.


def as_integers(values: ShapeLike) -> Shape:
    """An int, or a sequence of them, as a tuple."""
    try:
        if isinstance(values, Iterable) and getattr(values, "ndim", None) != 0:
            return tuple(map(operator.index, values))
        return (operator.index(values),)  # type: ignore[arg-type]
    except TypeError:
        raise DTypeError(f"Expected an int or a sequence of ints, not {values!r}.") from None


def as_shape(shape: ShapeLike) -> Shape:
    lengths = as_integers(shape)
    if any(length < 0 for length in lengths):
        raise ShapeError(f"A shape can't hold a negative length, as {lengths} does.")
    if len(lengths) > _MOST_AXES:
        raise ShapeError(f"A shape can have {_MOST_AXES} axes at most, not {len(lengths)}.")
    if 0 in lengths and math.prod(filter(None, lengths)) >= _MOST_ELEMENTS:
        raise ShapeError(f"The shape {lengths} is too large for an array, even an empty one.")
    return lengths


def bfloat16() -> DType:
    """NumPy has this dtype only through ml_dtypes, which is imported when it is first named."""
    try:
        scalar: type[np.generic] = importlib.import_module("ml_dtypes").bfloat16
    except ImportError as error:
        raise DTypeError(
            f"bfloat16 needs ml_dtypes, which can't be imported ({error}). "
            "Install it with: pip install 'millstream[bfloat16]'"
        ) from error
    return np.dtype(scalar)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def kind_of(dtype: DType) -> str:
    """`dtype.kind`, but "f" for bfloat16, which NumPy takes for raw bytes."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def as_dtype(dtype: DTypeLike) -> DType:
    if isinstance(dtype, str) and dtype == "bfloat16":
        return bfloat16()
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError):
        raise DTypeError(f"{dtype!r} is not a dtype. Use one like 'float32' or 'int64'.") from None
    if found.hasobject or not found.itemsize or found.subdtype:
        raise DTypeError(
            f"A buffer can't hold dtype {found}: its elements must be plain, fixed-size values. "
            "Convert the data to a numeric dtype, or pass it to a plain function."
        )
    return found


@attrs.frozen(repr=False)
class Spec:
    """The shape and dtype of an array.

    An operand's spec also has its `strides` in bytes, and is `weak` if the operand is a Python
    scalar, whose dtype yields to the other operands'.
    """

    shape: Shape = attrs.field(converter=as_shape)
    dtype: DType = attrs.field(converter=as_dtype)
    strides: Shape | None = attrs.field(default=None, kw_only=True, eq=False)
    weak: bool = attrs.field(default=False, kw_only=True, eq=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@attrs.define(eq=False, repr=False)
class Layout:
    """A spec with strides. Layouts are interned, so that keys made of them hash by identity."""

    shape: Shape
    dtype: DType
    strides: Shape
    contiguous: bool
    row_major: bool  # Whether its axes lie in memory in C order, if maybe with gaps or reversed.
    repeats: bool  # Whether two of its elements may be the same bytes, as in a broadcast.
    size: int
    nbytes: int
    padded: int  # The size of the pool block that holds it.
    # The bytes that it spans, relative to its first element. `low` is negative if a stride is.
    low: int
    high: int

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype, strides=self.strides)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


_interned: weakref.WeakValueDictionary[tuple[Shape, DType, Shape], Layout]
_interned = weakref.WeakValueDictionary()
_interning = threading.RLock()


@functools.lru_cache(maxsize=1024)
def layout_of(shape: Shape, dtype: DType, strides: Shape | None = None) -> Layout:
    """The layout with these strides, by default C order's."""
    itemsize, size = dtype.itemsize, math.prod(shape)
    own: Shape = ()
    packed, contiguous, low, high = itemsize, True, 0, itemsize
    for axis in range(len(shape) - 1, -1, -1):
        length, stride = shape[axis], packed
        # The stride of an axis of length 1 means nothing, and must not tell layouts apart.
        if strides is not None and size and length > 1 and strides[axis] != packed:
            stride, contiguous = strides[axis], False
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
        own = (stride, *own)
        packed *= length or 1
    nbytes = size * itemsize
    padded = round_up(nbytes or 1, ALIGNMENT)
    row_major, repeats = (True, False) if contiguous else _arrangement(shape, own, itemsize)
    made = Layout(
        shape, dtype, own, contiguous, row_major, repeats, size, nbytes, padded, low, size and high
    )
    with _interning:
        return _interned.setdefault((shape, dtype, own), made)


def _arrangement(shape: Shape, strides: Shape, itemsize: int) -> tuple[bool, bool]:
    axes = [(abs(step), length) for step, length in zip(strides, shape, strict=True) if length > 1]
    rising, extent, repeats = sorted(axes), itemsize, False
    for step, length in rising:
        repeats |= step < extent
        extent += step * (length - 1)
    return axes == rising[::-1], repeats


def memory_order(shape: Shape, strides: Shape) -> Shape:
    """The axes, from the outermost in memory to the innermost."""
    long = [axis for axis, length in enumerate(shape) if length > 1]
    ordered = iter(sorted(long, key=lambda axis: -abs(strides[axis])))
    return tuple(next(ordered) if length > 1 else axis for axis, length in enumerate(shape))


def dense(shape: Shape, dtype: DType, order: Shape) -> Layout:
    """The layout with no gaps whose axes lie in this order, the outermost first."""
    strides, stride = [0] * len(shape), dtype.itemsize
    for axis in reversed(order):
        strides[axis] = stride
        stride *= shape[axis]
    return layout_of(shape, dtype, tuple(strides))


def layout_like(array: Any, dtype: DType | None = None) -> Layout:
    """The layout of a copy of an array or a layout, which keeps its order as NumPy's "K" does."""
    shape, dtype = array.shape, array.dtype if dtype is None else dtype
    if len(shape) < 2 or (array.row_major if type(array) is Layout else array.flags.c_contiguous):
        return layout_of(shape, dtype)
    return dense(shape, dtype, memory_order(shape, array.strides))


def compacted(layout: Layout, shape: Shape) -> Layout:
    """A layout of this shape that takes little room, and has gaps, repeats and reversed axes just
    where the other has. So NumPy takes the same ways through both."""
    strides, step, extent = [0] * len(shape), layout.dtype.itemsize, layout.dtype.itemsize
    for axis in reversed(memory_order(layout.shape, layout.strides)):
        stride, length = layout.strides[axis], layout.shape[axis]
        if stride and length > 1:
            if abs(stride) != extent:
                step += layout.dtype.itemsize
            strides[axis], extent = step if stride > 0 else -step, abs(stride) * length
            step *= shape[axis]
    return layout_of(shape, layout.dtype, tuple(strides))


def has_padding(dtype: DType) -> bool:
    """Whether its elements have bytes that belong to no field, which NumPy's copies skip."""
    if dtype.names is None:
        return False
    fields = [dtype[name] for name in dtype.names]
    gaps = sum(each.itemsize for each in fields) != dtype.itemsize
    return gaps or any(has_padding(each.base) for each in fields)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
