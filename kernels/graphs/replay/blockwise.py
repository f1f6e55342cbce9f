"""Running fused elementwise calls a block at a time, across the free workers."""

from typing import Any

from millstream.kernels.graphs.program import FusedStep, KernelStep, View
from millstream.kernels.graphs.replay.routines import Pass, lending
from millstream.kernels.graphs.replay.table import ArrayTable
from millstream.kernels.loops import tiles
from millstream.streams.engine import helpers
from millstream.streams.engine.failure import cancelled

# As an `Instruction` does, but with positions among one block's arrays.
_Member = tuple[Any, list[int], int, KernelStep]


class Blockwise:
    def __init__(self, step: FusedStep, table: ArrayTable) -> None:
        self._threads = step.threads
        self._allocator = table.allocator
        shared = step.aligned()
        private = [view for view in step.layouts() if view not in shared]
        self._slots = [table.slot(view._replace(layout=layout)) for view, layout in shared.items()]
        self._blocks = tiles.cut(next(iter(shared.values())).shape, step.block)

        # Each thread's scratch, in the shape of a full block and of the last of a row.
        self._scratch = {
            (thread, shape): [
                table.slot(step.block_of(view.base, thread, shape)) for view in private
            ]
            for thread in range(step.threads)
            for shape in {shape for _, shape in self._blocks}
        }
        self._scalars: list[Any] = []
        positions = {view: position for position, view in enumerate([*shared, *private])}

        def position(operand: object) -> int:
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
        node, cuts = run.node, self._blocks
        members: list[Any] = [
            (call if step.kernel.pure else lending(step, call, self._allocator, run), *rest, step)
            for call, *rest, step in self._members
        ]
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
