"""Ops that sort, or find elements."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from millstream.base.errors import ShapeError, UsageError
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Call, Op, one_operand, op
from millstream.kernels.plans.cache import Plan
from millstream.memory.buffer import Buffer
from millstream.memory.spec import Shape, Spec
from millstream.streams.copies.transfers import snapshot
from millstream.streams.task import Task

__all__ = ["argsort", "argwhere", "flatnonzero", "nonzero", "searchsorted", "sort", "unique"]

_KINDS = (None, "quicksort", "heapsort", "mergesort", "stable")


def fill_leading(out: Any, values: Any) -> Shape:
    """Put a bounded op's result at the start of its output, and give the shape to trim that to."""
    shape: Shape = np.shape(values)
    out.reshape(-1)[: np.size(values)].reshape(shape)[...] = values
    return shape


def _sort_arguments(
    x: object, axis: object = -1, kind: object = None, *, stable: object = None
) -> Call:
    if rules.one_of(kind, "kind", _KINDS) is not None and stable is not None:
        raise UsageError("kind= and stable= both choose the method. Pass only one.")
    return (x,), {"axis": rules.optional_axis(axis), "stable": bool(stable) or kind in _KINDS[-2:]}


def _infer_sort(x: Spec, *, axis: int | None, stable: bool) -> Spec:
    if axis is None:
        return Spec((x.size,), x.dtype)
    rules.positive_axis(axis, x.ndim)
    return x


@op(
    _sort_arguments,
    _infer_sort,
    shape=_infer_sort,
    inline=False,
    casting="same_kind",
    model=np.sort,
)
def sort(x: Spec, *, out: Spec, axis: int | None, stable: bool) -> Plan:
    """A sorted copy: along the last axis by default, and with `axis=None` flattened."""

    def run(x: Any, *, out: Any) -> None:
        out.reshape(np.shape(x))[...] = x
        out.sort(axis or 0, stable=stable)

    return Plan(run)


def _infer_argsort(x: Spec, *, axis: int | None, stable: bool) -> Spec:
    at_least_1d = Spec(x.shape or (1,), rules.INDEX)
    return _infer_sort(at_least_1d, axis=axis, stable=stable)


@op(_sort_arguments, _infer_argsort, shape=_infer_argsort, inline=False, casting="same_kind")
def argsort(x: Spec, *, out: Spec, axis: int | None, stable: bool) -> Plan:
    """The indices that would sort the array."""
    return Plan(lambda x, *, out: np.copyto(out, np.argsort(x, axis, stable=stable)))


def _search_arguments(x: object, values: object, side: str = "left") -> Call:
    return (x, values), {"side": rules.one_of(side, "side", ("left", "right"))}


def _infer_search(x: Spec, values: Spec, *, side: str) -> Spec:
    if x.ndim != 1:
        raise ShapeError("The sorted array must have one axis.")
    return Spec(values.shape, rules.INDEX)


@op(_search_arguments, _infer_search, shape=_infer_search, inline=False, casting="same_kind")
def searchsorted(x: Spec, values: Spec, *, out: Spec, side: object) -> Plan:
    """Where each value would go in a sorted array, to keep it sorted."""
    return Plan(lambda x, values, *, out: np.copyto(out, x.searchsorted(values, side)))


def _nonzero_arguments(x: object) -> Call:
    x = snapshot(x) if isinstance(x, list | tuple) else x
    buffer = x.out if isinstance(x, Task) else x
    ndim = buffer.outline().ndim if isinstance(buffer, Buffer) else getattr(x, "ndim", None)
    return (x,), {"ndim": 1 if ndim is None else ndim}


def _infer_nonzero(x: Spec, *, ndim: int) -> tuple[Spec, ...]:
    if not x.ndim:
        raise ShapeError("A 0-d array has no indices. Use flatnonzero().")
    if x.ndim != ndim:
        raise ShapeError(
            "The operand's number of axes was not known at submit, so it was taken to be 1. Use "
            "flatnonzero() or argwhere(), whose one output suits any shape."
        )
    return (Spec((x.size,), rules.INDEX),) * ndim


@op(
    _nonzero_arguments,
    _infer_nonzero,
    Op[tuple[Buffer, ...]],
    bounded=True,
    outputs=lambda x, *, ndim: ndim,
    casting="same_kind",
)
def nonzero(x: Spec, *, out: tuple[Spec, ...], ndim: int) -> Plan:
    """The indices of the elements that are not zero: a tuple, with a buffer for each axis."""
    return Plan(lambda x, *, out: list(map(fill_leading, out, x.nonzero())))


def _finding(bound: Callable[[Spec], Spec], model: Any = None) -> Callable[[Any], Op[Buffer]]:
    return op(one_operand, bound, shape=bound, model=model, bounded=True, casting="same_kind")


@_finding(lambda x: Spec((x.size,), rules.INDEX))
def flatnonzero(x: Spec, *, out: Spec) -> Plan:
    """The indices, in the flattened array, of the elements that are not zero."""
    return Plan(lambda x, *, out: fill_leading(out, np.flatnonzero(x)))


@_finding(lambda x: Spec((x.size, x.ndim), rules.INDEX), lambda x: np.argwhere(np.ones(x.shape)))
def argwhere(x: Spec, *, out: Spec) -> Plan:
    """The indices of the elements that are not zero, one row for each."""
    return Plan(lambda x, *, out: fill_leading(out, np.argwhere(x)))


class _Unique(Op[Any]):
    if TYPE_CHECKING:

        @overload  # type: ignore[override]
        def __call__(
            self,
            x: object,
            return_index: Literal[False] = False,
            return_inverse: Literal[False] = False,
            return_counts: Literal[False] = False,
            axis: Any = None,
            **keywords: Any,
        ) -> Buffer: ...
        @overload
        def __call__(self, x: object, *args: Any, **keywords: Any) -> tuple[Buffer, ...]: ...
        def __call__(self, *args: Any, **keywords: Any) -> Any: ...


def _unique_arguments(
    x: object,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: object = None,
    *,
    equal_nan: bool = True,
) -> Call:
    return (x,), {
        "return_index": bool(return_index),
        "return_inverse": bool(return_inverse),
        "return_counts": bool(return_counts),
        "axis": rules.optional_axis(axis),
        "equal_nan": bool(equal_nan),
    }


def _unique_outputs(x: Spec | None, *, axis: int | None, equal_nan: bool, **extras: bool) -> Any:
    return 1 + sum(extras.values()) if any(extras.values()) else None


def _infer_unique(x: Spec, *, axis: int | None, equal_nan: bool, **extras: bool) -> Any:
    length = x.size if axis is None else x.shape[rules.positive_axis(axis, x.ndim)]
    values = Spec(x.shape if axis is not None else (length,), x.dtype)
    indices = [Spec((length,), rules.INDEX)] * sum(extras.values())
    return (values, *indices) if indices else values


@op(
    _unique_arguments,
    _infer_unique,
    _Unique,
    inline=False,
    bounded=True,
    outputs=_unique_outputs,
    casting="same_kind",
)
def unique(x: Spec, *, out: Any, **options: Any) -> Plan:
    """The distinct values in order, and if asked their first indices, the inverse and counts."""

    def run(x: Any, *, out: Any) -> Any:
        found = np.unique(x, **options)
        if isinstance(out, tuple):
            return list(map(fill_leading, out, found))
        return fill_leading(out, found)

    return Plan(run)
