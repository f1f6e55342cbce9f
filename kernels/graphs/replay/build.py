"""Optimising a program and compiling it, which for a long one is a part of its first replay."""

import functools
import threading
from collections.abc import Collection, Sequence
from typing import Any

from millstream.base.errors import OutOfMemoryError
from millstream.kernels.graphs import passes
from millstream.kernels.graphs.core import Base, GraphStep, LateStep, survey
from millstream.kernels.graphs.program import (
    Anchor,
    CollectiveStep,
    DynamicStep,
    Program,
    UploadStep,
)
from millstream.kernels.graphs.replay.interpreter import Code, Run
from millstream.kernels.graphs.replay.table import ArrayTable, Roots
from millstream.memory.allocator import Allocator
from millstream.memory.buffer import Buffer
from millstream.memory.core import Placed, watch
from millstream.streams.context import DeviceContext
from millstream.streams.copies.transfers import check_fits
from millstream.streams.engine.core import Gate, Node
from millstream.streams.engine.work import Placement
from millstream.tracing.record.records import Label


class Build:
    """The outcome of the passes, in the form that runs."""

    def __init__(
        self, name: str, program: Program, skip: Collection[str], allocator: Allocator
    ) -> None:
        self.program, self.reports = program, passes.optimise(program, skip)
        self.table, self.lent, self.outlines = ArrayTable(allocator), program.lent, program.outlines
        used = survey(program.steps)
        # The arena goes last, so that it and an output of its size don't swap blocks at each call.
        bases = dict.fromkeys(view.base for view in program.results)
        bases |= dict.fromkeys([base.home or base for base in used])
        if not program.segments:  # Otherwise they pass from one task to another.
            for base in self.outlines.keys() - program.returned:
                bases.pop(base, None)
        self.fresh = [base for base in bases if base.kind == "temporary" or base in self.outlines]
        self.own = [base for base in bases if base.kind in ("temporary", "dynamic")]

        # An asynchronous device may still be using them, and so may another branch.
        frees_early = not (program.segments or program.asynchronous) and program.on_host
        spent: dict[GraphStep, list[Base]] = {}
        for base in used if self.outlines else ():
            if base in self.outlines and base not in bases:
                spent.setdefault(program.steps[base.last], []).append(base)

        def late(step: GraphStep) -> Any:
            freed = spent.get(step, []) if frees_early else None
            fill = None if type(step) is DynamicStep else functools.partial(_fill, step, allocator)
            return LateStep(step, self.table, self.lent, freed, fill)

        self.by_segment = {
            segment: Code(name, segment.steps, self.table, late)
            for segment in program.segments or ()
            if not isinstance(segment.steps[0], CollectiveStep)
        }
        # A segment waits only for earlier ones, so they can all be run in a row too.
        self.code = [*self.by_segment.values()]
        if not program.segments:
            self.code = [Code(name, program.steps, self.table, late)]


def _fill(step: GraphStep, allocator: Allocator, outs: Sequence[Placed]) -> None:
    """An upload or a clean, of dynamic shapes."""
    for out in outs:
        if isinstance(step, UploadStep):
            check_fits(step.values, out.layout)
            allocator.from_host(out.array, step.values)
        else:
            allocator.zero(out.array)


class Builder:
    """Makes a program's build once, on whichever thread first asks."""

    def __init__(
        self, name: str, program: Program, skip: Collection[str], allocator: Allocator
    ) -> None:
        self.built: Build | None = None
        self._arguments = name, program, skip, allocator
        self._lock = threading.Lock()

    def build(self) -> Build:
        with self._lock:
            self.built = self.built or Build(*self._arguments)
        return self.built


class FirstRun(Run):
    """A replay that was submitted before the passes had run. It finds its own temporaries."""

    def __init__(
        self,
        label: Label,
        gates: list[Gate],
        builder: Builder,
        context: DeviceContext,
        roots: Roots,
        results: list[Base],
        captured: list[Base] | None,
    ) -> None:
        """`results` has each result's base. `captured` is None unless a user's kernel is run."""
        super().__init__(label, Placement.DEVICE, gates)
        self._builder, self._context, self._results = builder, context, results
        self._room = context.pool.limit - context.pool.statistics().in_use
        self._roots: dict[Base, Any] = {
            base: Anchor.of(each) for base, each in roots.items() if base.layout
        }
        lent = roots | {base: base.buffer for base in captured or () if base.buffer is not None}
        self.watches = {} if captured is None else {b: watch(e.lease) for b, e in lent.items()}

    def run(self, node: Node) -> object:
        build, roots, watches = self._builder.build(), self._roots, self.watches
        for recorded, view in zip(self._results, build.program.results, strict=True):
            if recorded in roots:
                roots[view.base], watches[view.base] = roots[recorded], watches.get(recorded)
        for base in build.fresh:
            if base.layout is not None and base not in roots:
                roots[base] = root = self._allocate(base, node)
                is_lent = base in build.lent and isinstance(root, Buffer)
                watches[base] = watch(roots[base].lease) if is_lent else None
        self.load(build.code, build.table.fill(roots), watches)
        return super().run(node)

    def _allocate(self, base: Base, node: Node) -> Buffer | Anchor:
        assert base.layout is not None
        self._room -= base.layout.padded
        try:
            return Buffer.over(
                self._context.pool.allocate(base.layout, None, node.site, wait=False)
            )
        except OutOfMemoryError:
            if self._room < 0:
                raise
        # Tasks that come after it have taken the room that it had at its submit.
        allocator = self._context.allocator
        segment = allocator.reserve(base.layout.padded)
        return Anchor(segment, 0, allocator.array(segment, 0, base.layout))

    def release(self) -> None:
        super().release()
        # Without the GIL, a dict that the loop has made is freed only later, by the loop.
        self._roots.clear()
        vars(self).pop("_builder", None)
