"""Ops that renew a copy of a buffer of dynamic shape, if it turns out that NumPy has a view there.

Each is called as a `Mirror` says, and leaves the copy alone if NumPy would have copied too.
"""

from collections.abc import Callable

import numpy as np

from millstream.kernels.ops.builders import Call, Op, op
from millstream.kernels.ops.rules import as_layout
from millstream.kernels.plans.cache import Plan
from millstream.memory.buffer import Buffer, Writes
from millstream.memory.layout import Layout
from millstream.memory.spec import Shape, Spec
from millstream.memory.views import can_reshape, is_in_order


def _following(is_view: Callable[..., bool]) -> Callable[..., None]:
    """`is_view` gets the source's layout, the copy's, and the mirror's arguments."""

    def arguments(x: Buffer, copy: Buffer, given: tuple[object, ...]) -> Call:
        return (x, Writes(copy)), {"given": given}

    def plan(x: Spec, copy: Spec, *, given: tuple[object, ...]) -> Plan:
        if is_view(as_layout(x), as_layout(copy), *given):
            return Plan(lambda x, copy: np.copyto(copy, x.reshape(copy.shape)))
        return Plan(lambda x, copy: None)

    made = op(arguments, lambda *specs, given: None, Op[None], name="mirror", outputs=0)(plan)
    return lambda x, *given, out, stream: made(x, out, given, stream=stream)


def _reshapes_in_place(x: Layout, copy: Layout, shape: Shape, needs_contiguous: bool) -> bool:
    return x.contiguous if needs_contiguous else can_reshape(x, shape)


def _needs_no_change(x: Layout, copy: Layout, order: str) -> bool:
    return is_in_order(x, order) and x.dtype == copy.dtype


reshape = _following(_reshapes_in_place)
astype = _following(_needs_no_change)
if_real = _following(lambda x, copy: x.dtype.kind != "c")
