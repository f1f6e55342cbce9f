"""Steps that are NumPy's own loops, as routines that run without the interpreter."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from millstream.kernels.graphs.program import (
    Base,
    CleanStep,
    CopyStep,
    GraphStep,
    KernelStep,
    UploadStep,
    View,
)
from millstream.kernels.graphs.replay.lowering import lower
from millstream.kernels.graphs.replay.table import ArrayTable
from millstream.kernels.loops import walks
from millstream.kernels.loops.lookup import AVAILABLE, NoLoop, machine
from millstream.kernels.loops.walks import Place, Walk
from millstream.kernels.ops.rules import check_bounds
from millstream.memory.allocator import Allocator
from millstream.memory.core import Aliases, Lending
from millstream.memory.layout import layout_of
from millstream.streams.engine.core import Node
from millstream.streams.engine.failure import cancelled

BRIEF_NS = 20_000
"""A routine that is over this soon keeps the GIL, since getting that back may take far longer."""

_ERRORS = {"divide": 1, "over": 2, "under": 4, "invalid": 8}  # As NumPy numbers them.

Locate = Callable[[View], Place]
Watches = dict[Base, Aliases | None]
"""For each base of which a user's kernel gets an array, the aliases of its memory in one replay."""


class Pass(Protocol):
    """A replay's pass through its steps."""

    node: Node
    watches: Watches

    def resume(self) -> object: ...


def lending(
    step: KernelStep, call: Callable[..., object], allocator: Allocator, run: Pass
) -> Lending:
    """The call of a user's kernel, for one replay."""
    given = (*step.operands, *step.scratch, *step.outs)
    watches = [run.watches.get(each.base) if type(each) is View else None for each in given]
    return Lending(call, allocator, watches, step.written)


def walks_of(step: GraphStep, table: ArrayTable, locate: Locate | None = None) -> list[Walk] | None:
    """None if the step doesn't qualify. `locate` gives the piece of a view that is to be used."""
    if not (AVAILABLE and table.allocator.on_host) or step.late:
        return None
    if not all(map(table.is_aligned, (*step.reads, *step.outs))):
        return None
    try:
        found: list[Walk] = step.wrap(_lower)(step, locate or functools.partial(_locate, table))
    except NoLoop:
        return None
    return found


def _locate(table: ArrayTable, view: View) -> Place:
    assert view.layout is not None
    slot, offset = table.origin(view)
    return Place(slot, view.layout, offset)


def _lower(step: GraphStep, locate: Locate) -> list[Walk]:
    if isinstance(step, CleanStep):
        outs = map(locate, step.outs)
        return [walks.copy(_whole(np.zeros((), out.layout.dtype)), out) for out in outs]
    if isinstance(step, CopyStep):
        pairs = zip(step.operands, step.outs, strict=True)
        return [walks.copy(locate(source), locate(out)) for source, out in pairs if source != out]
    if isinstance(step, UploadStep):
        return [walks.copy(_whole(step.values), locate(step.outs[0]))]
    if not (isinstance(step, KernelStep) and step.binding.as_defined and len(step.outs) == 1):
        raise NoLoop
    (out,) = step.outs
    views = [each for each in step.operands if type(each) is View]
    if any(out.overlaps(each) and not (each == out and step.binding.by_block) for each in views):
        raise NoLoop  # NumPy would copy the operand first.
    operands = [locate(each) if type(each) is View else each for each in step.operands]
    return lower(step.kernel, operands, locate(out), step.attributes, step.binding.outputs[0].size)


def _whole(array: Any) -> Place:
    return Place(array, layout_of(array.shape, array.dtype, array.strides))


class Listing:
    """The calls of a routine, and the step that each belongs to."""

    def __init__(self, table: ArrayTable, slot_of: Callable[[Any], int] = int) -> None:
        self.holders: dict[Hashable, int] = {}  # With the position of each among the slots.
        self.slots: list[int] = []
        self.calls: list[tuple[machine.Nest, list[tuple[int, int]], int]] = []
        self.owners: list[tuple[GraphStep, Walk]] = []
        self.nanoseconds = 0.0
        self._table = table
        self._slot_of = slot_of
        self._usual = _watched()

    def add(self, step: GraphStep, found: Sequence[Walk]) -> None:
        # A recording is made for one errstate, so what it ignores never has to be reported.
        watched = step.wrap(_watched)() if step.settings else self._usual
        for walk in found:
            places = [(self._position(place.holder), place.offset) for place in walk.places]
            self.calls.append((walk.nest, places, watched if walk.name else 0))
            self.owners.append((step, walk))
            self.nanoseconds += walk.nanoseconds

    def routine(self) -> "machine.Routine":
        return machine.Routine(self.slots, self.calls)

    def _position(self, holder: Any) -> int:
        is_constant = type(holder) is np.ndarray
        key = (id(holder) if holder.ndim else holder.tobytes(),) if is_constant else holder
        if key not in self.holders:
            self.holders[key] = len(self.slots)
            self.slots.append(self._table.reserve(holder) if is_constant else self._slot_of(holder))
        return self.holders[key]


def _watched() -> int:
    return sum(_ERRORS[kind] for kind, mode in np.geterr().items() if mode != "ignore")


def report(step: GraphStep, walk: Walk, errors: int, index: int | None = None) -> None:
    """Warn or raise as NumPy would, of floating-point errors or an index that is out of bounds."""
    try:
        if index is not None:
            check_bounds(np.array(index), *walk.bounds)
        step.wrap(machine.report)(walk.name, errors)
    except Exception as error:
        step.blame(error)
        raise


class Stretch:
    """Steps in a row that qualify."""

    def __init__(self, steps: Sequence[tuple[GraphStep, list[Walk]]], table: ArrayTable) -> None:
        listing = Listing(table)
        self.parts: list[tuple[GraphStep, int, int]] = []  # Each step, and the range of its calls.
        for step, found in steps:
            self.parts.append((step, len(listing.calls), len(listing.calls) + len(found)))
            listing.add(step, found)
        self.nanoseconds = listing.nanoseconds
        self.brief = self.nanoseconds < BRIEF_NS
        self._routine = listing.routine()
        self._owners = listing.owners

    def __call__(self, table: list[Any], run: Pass, start: int = 0, stop: int = -1) -> None:
        node, stop = run.node, len(self._owners) if stop < 0 else stop
        while start < stop:
            start, errors, index = self._routine.run(table, node, start, stop, self.brief)
            if errors or index is not None:
                report(*self._owners[start - 1], errors, index)
            elif start < stop:
                raise cancelled(node)
