"""Steps in the form that runs fastest, and the task that runs them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
from typing import Any

from millstream.kernels.graphs.blockwise import Blockwise
from millstream.kernels.graphs.program import Call, Clean, Fused, Step, Upload
from millstream.kernels.graphs.table import Table
from millstream.streams import ambient
from millstream.streams.failure import cancelled
from millstream.streams.node import Node
from millstream.streams.transfers import CHEAP_BYTES
from millstream.streams.work import PENDING, Work
from millstream.tracing.records import Detail, Label

# `call(table[first], table[second], out=table[out])`. Without `second` it takes one operand, and
# without `out` it is `call(table, run)`. A loop over these costs a tenth of the least NumPy call.
Instruction = tuple[Callable[..., Any], int, int | None, int | None, Step]

_SLICE_NS = 400_000  # As between tasks: how long a worker may keep the GIL from the loop.
_BATCH = 32  # Cheap steps between looks at the clock, and the most that the loop itself may run.


class Code:
    """A run of steps, compiled against a table. Any number of replays can use it at once."""

    def __init__(self, name: str, steps: Sequence[Step], table: Table) -> None:
        self.name = name
        self.late = [(table.reserve(), step) for step in steps if step.late]
        late_slots = {step: slot for slot, step in self.late}
        self.instructions = [_compile(step, table, late_slots) for step in steps]
        self.batches = list(_batched(self.instructions))
        self.label = Label(name, "kernel", (), sum(step.label.nbytes for step in steps))
        self.cheap = len(steps) <= _BATCH and all(map(_is_cheap, steps))
        self.native = not self.late and all(s.binding.native for s in steps if isinstance(s, Call))
        # In one order everywhere, or two replays could each hold a gate that the other needs.
        self.gates = sorted({gate for step in steps for gate in step.gates}, key=id)


def _is_cheap(step: Step) -> bool:
    if isinstance(step, Call):
        return step.binding.cheap
    return isinstance(step, Clean | Upload) and not step.late and step.label.nbytes <= CHEAP_BYTES


def _batched(instructions: list[Instruction]) -> Iterator[list[Instruction]]:
    """Any step that isn't cheap ends its batch, so one that goes on elsewhere always does."""
    batch = []
    for instruction in instructions:
        batch.append(instruction)
        if len(batch) == _BATCH or not _is_cheap(instruction[-1]):
            yield batch
            batch = []
    if batch:
        yield batch


def _compile(step: Step, table: Table, late_slots: dict[Step, int]) -> Instruction:
    if isinstance(step, Call):
        return _call(step, table)
    if isinstance(step, Fused):
        return Blockwise(step, table), 0, None, None, step
    if step.late:
        slot = late_slots[step]
        return lambda arrays, run: run.perform(arrays[slot]), 0, None, None, step
    allocator, outs = table.allocator, [table.slot(out) for out in step.outs]

    def fill(arrays: list[Any], run: Run) -> None:
        for out in outs:
            if isinstance(step, Upload):
                allocator.from_host(arrays[out], step.values)
            else:
                allocator.zero(arrays[out])

    return fill, 0, None, None, step


def _call(step: Call, table: Table) -> Instruction:
    function, several = step.binding.call, step.binding.several
    operands = [table.slot(each) for each in (*step.operands, *step.scratch)]
    outs = [table.slot(out) for out in step.outs]
    if len(operands) in (1, 2) and len(outs) == 1 and not several:
        return function, operands[0], operands[1] if operands[1:] else None, outs[0], step

    def call(arrays: list[Any], run: Run) -> None:
        out = (
            tuple([arrays[each] for each in outs]) if several else arrays[outs[0]] if outs else None
        )
        function(*[arrays[each] for each in operands], out=out)

    return call, 0, None, None, step


class Run(Work):
    """One replay's pass through some code."""

    node: Node

    def __init__(self, code: Code, table: list[Any]) -> None:
        self.label = code.label
        self.cheap = code.cheap
        self.native = code.native
        self.gates = code.gates
        self._code: Any = code
        self._table = table
        self._parts: list[tuple[Label, int, int]] | None = None

    def run(self, node: Node) -> object:
        self.node = node
        batches = self._code.batches
        # An asynchronous device only issues the steps here, so the host's times would mislead.
        if node.submitted is not None and not node.lane.core.asynchronous:
            node.detail = node.detail or Detail()
            node.detail.parts = self._parts = []
            batches = [[each] for each in self._code.instructions]
        self._batches = iter(batches)
        self._last = batches[-1] if batches else None
        if not self.cheap:
            ambient.enter_task(node)
        return self._go()

    def resume(self) -> object:
        """Go on after a step that returned PENDING, on the thread that has completed it."""
        if self._parts is not None:
            self._end_part()
        return self._go()

    def perform(self, work: Work) -> None:
        """Run other work as a step."""
        label = self.node.label
        try:
            copy_context().run(work.run, self.node)
        finally:
            self.node.label = label

    def _go(self) -> object:
        table, node, clock = self._table, self.node, time.perf_counter_ns
        slice_end = clock() + _SLICE_NS
        for batch in self._batches:
            if self._parts is not None:
                self._part = batch[0][-1].label, node.lane.core.now()
            try:
                for call, first, second, out, step in batch:  # noqa: B007 - the handler names it.
                    if second is not None:
                        call(table[first], table[second], out=table[out])
                    elif out is not None:
                        call(table[first], out=table[out])
                    elif call(table, self) is PENDING:
                        return PENDING
            except Exception as error:
                if not isinstance(step, Fused):  # Which knows better.
                    step.blame(error)
                raise
            if self._parts is not None:
                self._end_part()
            if batch is not self._last:
                if node.cancel_requested:
                    raise cancelled(node)
                if clock() > slice_end:
                    time.sleep(0)
                    slice_end = clock() + _SLICE_NS
        return None

    def _end_part(self) -> None:
        assert self._parts is not None
        self._parts.append((*self._part, self.node.lane.core.now()))

    def release(self) -> None:
        for slot, _ in self._code.late:
            self._table[slot].release()
        self._code = self._last = None
        self._table = []
        self._batches = iter(())
        self.reads = self.writes = self.inputs = ()
