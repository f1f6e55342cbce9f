"""Running fused elementwise calls a block at a time, across the free workers."""

from typing import Any, Protocol

import numpy as np

from millstream.kernels import tiling
from millstream.kernels.graphs.program import Base, FusedStep, KernelStep, View
from millstream.kernels.graphs.table import ArrayTable
from millstream.memory.spec import Layout, Shape, layout_of
from millstream.streams.engine import helpers
from millstream.streams.engine.failure import cancelled
from millstream.streams.engine.node import Node

# As an `Instruction` does, but with positions among one block's arrays.
_Member = tuple[Any, list[int], int, KernelStep]


class Pass(Protocol):
    """A replay's pass through its steps, of which this is one."""

    node: Node

    def resume(self) -> object: ...


class Blockwise:
    def __init__(self, step: FusedStep, table: ArrayTable) -> None:
        self._threads = step.threads
        used = [each for member in step.members for each in (*member.operands, *member.outs)]
        views = list(dict.fromkeys(each for each in used if type(each) is View))
        shared = [view for view in views if view.base not in step.private]
        private = [view for view in views if view.base in step.private]

        shape = _layout(step.members[0].outs[0]).shape
        aligned = tiling.align([_layout(view) for view in shared], shape)
        pairs = zip(shared, aligned, strict=True)
        self._slots = [table.slot(view._replace(layout=layout)) for view, layout in pairs]
        self._blocks = tiling.cut(aligned[0].shape, step.block)

        # Each thread's scratch, in the shape of a full block and of the last of a row.
        self._scratch = {
            (thread, shape): [
                table.slot(_block_of(step, view.base, thread, shape)) for view in private
            ]
            for thread in range(step.threads)
            for shape in {shape for _, shape in self._blocks}
        }
        self._scalars: list[Any] = []
        positions = {view: position for position, view in enumerate([*shared, *private])}

        def position(operand: Any) -> int:
            if type(operand) is View:
                return positions[operand]
            self._scalars.append(operand)
            return len(positions) + len(self._scalars) - 1

        self._members: list[_Member] = [
            (
                each.wrap(each.binding.by_block),
                list(map(position, each.operands)),
                position(each.outs[0]),
                each,
            )
            for each in step.members
        ]

    def __call__(self, table: list[Any], run: Pass) -> object:
        node, members, cuts = run.node, self._members, self._blocks
        shared = [table[slot] for slot in self._slots]
        rest = {
            place: [*(table[slot] for slot in slots), *self._scalars]
            for place, slots in self._scratch.items()
        }

        def job(thread: int, block: int) -> None:
            if node.cancel_requested:
                raise cancelled(node)
            key, shape = cuts[block]
            arrays = [each[key] for each in shared] + rest[thread, shape]
            try:
                for call, operands, out, member in members:  # noqa: B007 - the handler names it.
                    if len(operands) == 2:
                        call(arrays[operands[0]], arrays[operands[1]], out=arrays[out])
                    else:
                        call(*[arrays[each] for each in operands], out=arrays[out])
            except Exception as error:
                member.blame(error)
                raise

        return helpers.share(node, len(cuts), job, threads=self._threads, then=run.resume)


def _layout(view: View) -> Layout:
    assert view.layout is not None
    return view.layout


def _block_of(step: FusedStep, base: Base, thread: int, shape: Shape) -> View:
    row = _layout(step.scratch).nbytes // step.threads
    offset = step.scratch.offset + thread * row + step.private[base]
    dtype: np.dtype[Any] = _layout(base.root).dtype
    return View(step.scratch.base, layout_of(shape, dtype), offset)
