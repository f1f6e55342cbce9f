"""Steps in the form that runs fastest, and the task that runs them."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import length_hint
from typing import Any

from millstream.kernels.graphs.core import Base, DynamicBases, GraphStep, KernelStep, Listing, View
from millstream.kernels.graphs.program import Anchor, CleanStep, CopyStep, FusedStep, UploadStep
from millstream.kernels.graphs.replay.fused import Fused
from millstream.kernels.graphs.replay.table import ArrayTable, Watches, lending
from millstream.kernels.launch.core import DynamicLaunch, placement_of, takes_out_by_position
from millstream.kernels.loops import lookup
from millstream.kernels.loops.machine import Elementwise, Recipe, Routine
from millstream.memory.layout import layout_of
from millstream.streams.copies.transfers import CHEAP_BYTES
from millstream.streams.engine.core import Gate, Node, running
from millstream.streams.engine.failure import cancelled
from millstream.streams.engine.work import PENDING, Kind, Placement, Work
from millstream.tracing.record.records import Label

Instruction = tuple[int, Callable[..., Any], int, int, int, Any]
"""How to call what, with the slots of two operands and of the output. It adds next to nothing.

Last comes its step, or its `Routine`, which has the range of its nests in place of the operands.
"""

Batch = tuple[list[Instruction], bool]
"""With whether it runs without the GIL."""

# The forms of call. A step of the last form is `call(table, run)`.
_LOOPS, _BINARY_UFUNC, _UNARY_UFUNC, _BINARY, _UNARY, _OTHER = range(6)

_SLICE_NS = 400_000  # As between tasks: how long a worker may keep the GIL from the loop.
_WAKE_NS = 60_000  # A step that is without the GIL for this long has given the loop its turn.
_BATCH = 32  # Cheap steps between looks at the clock, and the most that the loop itself may run.
_SPOT_NS = 128_000  # About the time to wake a worker and then the loop, so less runs on the spot.
_CHEAP_NS = _SPOT_NS / _BATCH


class Code:
    """A run of steps, compiled against a table. Any number of replays can use it at once."""

    def __init__(
        self, name: str, steps: list[GraphStep], table: ArrayTable, late: Callable[[GraphStep], Any]
    ) -> None:
        """`late` compiles a step of dynamic shape."""
        self._listing = Listing(table.origin, _copies_of)  # Its routines need it kept.
        instructions = list(self._compile(steps, table, late))
        self.batches = list(_batched(instructions))
        self.label = Label(name, "kernel", (), sum([step.nbytes for step in steps]))
        called = [each[-1] for each in instructions if each[0] != _LOOPS]
        bindings = [step.binding for step in called if isinstance(step, KernelStep)]
        dynamic = [step for step in called if step.late]
        self.unsized = [out.base for step in dynamic for out in step.outs if out.layout is None]
        self.placement = placement_of(
            cheap=sum(map(_nanoseconds, instructions)) <= _SPOT_NS,
            built_in=all(each.built_in for each in bindings),
            native=not (dynamic or any(each.placement is Placement.WORKER for each in bindings)),
            nbytes=self.label.nbytes,
        )
        self.gates = gates_of(called)

    def _compile(
        self, steps: list[GraphStep], table: ArrayTable, late: Callable[[GraphStep], Any]
    ) -> Iterator[Instruction]:
        position = 0
        while position < len(steps):
            if table.allocator.on_host:
                position = self._listing.extend(routine := Routine(), steps, position)
                if routine.end:
                    yield _LOOPS, routine.run, 0, routine.end, 0, routine
            for step in steps[position : position + 1]:
                if isinstance(step, KernelStep):
                    yield _call(step, table)
                elif isinstance(step, FusedStep):
                    yield _other(Fused(step, table, self._listing), step)
                elif step.late:
                    yield _other(step.wrap(late(step)), step)
                else:
                    yield _copy(step, table) if isinstance(step, CopyStep) else _fill(step, table)
            position += 1


def gates_of(steps: Iterable[GraphStep]) -> list[Gate]:
    """In one order everywhere, or two replays could each hold a gate that the other needs."""
    return sorted({gate for step in steps for gate in step.gates}, key=id)


def _copies_of(step: GraphStep) -> list[tuple[Recipe, object, View]] | None:
    """If a step is only copies: the recipe, the source and the output of each."""
    sources: Sequence[Any] = step.operands
    if step.late or not isinstance(step, CleanStep | CopyStep | UploadStep):
        return None
    dtypes = [out.layout.dtype for out in step.outs if out.layout is not None]
    if isinstance(step, CleanStep):
        sources = [0] * len(dtypes)
    elif isinstance(step, UploadStep):
        values, base = step.values, Base("constant", None)
        if not values.flags.forc:
            return None
        base.anchor = Anchor(values.ravel("K"), 0)
        sources = [View(base, layout_of(values.shape, values.dtype, values.strides))]
    copies: list[tuple[Recipe, object, View]] = []
    for source, out, dtype in zip(sources, step.outs, dtypes, strict=True):
        given = source.layout.dtype if type(source) is View and source.layout else dtype
        if source != out:
            copies.append((Elementwise(lookup.cast(given, dtype)), source, out))
    return copies


def _nanoseconds(instruction: Instruction) -> float:
    """A guess, which is infinite unless it is a routine or a cheap step."""
    step = instruction[-1]
    if isinstance(step, Routine):
        return step.nanoseconds
    if isinstance(step, KernelStep):
        return _CHEAP_NS if step.binding.placement is Placement.SPOT else math.inf
    only_moves = isinstance(step, CleanStep | CopyStep | UploadStep) and not step.late
    return _CHEAP_NS if only_moves and step.nbytes <= CHEAP_BYTES else math.inf


def _drops_gil(step: object) -> bool:
    if isinstance(step, KernelStep):
        return step.binding.by_block is not None or step.kernel.name == "matmul"
    return isinstance(step, FusedStep | Routine)


def _batched(instructions: list[Instruction]) -> Iterator[Batch]:
    """A step that isn't cheap is alone in its batch, so one that goes on elsewhere always is."""
    for cheap, run in itertools.groupby(instructions, lambda each: _nanoseconds(each) <= _CHEAP_NS):
        while batch := list(itertools.islice(run, _BATCH if cheap else 1)):
            yield batch, not cheap and _drops_gil(batch[0][-1])


def _fill(step: GraphStep, table: ArrayTable) -> Instruction:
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
        lending(step, function, allocator, run)(*[arrays[each] for each in operands], out=out)

    return _other(call, step)


def _other(call: Callable[[list[Any], "Run"], object], step: GraphStep) -> Instruction:
    return _OTHER, call, 0, 0, 0, step


def _by_step(batch: list[Instruction]) -> list[Instruction]:
    """An instruction for each step, so that each can be timed."""
    parts = []
    for instruction in batch:
        if instruction[0] == _LOOPS:
            _, call, _, _, _, routine = instruction
            parts += [(_LOOPS, call, start, stop, 0, step) for step, start, stop in routine.parts()]
        else:
            parts.append(instruction)
    return parts


class Run(Work):
    """One replay's pass through some code, which it has to be given before it runs."""

    node: Node
    dynamic: DynamicBases

    def __init__(self, label: Label, placement: Placement, gates: Sequence[Gate]) -> None:
        super().__init__(label, Kind.KERNEL, placement)
        self.gates = gates
        self._code: Sequence[Code] = ()
        self._parts: list[tuple[Label, int, int]] | None = None
        self.launches: list[DynamicLaunch] = []  # Those whose memory the device may still be using.

    def load(self, code: Sequence[Code], table: list[Any], watches: Watches) -> None:
        self._code, self._table, self.watches = code, table, watches

    def run(self, node: Node) -> object:
        self.node = node
        batches = [batch for code in self._code for batch in code.batches]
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

    def _go(self) -> object:
        table, node, clock = self._table, self.node, time.perf_counter_ns
        now = slice_start = clock()
        in_slice = 0
        for batch, drops_gil in self._batches:
            if self._parts is not None:
                self._part = batch[0][-1].label, node.engine.now()
            try:
                for form, call, first, second, out, step in batch:  # noqa: B007 - for the handler.
                    if form == _LOOPS:
                        call(table[0], node, first, second)
                    elif form == _BINARY_UFUNC:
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
                if not isinstance(step, FusedStep | Routine):  # Those know the very step.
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
        for code in self._code:
            if code.unsized:
                self.dynamic.release(code.unsized)
        while self.launches:
            self.launches.pop().let_go()
        vars(self).pop("dynamic", None)
        self._code = ()
        self._table = []
        self._batches = iter(())
