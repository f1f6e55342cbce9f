"""Choosing among a kernel's implementations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from millstream.kernels.signature import WEAK_SCALARS, Form, Signature
from millstream.memory.allocator import Allocator
from millstream.memory.layout import Layout, layout_like, layout_of
from millstream.memory.spec import DType

HOST = "cpu"
"""The kind of device whose implementations take NumPy arrays, and so can stand in for any."""


@attrs.frozen
class Implementation:
    plan: Callable[..., Any]
    device: str
    # Each alternative is a dtype per operand, or one for them all. None takes any dtypes.
    dtypes: tuple[DType | tuple[DType, ...], ...] | None
    contiguous: bool

    def takes(self, allocator: Allocator, layout: Layout) -> bool:
        """Whether it can be given an array of this layout as it is."""
        if self.contiguous and not layout.contiguous:
            return False
        return self.device == HOST or allocator.expresses(layout)

    def __str__(self) -> str:
        taken = [
            f"({', '.join(map(str, each))})" if isinstance(each, tuple) else str(each)
            for each in self.dtypes or ()
        ]
        layout = ", contiguous" if self.contiguous else ""
        return f"{self.device}: {' or '.join(taken) or 'any dtypes'}{layout}"


@attrs.frozen
class Choice:
    implementation: Implementation
    operands: tuple[Form, ...]  # As it is to get them. One that differs is cast or copied.
    takes: Callable[[Layout], bool]


def choices(
    implementations: Sequence[Implementation],
    kinds: Sequence[str],
    signature: Signature,
    allocator: Allocator,
) -> list[Choice]:
    """Those that fit, best first: by device, then by least widening, then by fewest copies."""
    found = []
    for kind in kinds:
        fitting = [
            Choice(implementation, operands, takes)
            for implementation in reversed(implementations)  # On a tie, the later one wins.
            if implementation.device == kind
            for takes in [functools.partial(implementation.takes, allocator)]
            for dtypes in implementation.dtypes or (None,)
            if (operands := _convert(signature, dtypes, takes)) is not None
        ]
        if len(fitting) > 1:
            fitting.sort(key=lambda choice: _cost(choice, signature))
        found += fitting
    return found


def _convert(
    signature: Signature, dtypes: DType | tuple[DType, ...] | None, takes: Callable[[Layout], bool]
) -> tuple[Form, ...] | None:
    wanted = dtypes if isinstance(dtypes, tuple) else (dtypes,) * len(signature.operands)
    if len(wanted) != len(signature.operands):
        return None
    converted: list[Form] = []
    for position, (form, dtype) in enumerate(zip(signature.operands, wanted, strict=True)):
        if not isinstance(form, Layout):
            if dtype is not None and not _takes_scalar(dtype, form):
                return None
        elif dtype is not None and dtype != form.dtype:
            # What is changed in place would have to be narrowed on its way back.
            if position in signature.written or not np.can_cast(form.dtype, dtype, "safe"):
                return None
            like = layout_like(form, dtype)
            form = like if takes(like) else layout_of(form.shape, dtype)
        elif not takes(form):
            form = layout_of(form.shape, form.dtype)
        if isinstance(form, Layout) and not takes(form):
            return None
        converted.append(form)
    return tuple(converted)


def _takes_scalar(dtype: DType, scalar: type) -> bool:
    if scalar in WEAK_SCALARS:
        return dtype.kind in "biufc" and np.result_type(dtype, scalar()) == dtype
    return scalar is type(None) or np.can_cast(scalar, dtype, "safe")


def _cost(choice: Choice, signature: Signature) -> tuple[int, ...]:
    changed = [
        (before.dtype, after.dtype)
        for before, after in zip(signature.operands, choice.operands, strict=True)
        if isinstance(before, Layout) and isinstance(after, Layout) and before is not after
    ]
    return (
        sum(after.itemsize for before, after in changed if before != after),
        sum(before.kind != after.kind for before, after in changed),
        len(changed),
        choice.implementation.dtypes is None,  # Specialists before generalists.
        not choice.implementation.contiguous,
    )
