"""A fused step, as work for `tiles.run`: a routine if its members all have loops, or else calls."""

from typing import Any

from millstream.kernels.graphs.core import Base, Listing, View
from millstream.kernels.graphs.program import FusedStep
from millstream.kernels.graphs.replay.table import ArrayTable, Pass, lending
from millstream.kernels.loops import blocks, tiles
from millstream.kernels.loops.machine import Routine
from millstream.memory.layout import Layout, layout_of
from millstream.memory.spec import ALIGNMENT, Shape, round_up

TILE_BYTES = 8 << 10
"""Of the widest operand, so that a few tiles fit the first-level cache."""

_SHORT_ROW = 16
_BEYOND_CACHE = 32 << 20  # For more than this, the next tile is fetched while one is computed.


class Fused:
    def __init__(self, step: FusedStep, table: ArrayTable, listing: Listing) -> None:
        self._step, self._allocator = step, table.allocator
        views = {view: view.layout for each in step.members for view in (*each.reads, *each.outs)}
        self._layouts = {view: layout for view, layout in views.items() if layout is not None}
        self._private = [view for view in self._layouts if view.base in step.private]
        shared = [view for view in self._layouts if view.base not in step.private]
        shape = step.members[0].binding.outputs[0].shape
        aligned = tiles.align([self._layouts[view] for view in shared], shape)
        self._shared = dict(zip(shared, aligned, strict=True))
        self._shape = aligned[0].shape
        self._widest = max(layout.dtype.itemsize for layout in self._layouts.values())
        self._share = max(1, aligned[0].size // (4 * step.threads))
        self._routine = self._as_loops(listing)
        if self._routine is None:
            self._as_calls(table)

    def __call__(self, table: list[Any], run: Pass) -> object:
        work = self._routine or self._calls(table, run)
        return tiles.run(work, table[0], run.node, self._step.threads, run.resume)

    def _as_loops(self, listing: Listing) -> Routine | None:
        shape, routine = self._shape, Routine()
        order = list(range(len(shape)))
        if len(shape) > 1 and shape[-1] < min(_SHORT_ROW, shape[-2]):
            order[-2:] = order[-1], order[-2]
        shape = _pick(shape, order)
        views = {
            view: View(view.base, _turned(layout, order), view.offset)
            for view, layout in self._shared.items()
        }
        elements = max(2, min(self._share, TILE_BYTES // self._widest))
        room = round_up((elements + 1) * self._widest, ALIGNMENT)
        places, scratch = self._places(), Base.scratch()
        for view, place in places.items():
            dtype = self._layouts[view].dtype
            layout = layout_of(shape, dtype, (*(0,) * (len(shape) - 1), dtype.itemsize))
            views[view] = View(scratch, layout, place * room)
        for each in self._step.members:
            recipe, out = each.binding.recipe, views[each.outs[0]]
            operands = tuple(views[v] if type(v) is View else v for v in each.operands)
            if not (recipe and listing.add(routine, each, recipe, operands, out, True)):
                return None
        size = room * (max(places.values(), default=-1) + 1)
        routine.cut(elements, size, self._step.nbytes > _BEYOND_CACHE)
        return routine

    def _places(self) -> dict[View, int]:
        """Which tile of the scratch each private view has. It is free again after its last use."""
        members = self._step.members
        lasts = {view: each for each in members for view in (*each.reads, *each.outs)}
        places: dict[View, int] = {}
        vacant: list[int] = []
        for each in members:
            used = [v for v in dict.fromkeys((*each.reads, *each.outs)) if v not in self._shared]
            for view in used:
                if view not in places:
                    places[view] = vacant.pop() if vacant else len(set(places.values()))
            vacant += [places[view] for view in used if lasts[view] is each]
        return places

    def _as_calls(self, table: ArrayTable) -> None:
        self._slots = [table.slot(View(v.base, own, v.offset)) for v, own in self._shared.items()]
        positions = {view: position for position, view in enumerate(self._shared)}
        # The temporaries come last, after any number of scalars.
        positions |= {view: at for at, view in enumerate(self._private, -len(self._private))}

        def position(operand: object) -> int:
            if type(operand) is View:
                return positions[operand]
            self._slots.append(table.slot(operand))
            return len(self._slots) - 1

        self._members = [
            blocks.Member(
                each.wrap(each.binding.by_block),
                [position(operand) for operand in each.operands],
                position(each.outs[0]),
                each.blame,
            )
            for each in self._step.members
        ]

    def _calls(self, table: list[Any], run: Pass) -> blocks.Calls:
        members = [
            member._replace(function=lending(step, member.function, self._allocator, run))
            for member, step in zip(self._members, self._step.members, strict=True)
        ]
        dtypes = [self._layouts[view].dtype for view in self._private]
        elements = max(1, min(self._share, blocks.SHARED_BLOCK_BYTES // self._widest))
        values = [table[slot] for slot in self._slots]
        return blocks.Calls(members, values, dtypes, self._shape, elements)


def _pick(values: Shape, order: list[int]) -> Shape:
    return tuple(values[axis] for axis in order)


def _turned(layout: Layout, order: list[int]) -> Layout:
    return layout_of(_pick(layout.shape, order), layout.dtype, _pick(layout.strides, order))
