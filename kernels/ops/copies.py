"""Ops that copy, convert or zero."""

from typing import Any, overload

import numpy as np

from millstream.base.errors import DTypeError, UsageError
from millstream.base.sites import Site, caller
from millstream.kernels.launch.call import stream_for
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Call, Viewing, one_operand, op
from millstream.kernels.ops.docstrings import Documented
from millstream.kernels.plans.cache import Plan
from millstream.memory import views
from millstream.memory.buffer import Buffer, Writes
from millstream.memory.read_only import OF_DYNAMIC_SHAPE
from millstream.memory.spec import DType, Spec, as_dtype
from millstream.streams.copies.transfers import CleanRequest
from millstream.streams.core import BaseStream, Launchable
from millstream.streams.stream import Stream
from millstream.streams.task import Task

__all__ = ["ascontiguousarray", "astype", "atomic_clean", "copy", "copyto"]


class _AtomicClean(Launchable, Documented):
    """Zero any buffers in one task."""

    name = "atomic_clean"

    def __init__(self) -> None:
        self.document(self.name, self.__doc__, self.__call__, [])

    @overload
    def __call__(self, buffer: Buffer, /, *, stream: Stream | None = None) -> Buffer: ...
    @overload
    def __call__(
        self, first: Buffer, second: Buffer, /, *others: Buffer, stream: Stream | None = None
    ) -> tuple[Buffer, ...]: ...
    def __call__(self, *buffers: Buffer, stream: Stream | None = None) -> Any:
        return self.submit_to(stream_for(stream, *buffers), buffers, {}, caller()).out

    def submit_to(
        self, stream: BaseStream, args: tuple[object, ...], kwargs: dict[str, Any], site: Site
    ) -> Task:
        if kwargs:
            raise UsageError(f"atomic_clean takes only buffers, not {', '.join(kwargs)}.")
        return stream.context.take(CleanRequest(stream, args, site))


atomic_clean = _AtomicClean()


def assign(x: Any, *, out: Any) -> None:
    # Left to itself, np.copyto mishandles an overlap of 1-D arrays whose strides differ.
    np.copyto(out, rules.apart(x, out), "unsafe")


_COPYING: dict[str, Any] = {"elementwise": True, "casting": "same_kind", "scalars": False}


def _copy_arguments(x: object, order: str = "K") -> Call:
    return (x,), rules.order_attribute(order)


def _copied(x: Any, *, order: Any = "K", **others: object) -> Any:
    return np.empty_like(x, order=order)


@op(_copy_arguments, lambda x, order="K": x, arity=1, model=_copied, **_COPYING)
def copy(x: Spec, *, out: Spec, order: str = "K") -> Plan:
    """A copy, whose axes lie in memory as those of `x` do, unless `order` says otherwise."""
    return Plan(assign, check=rules.range_check((x, out.dtype)))


def _infer_contiguous(x: Spec) -> Spec:
    return Spec(x.shape or (1,), x.dtype)


@op(one_operand, _infer_contiguous, Viewing, model=np.ascontiguousarray, **_COPYING)
def ascontiguousarray(x: Spec, *, out: Spec) -> Plan:
    """`x` in C order, with at least one axis. It is a copy only if it has to be."""
    return Plan(assign, check=rules.range_check((x, out.dtype)))


@ascontiguousarray.views
def _contiguous(x: Buffer) -> Buffer | None:
    _, ndim, contiguous = x.outline()
    if ndim == 0:
        return x.reshape(1)
    if contiguous:
        return x if ndim else x.view_by(views.at_least_1d, None, True)
    if x.layout is not None:
        return None
    copy = ascontiguousarray.copying(x)
    copy.mirror(OF_DYNAMIC_SHAPE, "_follow_reshape", x, ((-1,), True))
    return copy


def _astype_arguments(
    x: Any, dtype: Any, order: str = "K", *, casting: str = "unsafe", copy: bool = True
) -> Call:
    return (x,), {
        "dtype": as_dtype(dtype),
        "casting": rules.one_of(casting, "casting", rules.CASTINGS),
        **rules.order_attribute(order),
        **({} if copy else {"copy": False}),
    }


def _infer_astype(x: Spec, *, dtype: DType, casting: str, **others: object) -> Spec:
    rules.check_cast(x, dtype, casting)
    return Spec(x.shape, dtype)


@op(_astype_arguments, _infer_astype, Viewing, model=_copied, **_COPYING)
def astype(x: Spec, *, out: Spec, dtype: DType, **others: object) -> Plan:
    """A copy in another dtype. With `copy=False`, `x` itself if it needs no change."""
    return Plan(assign, check=rules.range_check((x, dtype)))


@astype.views
def _unchanged(
    x: Buffer, *, dtype: DType, casting: str, order: str = "K", copy: bool = True
) -> Buffer | None:
    if copy:
        return None
    own, _, contiguous = x.outline()
    layout = x.layout
    if own is None or (layout is None and not (order == "K" or (order == "C" and contiguous))):
        result = astype.copying(x, dtype, order, casting=casting)
        result.mirror(OF_DYNAMIC_SHAPE, "_follow_astype", x, (order,))
        return result
    return x if own == dtype and (layout is None or views.is_in_order(layout, order)) else None


def _copyto_arguments(
    dst: object, src: object, casting: str = "same_kind", where: object = True
) -> Call:
    target = dst.buffer if isinstance(dst, Writes) else dst
    if not isinstance(target, Buffer):
        raise DTypeError(f"copyto() copies into a Buffer, not into a {type(dst).__name__}.")
    attributes = {"casting": rules.one_of(casting, "casting", rules.CASTINGS), "out": target}
    layout = target.layout
    if where is True and layout is not None:
        return (src,), {**attributes, "dtype": layout.dtype}
    # What the mask spares is kept, so it is read. An unknown dtype is learnt this way too.
    return (src, where, target), {**attributes, "dtype": None}


def _infer_copyto(src: Spec, *masked: Spec, dtype: DType | None, casting: str) -> Spec:
    shape = src.shape
    while shape[:1] == (1,):  # NumPy lets the source have more axes, if they are of length 1.
        shape = shape[1:]
    if dtype is None:
        mask, dst = masked
        if mask.dtype.kind != "b":
            raise DTypeError(f"where= takes booleans, not {mask.dtype}.")
        for each in (shape, mask.shape):
            rules.check_broadcasts(each, dst.shape)
        shape, dtype = dst.shape, dst.dtype
    rules.check_cast(src, dtype, casting)
    return Spec(shape, dtype)


@op(_copyto_arguments, _infer_copyto, elementwise=True, takes_out=False)
def copyto(src: Spec, *masked: Spec, out: Spec, dtype: DType | None, casting: str) -> Plan:
    """Copy `src` into `dst`, broadcast and cast, where `where` holds. Returns `dst`."""

    def under_mask(src: Any, mask: Any, dst: Any, *, out: Any) -> None:
        if dst is not out:  # The output may be staged.
            np.copyto(out, dst)
        src, mask = (rules.apart(each, out) for each in (src, mask))
        np.copyto(out, src, "unsafe", mask)

    return Plan(under_mask if masked else assign, check=rules.range_check((src, out.dtype)))
