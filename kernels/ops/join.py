"""Ops that join or repeat arrays."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from millstream.base.errors import DTypeError, ShapeError
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Call, Op, op
from millstream.kernels.plans.cache import Plan
from millstream.memory.buffer import Buffer
from millstream.memory.spec import DType, Shape, Spec, as_shape

__all__ = ["column_stack", "concat", "concatenate", "hstack", "repeat", "stack", "tile", "vstack"]


def _join_arguments(
    arrays: object,
    axis: object = 0,
    out: object = None,
    *,
    dtype: object = None,
    casting: str = "same_kind",
) -> Call:
    if not isinstance(arrays, Iterable):
        raise DTypeError(f"Expected a list of the arrays to join, not {arrays!r}.")
    parts = tuple(arrays)
    if not parts:
        raise ShapeError("There must be at least one array to join.")
    return parts, {
        "axis": rules.optional_axis(axis),
        "dtype": rules.optional_dtype(dtype),
        "casting": rules.one_of(casting, "casting", rules.CASTINGS),
        "out": out,
    }


def _joined_dtype(parts: tuple[Spec, ...], dtype: DType | None, casting: str) -> DType:
    dtype = rules.result_type(*parts) if dtype is None else dtype
    for part in parts:
        rules.check_cast(part, dtype, casting)
    return dtype


def _infer_concatenate(*parts: Spec, axis: int | None, dtype: DType | None, casting: str) -> Spec:
    return Spec(_joined_shape(*parts, axis=axis), _joined_dtype(parts, dtype, casting))


def _joined_shape(*parts: Spec, axis: int | None, **casts: object) -> Shape:
    if axis is None:
        return (sum(part.size for part in parts),)
    return _end_to_end([part.shape for part in parts], axis)


def _end_to_end(shapes: list[Shape], axis: int) -> Shape:
    if () in shapes:
        raise ShapeError("0-d arrays have no axis to join along. Use stack().")
    first = shapes[0]
    axis = rules.positive_axis(axis, len(first))
    before, length, after = first[:axis], 0, first[axis + 1 :]
    for shape in shapes:
        if len(shape) != len(first) or shape[:axis] != before or shape[axis + 1 :] != after:
            raise ShapeError(f"The shapes must be equal, except along axis {axis}.")
        length += shape[axis]
    return (*before, length, *after)


def _joining(function: Callable[..., Any]) -> dict[str, Any]:
    """The options of an op that does as this function of NumPy's does."""

    def model(*parts: Any, axis: Any, **casts: object) -> Any:
        return function(parts, axis) if function in (np.concatenate, np.stack) else function(parts)

    return {"casting": "same_kind", "model": model, "casts_out": True}


@op(_join_arguments, _infer_concatenate, shape=_joined_shape, **_joining(np.concatenate))
def concatenate(
    *parts: Spec, out: Spec, axis: int | None, dtype: DType | None, casting: str
) -> Plan:
    """Join arrays along an axis that they have, or with `axis=None` flattened."""
    return Plan(
        lambda *parts, out: np.concatenate(parts, axis, out, casting="unsafe"),
        check=rules.range_check(*((part, out.dtype) for part in parts)),
    )


concat = concatenate


def _stacked_shape(*parts: Spec, axis: int | None, **casts: object) -> Shape:
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise ShapeError("The shapes must be equal.")
    axis = rules.positive_axis(rules.integer(axis), len(shape) + 1)
    return (*shape[:axis], len(parts), *shape[axis:])


def _stacked_dtype(parts: tuple[Spec, ...], dtype: DType | None, casting: str) -> DType:
    """NumPy makes arrays of Python scalars here, so they are not weak."""
    return _joined_dtype(tuple(Spec(part.shape, part.dtype) for part in parts), dtype, casting)


def _infer_stack(*parts: Spec, axis: int | None, dtype: DType | None, casting: str) -> Spec:
    return Spec(_stacked_shape(*parts, axis=axis), _stacked_dtype(parts, dtype, casting))


@op(_join_arguments, _infer_stack, shape=_stacked_shape, **_joining(np.stack))
def stack(*parts: Spec, out: Spec, axis: int, dtype: DType | None, casting: str) -> Plan:
    """Join arrays of one shape along a new axis."""
    before = (slice(None),) * rules.positive_axis(axis, out.ndim)

    def run(*parts: Any, out: Any) -> None:
        for position, part in enumerate(parts):
            out[*before, position, ...] = part

    return Plan(run, check=rules.range_check(*((part, out.dtype) for part in parts)))


def _stacking(name: str, widened: Callable[[Shape], Shape], axis: int) -> Op[Buffer]:
    """An op that gives each array the axes that it lacks, and then joins them."""

    def arguments(arrays: object, *, dtype: object = None, casting: str = "same_kind") -> Call:
        return _join_arguments(arrays, axis, dtype=dtype, casting=casting)

    def shape(*parts: Spec, axis: int, **casts: object) -> Shape:
        shapes = [widened(part.shape) for part in parts]
        return _end_to_end(shapes, min(axis, len(shapes[0]) - 1))

    def infer(*parts: Spec, axis: int, dtype: DType | None, casting: str) -> Spec:
        return Spec(shape(*parts, axis=axis), _stacked_dtype(parts, dtype, casting))

    def plan(*parts: Spec, out: Spec, axis: int, **options: object) -> Plan:
        along = min(axis, out.ndim - 1)

        def run(*parts: Any, out: Any) -> None:
            arrays = [each.reshape(widened(each.shape)) for each in map(np.asarray, parts)]
            np.concatenate(arrays, along, out, casting="unsafe")

        return Plan(run)

    plan.__doc__ = f"`numpy.{name}`."
    return op(arguments, infer, name=name, shape=shape, **_joining(getattr(np, name)))(plan)


hstack = _stacking("hstack", lambda shape: shape or (1,), axis=1)
vstack = _stacking("vstack", lambda shape: (1,) * (2 - len(shape)) + shape, axis=0)
column_stack = _stacking("column_stack", lambda shape: shape + (1,) * (2 - len(shape)), axis=1)


def _tile_arguments(x: Any, reps: Any) -> Call:
    return (x,), {"reps": as_shape(reps)}


def _tiling(shape: Shape, reps: Shape) -> list[tuple[int, int]]:
    """The number of copies and their length, for each axis of the result."""
    extra = len(reps) - len(shape)
    return list(zip((1,) * -extra + reps, (1,) * extra + shape, strict=True))


def _infer_tile(x: Spec, *, reps: Shape) -> Spec:
    return Spec([copies * length for copies, length in _tiling(x.shape, reps)], x.dtype)


def _tiled(x: Any, *, reps: Shape) -> Any:
    return np.tile(x, [min(each, 2) for each in reps])


@op(
    _tile_arguments,
    _infer_tile,
    casting="same_kind",
    model=_tiled,
    shape=_infer_tile,
    scalars=False,
)
def tile(x: Spec, *, out: Spec, reps: Shape) -> Plan:
    """Repeat the whole array, `reps` times along each axis."""

    def run(x: Any, *, out: Any) -> None:
        tiling = _tiling(np.shape(x), reps)
        source = [each for _, length in tiling for each in (1, length)]
        target = [each for pair in tiling for each in pair]  # Splitting axes always gives a view.
        np.copyto(out.reshape(target), np.reshape(x, source))

    return Plan(run)


def _repeat_arguments(x: object, repeats: object, axis: object = None) -> Call:
    return (x, rules.as_indices(repeats)), {"axis": rules.optional_axis(axis)}


def _infer_repeat(x: Spec, repeats: object, *, axis: int | None) -> Spec:
    counts = np.asarray(repeats)
    shape = (x.size,) if axis is None or not x.ndim else x.shape
    axis = rules.positive_axis(axis or 0, len(shape))
    if counts.dtype.kind not in "biu":
        raise DTypeError(f"repeats must be integers, not {counts.dtype}.")
    rules.check_broadcasts(counts.shape, shape[axis : axis + 1])
    if (counts < 0).any():
        raise ShapeError("repeats can't be negative.")
    length = int(np.broadcast_to(counts, shape[axis]).sum())
    return Spec((*shape[:axis], length, *shape[axis + 1 :]), x.dtype)


@op(_repeat_arguments, _infer_repeat, values=(1,), casting="same_kind")
def repeat(x: Spec, repeats: Spec, *, out: Spec, axis: int | None) -> Plan:
    """Repeat each element. Unless `repeats` is one number, the shape is dynamic."""

    def run(x: Any, repeats: Any, *, out: Any) -> None:
        out[...] = np.repeat(x, np.asarray(repeats, rules.INDEX), axis)

    return Plan(run)
