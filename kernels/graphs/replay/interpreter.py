"""Steps in the form that runs fastest, and the task that runs them."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
from operator import length_hint
from typing import Any

from millstream.kernels.graphs.program import (
    CleanStep,
    CopyStep,
    FusedStep,
    GraphStep,
    KernelStep,
    UploadStep,
)
from millstream.kernels.graphs.replay.blockwise import Blockwise
from millstream.kernels.graphs.replay.routines import Stretch, Watches, lending, walks_of
from millstream.kernels.graphs.replay.sweeps import Sweep
from millstream.kernels.graphs.replay.table import ArrayTable
from millstream.kernels.loops.lookup import NoLoop
from millstream.kernels.plans.cache import placement_of, takes_out_by_position
from millstream.streams.copies.transfers import CHEAP_BYTES
from millstream.streams.engine.core import Node, running
from millstream.streams.engine.failure import cancelled
from millstream.streams.engine.work import PENDING, Kind, Placement, Work
from millstream.tracing.record.records import Label

Instruction = tuple[int, Callable[..., Any], int, int, int, Any]
"""How to call what, with the slots of two operands and of the output. It adds next to nothing.

Last comes its step, or None for a `Stretch` of them.
"""

Batch = tuple[list[Instruction], bool]
"""With whether it runs without the GIL."""

# The forms of call. A step of the last form is `call(table, run)`.
_BINARY_UFUNC, _UNARY_UFUNC, _BINARY, _UNARY, _OTHER = range(5)

_SLICE_NS = 400_000  # As between tasks: how long a worker may keep the GIL from the loop.
_WAKE_NS = 60_000  # A step that is without the GIL for this long has given the loop its turn.
_BATCH = 32  # Cheap steps between looks at the clock, and the most that the loop itself may run.
_SPOT_NS = 128_000  # About the time to wake a worker and then the loop, so less runs on the spot.


class Code:
    """A run of steps, compiled against a table. Any number of replays can use it at once."""

    def __init__(self, name: str, steps: Sequence[GraphStep], table: ArrayTable) -> None:
        self.name = name
        self.late = [(table.reserve(), step) for step in steps if step.late]
        late_slots = {step: slot for slot, step in self.late}
        self.batches: list[Batch] = []
        self.nanoseconds = 0.0  # A guess, which is infinite unless each step is compiled or cheap.
        lowered = [(step, walks_of(step, table)) for step in steps]
        for compiled, run in itertools.groupby(lowered, lambda each: each[1] is not None):
            if compiled:
                stretch = Stretch([(step, found or []) for step, found in run], table)
                self.batches.append(([_other(stretch, None)], not stretch.brief))
                self.nanoseconds += stretch.nanoseconds
            else:
                instructions = [_compile(step, table, late_slots) for step, _ in run]
                self.batches += _batched(instructions)
                cheap = all(_is_cheap(each[-1]) for each in instructions)
                self.nanoseconds += _SPOT_NS * len(instructions) / _BATCH if cheap else math.inf
        self.label = Label(name, "kernel", (), sum(step.label.nbytes for step in steps))
        kernels = [step for step in steps if isinstance(step, KernelStep)]
        self.placement = placement_of(
            cheap=self.nanoseconds <= _SPOT_NS,
            built_in=all(step.binding.built_in for step in kernels),
            native=not (self.late or any(s.binding.placement is Placement.WORKER for s in kernels)),
            nbytes=self.label.nbytes,
        )
        # In one order everywhere, or two replays could each hold a gate that the other needs.
        self.gates = sorted({gate for step in steps for gate in step.gates}, key=id)


def _is_cheap(step: GraphStep) -> bool:
    if isinstance(step, KernelStep):
        return step.binding.placement is Placement.SPOT
    return (
        isinstance(step, CleanStep | CopyStep | UploadStep)
        and not step.late
        and step.label.nbytes <= CHEAP_BYTES
    )


def _drops_gil(step: GraphStep) -> bool:
    if isinstance(step, KernelStep):
        return step.binding.by_block is not None or step.kernel.name == "matmul"
    return isinstance(step, FusedStep)


def _batched(instructions: list[Instruction]) -> Iterator[Batch]:
    """A step that isn't cheap is alone in its batch, so one that goes on elsewhere always is."""
    for cheap, run in itertools.groupby(instructions, lambda each: _is_cheap(each[-1])):
        while batch := list(itertools.islice(run, _BATCH if cheap else 1)):
            yield batch, not cheap and _drops_gil(batch[0][-1])


def _compile(step: GraphStep, table: ArrayTable, late_slots: dict[GraphStep, int]) -> Instruction:
    if isinstance(step, KernelStep):
        return _call(step, table)
    if isinstance(step, FusedStep):
        try:
            return _other(Sweep(step, table), step)
        except NoLoop:
            return _other(Blockwise(step, table), step)
    if step.late:
        slot = late_slots[step]
        return _other(step.wrap(lambda arrays, run: run.perform(arrays[slot])), step)
    if isinstance(step, CopyStep):
        return _copy(step, table)
    allocator, outs = table.allocator, [table.slot(out) for out in step.outs]

    def fill(arrays: list[Any], run: Run) -> None:
        for out in outs:
            if isinstance(step, UploadStep):
                allocator.from_host(arrays[out], step.values)
            else:
                allocator.zero(arrays[out])

    return _other(fill, step)


def _copy(step: CopyStep, table: ArrayTable) -> Instruction:
    pairs = zip(step.outs, step.operands, strict=True)
    slots = [(table.slot(out), table.slot(source)) for out, source in pairs if out != source]
    allocator = table.allocator

    def copy(arrays: list[Any], run: Run) -> None:
        for out, source in slots:
            allocator.copy(arrays[out], arrays[source])

    return _other(copy, step)


def _call(step: KernelStep, table: ArrayTable) -> Instruction:
    function, several = step.wrap(step.binding.call), step.binding.several
    operands = [table.slot(each) for each in (*step.operands, *step.scratch)]
    outs = [table.slot(out) for out in step.outs]
    allocator, pure = table.allocator, step.kernel.pure
    if pure and len(operands) in (1, 2) and len(outs) == 1 and not several:
        by_position = takes_out_by_position(function)
        forms = (_UNARY_UFUNC, _BINARY_UFUNC) if by_position else (_UNARY, _BINARY)
        return forms[len(operands) - 1], function, operands[0], operands[-1], outs[0], step

    def call(arrays: list[Any], run: Run) -> None:
        out = (
            tuple([arrays[each] for each in outs]) if several else arrays[outs[0]] if outs else None
        )
        chosen = function if pure else lending(step, function, allocator, run)
        chosen(*[arrays[each] for each in operands], out=out)

    return _other(call, step)


def _other(call: Callable[[list[Any], "Run"], object], step: GraphStep | None) -> Instruction:
    return _OTHER, call, 0, 0, 0, step


def _by_step(batch: list[Instruction]) -> list[Instruction]:
    """An instruction for each step, so that each can be timed."""
    stretch = batch[0][1]
    if not isinstance(stretch, Stretch):
        return batch
    return [
        _other(functools.partial(stretch, start=start, stop=stop), step)
        for step, start, stop in stretch.parts
    ]


class Run(Work):
    """One replay's pass through some code."""

    node: Node

    def __init__(self, code: Code, table: list[Any], label: Label, watches: Watches) -> None:
        super().__init__(label, Kind.KERNEL, code.placement)
        self.gates = code.gates
        self._code: Any = code
        self._table = table
        self.watches = watches
        self._parts: list[tuple[Label, int, int]] | None = None

    def run(self, node: Node) -> object:
        self.node = node
        batches = self._code.batches
        if node.timed:
            node.tell().parts = self._parts = []
            batches = [
                ([each], drops_gil) for batch, drops_gil in batches for each in _by_step(batch)
            ]
        self._batches = iter(batches)
        if self.placement is not Placement.SPOT:
            running.set(node)
        return self._go()

    def reads_as_it_writes(self) -> bool:
        return True

    def resume(self) -> object:
        """Go on after a step that returned PENDING, on the thread that has completed it."""
        if self._parts is not None:
            self._end_part()
        return self._go()

    def perform(self, work: Work) -> None:
        """Run other work as a step."""
        copy_context().run(work.run, self.node)

    def _go(self) -> object:
        table, node, clock = self._table, self.node, time.perf_counter_ns
        now = slice_start = clock()
        in_slice = 0
        for batch, drops_gil in self._batches:
            if self._parts is not None:
                self._part = batch[0][-1].label, node.engine.now()
            try:
                for form, call, first, second, out, step in batch:  # noqa: B007 - for the handler.
                    if form == _BINARY_UFUNC:
                        call(table[first], table[second], table[out])
                    elif form == _UNARY_UFUNC:
                        call(table[first], table[out])
                    elif form == _BINARY:
                        call(table[first], table[second], out=table[out])
                    elif form == _UNARY:
                        call(table[first], out=table[out])
                    elif call(table, self) is PENDING:
                        return PENDING
            except Exception as error:
                if not isinstance(step, FusedStep | None):  # Those know the very step.
                    step.blame(error)
                raise
            if self._parts is not None:
                self._end_part()
            if left := length_hint(self._batches):
                if node.cancel_requested:
                    raise cancelled(node)
                before, now, in_slice = now, clock(), in_slice + 1
                if drops_gil and now - before > _WAKE_NS:
                    slice_start, in_slice = now, 0
                # Letting go takes a seventh of a slice, which is not worth it just before the end.
                elif now - slice_start > _SLICE_NS and 2 * left > in_slice:
                    time.sleep(0)
                    now = slice_start = clock()
                    in_slice = 0
        return None

    def _end_part(self) -> None:
        assert self._parts is not None
        self._parts.append((*self._part, self.node.engine.now()))

    def release(self) -> None:
        for slot, _ in self._code.late if self._code else ():
            self._table[slot].release()
        self._code = None
        self._table = []
        self._batches = iter(())
