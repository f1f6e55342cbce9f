"""Ops that copy, convert or zero."""

from typing import Any, overload

import numpy as np

from millstream.base.errors import DTypeError, UsageError
from millstream.base.sites import Site, caller
from millstream.kernels.ops import rules
from millstream.kernels.ops.defining import Call, one_operand, op
from millstream.kernels.ops.documenting import Documented
from millstream.kernels.plans import Plan
from millstream.kernels.request import stream_for
from millstream.memory.buffer import Buffer, Writes
from millstream.memory.spec import DType, Spec, as_dtype
from millstream.streams.context import BaseStream
from millstream.streams.stream import Stream
from millstream.streams.submitting import Launchable
from millstream.streams.task import Task
from millstream.streams.transfers import CleanRequest

__all__ = ["ascontiguousarray", "astype", "atomic_clean", "copy", "copyto"]


class _AtomicClean(Launchable, Documented):
    """Zero any buffers in one task."""

    name = "atomic_clean"

    def __init__(self) -> None:
        self._document(self.name, self.__doc__, self.__call__, [])

    @overload
    def __call__(self, buffer: Buffer, /, *, stream: Stream | None = None) -> Buffer: ...
    @overload
    def __call__(
        self, first: Buffer, second: Buffer, /, *others: Buffer, stream: Stream | None = None
    ) -> tuple[Buffer, ...]: ...
    def __call__(self, *buffers: Buffer, stream: Stream | None = None) -> Any:
        return self._launch(stream_for(stream, *buffers), buffers, {}, caller()).out

    def _launch(
        self, stream: BaseStream, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> Task:
        if kwargs:
            raise UsageError(f"atomic_clean takes only buffers, not {', '.join(kwargs)}.")
        return stream._context.take(CleanRequest(stream, args, site))


atomic_clean = _AtomicClean()


def assign(x: Any, *, out: Any) -> None:
    # Left to itself, np.copyto mishandles an overlap of 1-D arrays whose strides differ.
    np.copyto(out, rules.apart(x, out), "unsafe")


@op(one_operand, lambda x: x, arity=1, elementwise=True, casting="same_kind")
def copy(x: Spec, *, out: Spec) -> Plan:
    """A C-contiguous copy."""
    return Plan(assign, check=rules.range_check((x, out.dtype)))


ascontiguousarray = copy


def _astype_arguments(x: Any, dtype: Any, *, casting: str = "unsafe", copy: bool = True) -> Call:
    return (x,), {
        "dtype": as_dtype(dtype),
        "casting": rules.one_of(casting, "casting", rules.CASTINGS),
    }


def _infer_astype(x: Spec, *, dtype: DType, casting: str) -> Spec:
    rules.check_cast(x, dtype, casting)
    return Spec(x.shape, dtype)


@op(_astype_arguments, _infer_astype, elementwise=True, casting="same_kind")
def astype(x: Spec, *, out: Spec, dtype: DType, casting: str) -> Plan:
    """A copy in another dtype. It is a copy even with `copy=False`."""
    return Plan(assign, check=rules.range_check((x, dtype)))


def _copyto_arguments(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> Call:
    target = dst.buffer if isinstance(dst, Writes) else dst
    if not isinstance(target, Buffer):
        raise DTypeError(f"copyto() copies into a Buffer, not into a {type(dst).__name__}.")
    attributes = {"casting": rules.one_of(casting, "casting", rules.CASTINGS), "out": target}
    layout = target._layout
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
        src, mask = (rules.apart(each, out) for each in (src, mask))
        np.copyto(out, src, "unsafe", mask)

    return Plan(under_mask if masked else assign, check=rules.range_check((src, out.dtype)))
