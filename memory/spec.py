"""What an array is: its shape and its dtype."""

import importlib
import math
import operator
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
        if type(values) is int:
            return (values,)
        if type(values) is tuple or (
            isinstance(values, Iterable) and getattr(values, "ndim", None) != 0
        ):
            return tuple(map(operator.index, values))
        return (operator.index(values),)  # type: ignore[arg-type]
    except TypeError:
        raise DTypeError(f"Expected an int or a sequence of ints, not {values!r}.") from None


def as_shape(shape: ShapeLike) -> Shape:
    lengths = as_integers(shape)
    if lengths and min(lengths) < 0:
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


def has_padding(dtype: DType) -> bool:
    """Whether its elements have bytes that belong to no field, which NumPy's copies skip."""
    if dtype.names is None:
        return False
    fields = [dtype[name] for name in dtype.names]
    gaps = sum(each.itemsize for each in fields) != dtype.itemsize
    return gaps or any(has_padding(each.base) for each in fields)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
