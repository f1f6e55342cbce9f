"""NumPy's rules for shapes, dtypes and scalars, with the library's errors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError, UsageError
from millstream.memory.allocator import HostArray
from millstream.memory.buffer import Buffer
from millstream.memory.layout import Layout, layout_of
from millstream.memory.spec import DType, Shape, Spec, as_dtype, as_integers
from millstream.memory.views import broadcasts, normalize_axes, out_of_bounds
from millstream.streams.copies.transfers import snapshot
from millstream.streams.task import Task

INDEX = np.dtype(np.intp)
CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")


class ScalarOverflowError(DTypeError, OverflowError):
    """A Python int doesn't fit the dtype that it has to take. NumPy's is an `OverflowError`."""


def integer(value: Any, name: str = "axis") -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise DTypeError(f"{name} must be an int, not {value!r}.") from None


def optional_axis(axis: object) -> int | None:
    return None if axis is None else integer(axis)


def optional_axes(axis: Any) -> Shape | None:
    if axis is None:
        return None
    return (axis,) if type(axis) is int else as_integers(axis)


def optional_dtype(dtype: Any) -> DType | None:
    return None if dtype is None else as_dtype(dtype)


def one_of(value: object, name: str, choices: Sequence[str | None]) -> Any:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise UsageError(f"{name}= must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def order_attribute(order: object) -> dict[str, Any]:
    """Nothing for the default, so that most calls have the plainest key."""
    return {} if one_of(order, "order", (None, *"KCFA")) in (None, "K") else {"order": order}


def as_indices(indices: object) -> Any:
    """An operand that holds indices. Left to itself, an empty list would become floats."""
    if not isinstance(indices, list | tuple | range):
        return indices
    array = snapshot(indices)
    return array if array.size else array.astype(INDEX)


def known(operand: object) -> Layout | HostArray | None:
    """What has the operand's shape and dtype, if it is an array whose shape is known at submit."""
    if isinstance(operand, Task):
        operand = operand.out
    if isinstance(operand, Buffer):
        return operand.layout
    return operand if isinstance(operand, np.ndarray) else None


def known_dtype(operand: object) -> DType | None:
    if isinstance(operand, Task):
        operand = operand.out
    if isinstance(operand, Buffer):
        return operand.outline().dtype
    return operand.dtype if isinstance(operand, np.ndarray) else None


def is_row_major(operand: object) -> bool:
    """Whether its axes are known to lie in C order."""
    found = known(operand)
    if isinstance(found, np.ndarray):
        found = layout_of(found.shape, found.dtype, found.strides)
    return found is not None and found.row_major


def positive_axis(axis: int, ndim: int) -> int:
    return axis if 0 <= axis < ndim else normalize_axes((axis,), ndim)[0]


def positive_axes(axes: Any, ndim: int) -> Shape:
    return normalize_axes(as_integers(axes), ndim)


def broadcast(*shapes: Shape) -> Shape:
    if len(different := {*shapes} - {()}) < 2:
        return different.pop() if different else ()
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(
            f"Shapes {' and '.join(map(str, shapes))} can't be broadcast together: counting from "
            "the last axis, lengths must be equal or 1."
        ) from None


def check_broadcasts(shape: Shape, target: Shape) -> None:
    if not broadcasts(shape, target):
        raise ShapeError(f"Shape {shape} can't be broadcast to {target}.")


def check_indices(spec: Spec, kinds: str = "iu") -> None:
    if spec.dtype.kind not in kinds:
        raise DTypeError(f"Indices must be integers, not {spec.dtype}. Convert them with astype().")


def check_cast(source: Spec, dtype: DType, casting: Any) -> None:
    fits = source.weak and dtype.kind in "biufc" and result_type(source, Spec((), dtype)) == dtype
    if not (fits or np.can_cast(source.dtype, dtype, casting)):
        raise DTypeError(
            f"Can't cast {source.dtype} to {dtype} under casting={casting!r}. "
            "Pass casting='unsafe' to allow it."
        )


def sample(spec: Spec | None) -> Any:
    """A stand-in that NumPy promotes as it would the operand."""
    if spec is None:
        return None
    return spec.dtype.type(1).item() if spec.weak else np.ones(1, spec.dtype)


def dtype_from(function: Callable[..., object], *specs: Spec | None, **options: object) -> DType:
    """The dtype of a NumPy function's result, found by asking it."""
    try:
        return np.asarray(function(*map(sample, specs), **options)).dtype
    except (TypeError, ValueError) as error:
        raise DTypeError(f"{error}. Convert the operands with astype().") from None


def result_type(*specs: Spec) -> DType:
    try:
        return np.result_type(*map(sample, specs))
    except TypeError:
        raise DTypeError("The operands have no common dtype. Convert them with astype().") from None


def floating(spec: Spec) -> DType:
    """The dtype of a real function's result."""
    if spec.dtype.kind not in "biuf":
        raise DTypeError(f"Expected real numbers, not {spec.dtype}. Convert them with astype().")
    return spec.dtype if spec.dtype.kind == "f" else np.dtype("float64")


def working(dtype: DType) -> DType:
    """The dtype to compute in: half precision is slow on a CPU, and loses too much in a sum."""
    return np.promote_types(dtype, "float32")


def range_check(*uses: tuple[Spec | None, DType | None]) -> Callable[..., None] | None:
    """A `Plan.check` that each Python int fits its dtype, given `(spec, dtype)` per operand."""
    limits = [
        (position, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), dtype)
        for position, (spec, dtype) in enumerate(uses)
        if spec is not None and spec.weak and spec.dtype.kind == "i"
        if dtype is not None and dtype.kind in "iu"
    ]

    def check(*operands: Any) -> None:
        for position, low, high, dtype in limits:
            if not low <= operands[position] <= high:
                raise overflow(operands[position], dtype)

    return check if limits else None


def overflow(value: int, dtype: DType) -> ScalarOverflowError:
    return ScalarOverflowError(
        f"Python integer {value} is out of bounds for {dtype}. "
        "Use a wider dtype, or make the number a NumPy scalar."
    )


def check_bounds(indices: Any, length: int, axis: int = 0) -> None:
    """Raise the error that NumPy would for an index that is out of range."""
    if indices.size:
        for index in (int(indices.max()), int(indices.min())):
            if not -length <= index < length:
                raise out_of_bounds(index, length, axis)


def is_packed(spec: Spec) -> bool:
    """Whether an operand or an output is C-contiguous."""
    return spec.strides is None or as_layout(spec).contiguous


def as_layout(spec: Spec) -> Layout:
    return layout_of(spec.shape, spec.dtype, spec.strides)


def apart(operand: Any, out: Any) -> Any:
    """The operand, or a copy of it if writing `out` might change it."""
    shares = type(operand) is np.ndarray and np.may_share_memory(operand, out)
    return operand.copy() if shares else operand
