"""Running a fused step whose members are all NumPy's own loops, in tiles that stay in the cache."""

import math
from typing import Any

from millstream.kernels.graphs.program import FusedStep, View
from millstream.kernels.graphs.replay.routines import Listing, Pass, report, walks_of
from millstream.kernels.graphs.replay.table import ArrayTable
from millstream.kernels.loops import tiles
from millstream.kernels.loops.lookup import NoLoop, machine
from millstream.kernels.loops.walks import Place
from millstream.memory.layout import Layout, layout_of
from millstream.memory.spec import Shape
from millstream.streams.engine import helpers
from millstream.streams.engine.failure import cancelled

TILE_BYTES = 4 << 10
"""Of the widest operand. The next tile is fetched while this one is computed, so it is small."""

_BLOCKS_AT_ONCE = 2  # Between turns at the GIL.


class Sweep:
    """Raises `NoLoop` unless the step qualifies."""

    def __init__(self, step: FusedStep, table: ArrayTable) -> None:
        self._step = step
        self._aligned = step.aligned()
        shape = next(iter(self._aligned.values())).shape
        widest = max(layout.dtype.itemsize for layout in step.layouts().values())
        elements = min(step.block, TILE_BYTES // widest)
        axis, rows = tiles.cutting(shape, elements)
        rows, last = min(rows, shape[axis]), (shape[axis] - 1) % rows + 1
        body, edge = (self._listing(table, (each, *shape[axis + 1 :])) for each in (rows, last))

        # The grid's first axis is the thread, along which only the scratch moves.
        grid = step.threads, *shape[:axis], -(-shape[axis] // rows)
        still = (0,) * (len(grid) - 1)
        strides = [(0, *still)] * len(body.slots)
        ahead = [0] * len(body.slots)
        for view, position in body.holders.items():
            if view in self._aligned:
                *outer, inner = self._aligned[view].strides[: axis + 1]
                strides[position] = 0, *outer, inner * rows
                if _tile_of(self._aligned[view], shape[axis:]).contiguous:
                    ahead[position] = inner * rows
            elif type(view) is View:
                strides[position] = step.row, *still
        self._sweep = machine.Sweep(body.routine(), edge.routine(), grid, strides, ahead)
        self._owners = body.owners
        self._tiles = math.prod(grid[1:])
        self._at_once = max(
            1, _BLOCKS_AT_ONCE * step.block // (rows * math.prod(shape[axis + 1 :]))
        )
        self._at_once = min(self._at_once, -(-self._tiles // (2 * step.threads)))

    def _listing(self, table: ArrayTable, tile: Shape) -> Listing:
        step = self._step

        def whole(view: View) -> View:
            return view if view in self._aligned else step.block_of(view.base, 0, tile)

        def locate(view: View) -> Place:
            own = whole(view)
            layout = _tile_of(self._aligned[view], tile) if own is view else own.layout
            assert layout is not None
            return Place(view, layout, table.origin(own)[1])

        listing = Listing(table, lambda view: table.origin(whole(view))[0])
        for member in step.members:
            if (found := walks_of(member, table, locate)) is None:
                raise NoLoop
            listing.add(member, found)
        return listing

    def __call__(self, table: list[Any], run: Pass) -> object:
        node, count, at_once = run.node, self._tiles, self._at_once
        found: list[tuple[int, int]] = []

        def job(thread: int, block: int) -> None:
            first, start = thread * count, block * at_once
            stop = min(start + at_once, count)
            found.extend(self._sweep.run(table, node, first + start, first + stop))
            if node.cancel_requested:
                raise cancelled(node)

        def report_errors() -> None:
            """Once for each member, as if it had run on the whole."""
            errors: dict[int, int] = {}
            for position, some in sorted(found):
                errors[position] = errors.get(position, 0) | some
            for position, every in errors.items():
                report(*self._owners[position], every)

        def then() -> object:
            report_errors()
            return run.resume()

        blocks = -(-count // at_once)
        pending = helpers.share(node, blocks, job, threads=self._step.threads, then=then)
        if pending is None:
            report_errors()
        return pending


def _tile_of(layout: Layout, tile: Shape) -> Layout:
    return layout_of(tile, layout.dtype, layout.strides[-len(tile) :])
