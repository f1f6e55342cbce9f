"""Steps of dynamic shape, which each replay plans and allocates for as it comes to them."""

from collections.abc import Callable, Collection, Sequence
from contextvars import copy_context
from typing import Any, Protocol

from millstream.kernels.graphs.core import Base, GraphStep, View
from millstream.kernels.graphs.program import Anchor, DynamicStep, UploadStep
from millstream.kernels.graphs.replay.table import ArrayTable, Pass, Watches
from millstream.kernels.launch.dynamic import DynamicLaunch
from millstream.memory.buffer import Buffer
from millstream.memory.core import watch
from millstream.memory.pending import DynamicShape, Outline, Pending, Placed
from millstream.memory.pool.pool import Pool
from millstream.streams.copies.transfers import check_fits
from millstream.streams.dynamic_output import DynamicOutput


class DynamicBases:
    """Where one replay has its bases of dynamic shape.

    Only those that something outside its task will use have to exist when it is submitted.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._roots: dict[Base, Pending] = {}
        self._outputs: dict[Base, DynamicOutput] = {}  # They keep its own bases allocated.

    def adopt(self, base: Base, buffer: Buffer) -> None:
        """The base is a buffer that something else fills."""
        if (pending := buffer.pending) is None:
            segment, start, _ = Anchor.of(buffer)
            shape = DynamicShape(self._pool.allocator, segment, start, buffer.layout)
            pending = Pending(shape, buffer.outline())
        self._roots[base] = pending

    def output(self, base: Base, outline: Outline) -> DynamicOutput:
        if base not in self._outputs:
            self._outputs[base] = DynamicOutput(self._pool, outline)
            self._roots[base] = self._outputs[base].pending
        return self._outputs[base]

    def place(self, view: View) -> Placed:
        """Once its base has been written."""
        base = view.base
        if base not in self._roots:
            assert base.buffer is not None
            self.adopt(base, base.buffer)
        pending = self._roots[base]
        for step, outline in view.chain.steps() if view.chain else ():
            pending = pending.view(step, outline)
        return pending.resolve()

    def release(self, bases: Collection[Base]) -> None:
        for base in bases:
            self._outputs.pop(base, None)


class DynamicPass(Pass, Protocol):
    dynamic: DynamicBases
    launches: list[DynamicLaunch]  # To be released when its task has ended.


def compiled(
    step: GraphStep, table: ArrayTable, lent: Collection[Base], spent: Sequence[Base] | None
) -> Callable[[list[Any], DynamicPass], None]:
    """`spent` has the bases that no later step uses. It is None if nothing is to be freed yet."""
    allocator = table.allocator
    allocates = isinstance(step, DynamicStep) and bool(step.call.outlines)
    outs = () if allocates else step.outs
    slots = {v: table.slot(v) for v in (*step.operands, *outs) if type(v) is View and v.layout}

    def places(views: Sequence[Any], arrays: list[Any], run: DynamicPass) -> list[Any]:
        def place(view: View) -> Placed:
            if view.layout is None:
                return run.dynamic.place(view)
            return Placed(view.layout, view.offset, arrays[slots[view]])

        return [place(each) if type(each) is View else each for each in views]

    def fill(arrays: list[Any], run: DynamicPass) -> None:
        for layout, _, array in places(outs, arrays, run):
            if isinstance(step, UploadStep):
                check_fits(step.values, layout)
                allocator.from_host(array, step.values)
            else:
                allocator.zero(array)
        run.dynamic.release(spent or ())

    def launch(arrays: list[Any], run: DynamicPass) -> None:
        assert isinstance(step, DynamicStep)
        targets = places(outs, arrays, run) if outs else None
        work = DynamicLaunch(step.call, places(step.operands, arrays, run), targets)
        run.launches.append(work)
        if allocates:
            work.outputs = _outputs(step, run.dynamic, lent, run.watches)
        if not step.kernel.pure:
            given = (*step.operands, *step.outs)
            work.watches = [run.watches.get(e.base) if type(e) is View else None for e in given]
        copy_context().run(work.run, run.node)
        if spent is not None:
            run.launches.pop().release()
            run.dynamic.release(spent)

    return launch if isinstance(step, DynamicStep) else fill


def _outputs(
    step: DynamicStep, dynamic: DynamicBases, lent: Collection[Base], watches: Watches
) -> list[DynamicOutput]:
    outputs = []
    for out, outline in zip(step.outs, step.call.outlines, strict=True):
        outputs.append(dynamic.output(out.base, outline))
        if out.base in lent and out.base not in watches:
            watches[out.base] = watch(outputs[-1].lease)
    return outputs
