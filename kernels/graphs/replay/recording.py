"""A program, ready to be bound to a call's buffers and submitted."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import attrs

from millstream.kernels.graphs.call import Call
from millstream.kernels.graphs.core import Base, DynamicBases, GraphStep, View, declared
from millstream.kernels.graphs.program import (
    CollectiveStep,
    LaneName,
    Program,
    Segment,
    lane_title,
)
from millstream.kernels.graphs.record.results import Returned
from millstream.kernels.graphs.replay.branch_streams import Branch
from millstream.kernels.graphs.replay.build import Build, Builder, FirstRun
from millstream.kernels.graphs.replay.interpreter import Code, Run, gates_of
from millstream.kernels.graphs.replay.table import Roots, Watches, buffer_of, region_of
from millstream.memory.buffer import Buffer
from millstream.memory.core import Region, watch
from millstream.streams.calls.operands import Operands
from millstream.streams.context import DeviceContext
from millstream.streams.engine.branches import Fork
from millstream.streams.engine.core import Outcome
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.work import Work
from millstream.streams.task import Task
from millstream.tracing.record.records import Label

_FEW_STEPS = 64  # The passes on no more than this take about as long as a hand-over to a worker.


class _Regions(NamedTuple):
    """Declared accesses, by how much it takes to find their regions."""

    fixed: list[Region]
    roots: list[Base]
    views: list[View]

    @classmethod
    def of(cls, views: Sequence[View]) -> "_Regions":
        captured = [view for view in views if view.base.kind == "captured"]
        passed = [view for view in views if view.base.kind != "captured"]
        return cls(
            [region_of(view, {}) for view in captured],
            [view.base for view in passed if view == view.base.root],
            [view for view in passed if view != view.base.root],
        )

    def find(self, roots: Roots) -> list[Region]:
        regions = self.fixed + [roots[base].region for base in self.roots]
        if self.views:
            regions += [region_of(view, roots) for view in self.views]
        return regions


class Recording:
    def __init__(
        self,
        name: str,
        program: Program,
        returned: Returned,
        skip: Collection[str],
        context: DeviceContext,
    ) -> None:
        self._arguments, self._returned = program.arguments, returned
        self._recorded_results = program.results
        self._outlines = program.outlines
        reads, writes = declared(program.steps)
        self._reads, self._writes = _Regions.of(reads), _Regions.of(writes)
        shapes = [view.layout for view in (*(b.root for b in self._arguments), *program.results)]
        nbytes = sum([step.nbytes for step in program.steps])
        self._label = Label(name, "kernel", [each for each in shapes if each], nbytes, "a graph")
        self._builder = Builder(name, program, skip, context.allocator)

        effects = [step for step in program.steps if step.effects]
        self._gates = gates_of(effects)
        self._captured = [view.base for view in (*reads, *writes)] if effects else None
        if len(program.steps) <= _FEW_STEPS or not _can_wait(program, effects, context):
            self.build()

    def build(self) -> Build:
        return self._builder.build()

    def replay(self, call: Call) -> Task:
        """Submit it as one task."""
        intake, stream = call.intake, call.stream
        roots = dict(zip(self._arguments, call.buffers, strict=True))
        build = self._builder.built
        if build is not None and build.program.segments:
            return self._fork(build, call, roots)
        work: Run
        if build is None:
            results = self._recorded_results
            bases = [view.base for view in results]
            own = [base for base in dict.fromkeys(bases) if not base.external]
            dynamic = self._allocate(own, intake, roots)
            first = self._builder, stream.context, roots, bases, self._captured
            work = FirstRun(self._label, self._gates, *first)
        else:
            results, own = build.program.results, build.own
            dynamic = self._allocate(build.fresh, intake, roots)
            table, watches = build.table.fill(roots), _watches(build, roots)
            work = _run(build.code[0], table, self._label, watches)
        work.dynamic = dynamic
        self._declare(work, roots, intake)
        work.writes = [*work.writes, *[roots[base].region for base in own]]
        return self._put(work, call, roots, results)

    def _fork(self, build: Build, call: Call, roots: Roots) -> Task:
        intake, stream, site = call.intake, call.stream, call.intake.site
        fork = Fork(attrs.evolve(self._label, category="annotation"), stream.context.engine, site)
        branches: dict[LaneName, Branch] = {}
        added: dict[Segment, Outcome] = {}
        remaining = iter(build.program.segments or ())
        try:
            dynamic = self._allocate(build.fresh, intake, roots)
            table, watches = build.table.fill(roots), _watches(build, roots)
            self._declare(fork, roots, intake)
            for segment in remaining:
                if segment.lane not in branches:
                    branches[segment.lane] = Branch(fork, stream, lane_title(segment.lane))
                branch = branches[segment.lane]
                branch.after = [added[each] for each in segment.after]
                if isinstance(step := segment.steps[0], CollectiveStep):
                    for base, buffer in _communicate(step, branch, roots):
                        roots[base] = buffer
                        watches[base] = watch(buffer.lease) if base in build.lent else None
                        dynamic.adopt(base, buffer)
                else:
                    code = build.by_segment[segment]
                    run = _run(code, table, code.label, watches)
                    run.dynamic = dynamic
                    branch.put(run, site)
                added[segment] = branch.last
            fork.join()
            fork.writes = [*fork.writes, *[roots[base].region for base in build.own]]
            task = self._put(fork, call, roots, build.program.results)
        except BaseException as error:
            # Each collective takes its number all the same, so that the ranks stay in step.
            for segment in remaining:
                if isinstance(step := segment.steps[0], CollectiveStep):
                    step.collective.refuse(step.keywords, step.site, error)
            fork.call_off(Failure(error))
            raise
        fork.bind(task.node)
        return task

    def _allocate(self, bases: Sequence[Base], intake: Operands, roots: Roots) -> DynamicBases:
        """Add a buffer for each of these to the arguments."""
        context, lane = intake.stream.context, intake.stream.reuse_strand
        dynamic = DynamicBases(context)
        for base in self._arguments:
            if base.layout is None:
                dynamic.adopt(base, roots[base])
        for base in bases:
            if base.layout is None:
                roots[base] = Buffer.of_output(dynamic.output(base, self._outlines[base]))
            else:
                roots[base] = context.allocate(base.layout, lane, intake.site)
        return dynamic

    def _declare(self, work: Work, roots: Roots, intake: Operands) -> None:
        """Tell the work what it touches of the caller's, and submit the uploads that it needs."""
        work.reads, work.writes = self._reads.find(roots), self._writes.find(roots)
        work.inputs = intake.inputs
        intake.commit(work)

    def _put(self, work: Work, call: Call, roots: Roots, results: Sequence[View]) -> Task:
        stream, buffers = call.stream, [buffer_of(view, roots) for view in results]
        out, mirrors = self._returned.build(buffers, call.key.containers)
        task = stream.put(work, call.intake.site, out)
        if self._returned.kept:
            mirrors += self._returned.settle(buffers)
        for mirror in mirrors:
            stream.context.add_mirror(mirror)
        return task


def _can_wait(program: Program, effects: Sequence[GraphStep], context: DeviceContext) -> bool:
    """Whether a replay can be submitted before the passes have run.

    It can't if it has collectives, which take their places in their groups' order at submit, or if
    the user's kernels may count on running side by side. Nor does it pay with no worker to compute.
    """
    if not (program.on_host and context.engine.executor.has_threads) or program.asynchronous:
        return False
    return not program.communicates and len({step.stream for step in effects}) <= 1


def _communicate(step: CollectiveStep, stream: Branch, roots: Roots) -> list[tuple[Base, Buffer]]:
    """Submit a collective. Returns the outputs that it has allocated."""
    operands = [buffer_of(each, roots) for each in step.operands]
    keywords = dict(step.keywords)
    if step.has_counts:
        keywords["counts"] = operands.pop()
    if step.outs and not step.allocates:
        keywords["out"] = [buffer_of(out, roots) for out in step.outs]
    args = tuple(operands) or (None,) * step.count
    made = step.collective.submit_to(stream, args, keywords, step.site).out
    if not step.allocates:
        return []
    buffers = made if isinstance(made, tuple) else (made,)
    return list(zip((out.base for out in step.outs), buffers, strict=True))


def _watches(build: Build, roots: Roots) -> Watches:
    """Those that don't exist yet are added as they are made."""
    if not build.lent:
        return {}
    buffers = {
        base: base.buffer if base.buffer is not None else roots.get(base) for base in build.lent
    }
    return {base: watch(each.lease) for base, each in buffers.items() if each is not None}


def _run(code: Code, table: list[Any], label: Label, watches: Watches) -> Run:
    run = Run(label, code.placement, code.gates)
    run.load((code,), table, watches)
    return run
