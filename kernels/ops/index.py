"""Ops that pick elements by index or mask, or set them."""

from typing import Any

import numpy as np

from millstream.base.errors import BoundsError, DTypeError, ShapeError
from millstream.kernels.launch.core import CHEAP_ELEMENTS
from millstream.kernels.ops import keys, recipes, rules
from millstream.kernels.ops.builders import Call, Route, Routed, op
from millstream.kernels.ops.choose import where
from millstream.kernels.ops.keys import Pattern
from millstream.kernels.ops.search import fill_leading
from millstream.kernels.plans.cache import Plan
from millstream.memory.buffer import Buffer, Writes
from millstream.memory.spec import Spec

__all__ = ["getitem", "setitem", "take", "take_along_axis"]

_ALL = slice(None)
_KINDS_THAT_TAKE: dict[type, str] = {bool: "biuf", int: "iuf", float: "f"}


def _take_arguments(
    x: object, indices: object, axis: object = None, out: object = None, mode: str = "raise"
) -> Call:
    return (x, rules.as_indices(indices)), {
        "axis": rules.optional_axis(axis),
        "mode": rules.one_of(mode, "mode", ("raise", "wrap", "clip")),
        "out": out,
    }


def _infer_take(x: Spec, indices: Spec, *, axis: int | None, mode: str) -> Spec:
    rules.check_indices(indices, "biu")
    shape = (x.size,) if axis is None or not x.ndim else x.shape
    axis = rules.positive_axis(axis or 0, len(shape))
    result = Spec((*shape[:axis], *indices.shape, *shape[axis + 1 :]), x.dtype)
    if result.size and not shape[axis]:
        raise BoundsError("There is nothing to take from an empty axis.")
    return result


@op(_take_arguments, _infer_take, shape=_infer_take, casting="same_kind", can_fail=True)
def take(x: Spec, indices: Spec, *, out: Spec, axis: int | None, mode: Any) -> Plan:
    """The elements at these indices along an axis, or with `axis=None` of the flattened array."""
    along, flattens = rules.positive_axis(axis or 0, max(x.ndim, 1)), axis is None and x.ndim != 1

    def run(x: Any, indices: Any, *, out: Any) -> None:
        x = np.asarray(x)
        length = x.size if flattens or not x.ndim else x.shape[along]
        if mode == "wrap" and length:  # NumPy wraps by subtracting, once for each turn.
            x.take(np.asarray(indices, rules.INDEX) % length, axis, out, mode)
        elif mode != "raise":
            x.take(indices, axis, out, mode)
        elif not (x.flags.c_contiguous or flattens or x.size <= CHEAP_ELEMENTS):
            # `take` would first copy the whole of `x`.
            out[...] = x[(slice(None),) * along + (np.asarray(indices, rules.INDEX),)]
        elif out.size <= CHEAP_ELEMENTS or not x.ndim:
            x.take(indices, axis, out, mode)
        else:
            # In "raise" mode NumPy works in a copy of `out`, to leave that as it was if it fails.
            rules.check_bounds(np.asarray(indices), length, along)
            x.take(indices, axis, out, "wrap")

    return Plan(run)


def _along_arguments(x: object, indices: object, axis: object = -1) -> Call:
    return (x, rules.as_indices(indices)), {"axis": rules.optional_axis(axis)}


def _infer_along(x: Spec, indices: Spec, *, axis: int | None) -> Spec:
    rules.check_indices(indices)
    shape = [x.size] if axis is None else list(x.shape)
    if len(shape) != indices.ndim:
        raise ShapeError(f"The indices must have {len(shape)} axes.")
    shape[rules.positive_axis(axis or 0, len(shape))] = 1
    return Spec(rules.broadcast(tuple(shape), indices.shape), x.dtype)


@op(
    _along_arguments,
    _infer_along,
    shape=_infer_along,
    casting="same_kind",
    model=np.take_along_axis,
    can_fail=True,
)
def take_along_axis(x: Spec, indices: Spec, *, out: Spec, axis: int | None) -> Plan:
    """Pick from each line along an axis by its own indices, such as those from `argsort`."""
    return Plan(
        lambda x, indices, *, out: np.copyto(out, np.take_along_axis(np.asarray(x), indices, axis))
    )


def _as_given(*operands: object, key: Pattern) -> Call:
    return operands, {"key": key}


def _infer_getitem(x: Spec, *arrays: Spec, key: Pattern) -> Spec:
    return Spec(keys.selected_shape(x, key, arrays), x.dtype)


def _chosen(x: object, *arrays: object, key: Pattern) -> Any:
    """As a model, for small arrays, which only the key's first elements and whole slices suit."""
    fitted = [
        slice(None) if type(item) is slice else 0 if type(item) is int else item for item in key
    ]
    return np.asarray(x)[keys.join(tuple(fitted), arrays)]


_GETITEM: dict[str, Any] = {"name": "getitem", "casting": "same_kind", "model": _chosen}


@op(_as_given, _infer_getitem, shape=_infer_getitem, can_fail=True, **_GETITEM)
def gather(x: Spec, *arrays: Spec, out: Spec, key: Pattern) -> Plan:
    """`x[key]`, for a key whose arrays all hold integers."""
    return Plan(lambda x, *arrays, out: np.copyto(out, np.asarray(x)[keys.join(key, arrays)]))


@op(_as_given, _infer_getitem, shape=_infer_getitem, bounded=True, can_fail=True, **_GETITEM)
def select(x: Spec, *arrays: Spec, out: Spec, key: Pattern) -> Plan:
    """`x[key]`, for a key that may hold masks."""
    return Plan(lambda x, *arrays, out: fill_leading(out, np.asarray(x)[keys.join(key, arrays)]))


select.recipe = recipes.selection


@Routed
def getitem(x: Any, key: object) -> Route:
    """`x[key]`, as a copy. With a mask in the key, the shape is dynamic."""
    pattern, arrays = keys.split(key)
    dtypes = [rules.known_dtype(each) for each in arrays]
    if any(each is None or each.kind not in "iu" for each in dtypes):
        return select, (x, *arrays), {"key": pattern}
    layout = rules.known(x)
    rows = pattern == (keys.ARRAY,) and layout is not None and layout.size and layout.shape
    if rows and rules.is_row_major(x) and rules.is_row_major(arrays[0]):  # `take` gives C order.
        return take, (x, arrays[0], 0), {}
    if isinstance(x, Buffer) and layout and any(type(e) is slice and e != _ALL for e in pattern):
        # So one plan serves any slices, and sees the lengths that decide the order of the axes.
        x = x[tuple(e if e is ... or type(e) is slice else _ALL for e in pattern if e is not None)]
        pattern = tuple(_ALL if type(item) is slice else item for item in pattern)
    return gather, (x, *arrays), {"key": pattern}


getitem.reads_lengths = False


def _setitem_arguments(x: object, key: object, values: object) -> Call:
    target = x.buffer if isinstance(x, Writes) else x
    if not isinstance(target, Buffer):
        raise DTypeError(f"setitem() changes a Buffer, not a {type(x).__name__}.")
    pattern, arrays = keys.split(key)
    # What the key spares is kept, so the output is read too.
    return (values, *arrays, target), {"key": pattern, "out": target}


def infer_setitem(values: Spec, *operands: Spec, key: Pattern) -> Spec:
    *arrays, x = operands
    shape = keys.selected_shape(x, key, arrays)
    if not any(each.dtype.kind == "b" for each in arrays):
        extra = max(0, values.ndim - len(shape))
        ones = values.shape[:extra] == (1,) * extra
        rules.check_broadcasts(values.shape[extra:] if ones else values.shape, shape)
    return Spec(x.shape, x.dtype)


@op(_setitem_arguments, infer_setitem, shape=infer_setitem, takes_out=False, can_fail=True)
def setitem(values: Spec, *operands: Spec, out: Spec, key: Pattern) -> Plan:
    """`x[key] = values`, in place. Returns `x`."""

    def run(values: Any, *operands: Any, out: Any) -> None:
        *arrays, x = operands
        if x is not out:  # The output may be staged.
            np.copyto(out, x)
        # NumPy walks indices in the order of their memory, and of repeated ones the last must win.
        indices = [np.asarray(rules.apart(each, out), order="C") for each in arrays]
        out[keys.join(key, indices)] = rules.apart(values, out)

    return Plan(run, check=rules.range_check((values, out.dtype)))


setitem.may_alias = True


@Routed
def assign(x: Buffer, key: object, values: object) -> Route:
    """`x[key] = values`. A number under a mask is an elementwise choice, which a graph can fuse."""
    layout, mask = x.layout, key.layout if isinstance(key, Buffer) else None
    if layout and mask and (mask.dtype.kind, mask.shape) == ("b", layout.shape) and layout.shape:
        kinds = _KINDS_THAT_TAKE.get(type(values), "")
        if layout.dtype.kind in kinds and layout.dtype.isnative:
            return where, (key, values, x), {"out": x}
    return setitem, (x, key, values), {}
