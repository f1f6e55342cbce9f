"""An optimised program, ready to be bound to a call's buffers and submitted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from millstream.kernels.graphs.call import Call
from millstream.kernels.graphs.program import (
    Base,
    CollectiveStep,
    LaneName,
    Program,
    Segment,
    View,
    lane_title,
)
from millstream.kernels.graphs.record.results import Returned
from millstream.kernels.graphs.replay import accesses, dynamic_steps
from millstream.kernels.graphs.replay.branch_streams import Branch
from millstream.kernels.graphs.replay.interpreter import Code, Run
from millstream.kernels.graphs.replay.routines import Watches
from millstream.kernels.graphs.replay.table import ArrayTable, Roots, buffer_of, region_of
from millstream.memory.allocator import Allocator
from millstream.memory.core import Region, watch
from millstream.streams.calls.operands import Operands
from millstream.streams.core import BaseStream
from millstream.streams.engine.branches import Fork
from millstream.streams.engine.core import Outcome
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.work import Work
from millstream.streams.task import Task
from millstream.tracing.record.records import Category, Label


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
        self, name: str, program: Program, returned: Returned, allocator: Allocator
    ) -> None:
        self._arguments = program.arguments
        self._results = program.results
        self._returned = returned
        self._table = ArrayTable(allocator)
        self._segments = program.segments
        self._code = {
            segment: Code(name, segment.steps, self._table)
            for segment in program.segments or ()
            if not isinstance(segment.steps[0], CollectiveStep)
        }
        self._whole = None if program.segments else Code(name, program.steps, self._table)

        bases = program.bases()
        # The arena goes last, so that it and an output of its size don't swap blocks at each call.
        temporaries = (base for base in bases if base.kind == "temporary")
        self._fresh = sorted(temporaries, key=program.returned.__contains__, reverse=True)
        self._own = [base for base in bases if base.kind in ("temporary", "dynamic")]
        self._lent = program.lent
        reads, writes = accesses.declared(program)
        self._reads, self._writes = _Regions.of(reads), _Regions.of(writes)

        shapes = [view.layout for view in (*(b.root for b in self._arguments), *self._results)]
        nbytes = sum(step.label.nbytes for step in program.steps)
        category: Category = "annotation" if program.segments else "kernel"
        self._label = Label(name, category, [each for each in shapes if each], nbytes, "a graph")

    def replay(self, call: Call) -> Task:
        """Submit it as one task."""
        intake, stream = call.intake, call.stream
        roots = dict(zip(self._arguments, call.buffers, strict=True))
        if self._whole is None:
            return self._fork(call, roots)
        table = self._allocate(intake, roots)
        work = _run(self._whole, table, self._label, stream, roots, self._watches(roots))
        self._declare(work, roots, intake)
        work.writes = [*work.writes, *[roots[base].region for base in self._own]]
        return self._put(work, call, roots)

    def _fork(self, call: Call, roots: Roots) -> Task:
        intake, stream, site = call.intake, call.stream, call.intake.site
        fork = Fork(self._label, stream.context.engine, site)
        branches: dict[LaneName, Branch] = {}
        added: dict[Segment, Outcome] = {}
        remaining = iter(self._segments or ())
        try:
            table = self._allocate(intake, roots)
            watches = self._watches(roots)
            self._declare(fork, roots, intake)
            for segment in remaining:
                if segment.lane not in branches:
                    branches[segment.lane] = Branch(fork, stream, lane_title(segment.lane))
                branch = branches[segment.lane]
                branch.after = [added[each] for each in segment.after]
                if isinstance(step := segment.steps[0], CollectiveStep):
                    dynamic_steps.communicate(step, branch, roots)
                else:
                    code = self._code[segment]
                    branch.put(_run(code, table, code.label, stream, roots, watches), site)
                added[segment] = branch.last
            fork.join()
            fork.writes = [*fork.writes, *[roots[base].region for base in self._own]]
            task = self._put(fork, call, roots)
        except BaseException as error:
            # Each collective takes its number all the same, so that the ranks stay in step.
            for segment in remaining:
                if isinstance(step := segment.steps[0], CollectiveStep):
                    step.collective.refuse(step.keywords, step.site, error)
            fork.call_off(Failure(error))
            raise
        fork.bind(task.node)
        return task

    def _allocate(self, intake: Operands, roots: Roots) -> list[Any]:
        """Add the outputs and the arena to `roots`, and return the table of arrays."""
        allocate, lane = intake.stream.context.allocate, intake.stream.reuse_strand
        for base in self._fresh:
            assert base.layout is not None
            roots[base] = allocate(base.layout, lane, intake.site)
        return self._table.fill(roots)

    def _declare(self, work: Work, roots: Roots, intake: Operands) -> None:
        """Tell the work what it touches of the caller's, and submit the uploads that it needs."""
        work.reads, work.writes = self._reads.find(roots), self._writes.find(roots)
        work.inputs = intake.inputs
        intake.commit(work)

    def _put(self, work: Work, call: Call, roots: Roots) -> Task:
        stream, buffers = call.stream, [buffer_of(view, roots) for view in self._results]
        out, mirrors = self._returned.build(buffers, call.key.containers)
        task = stream.put(work, call.intake.site, out)
        if self._returned.kept:
            mirrors += self._returned.settle(buffers)
        for mirror in mirrors:
            stream.context.add_mirror(mirror)
        return task

    def _watches(self, roots: Roots) -> Watches:
        """Those of dynamic shape are left to the steps that use them, which are made anew."""
        if not self._lent:
            return {}
        buffers = {
            base: base.buffer if base.buffer is not None else roots.get(base) for base in self._lent
        }
        return {base: watch(each.lease) for base, each in buffers.items() if each is not None}


def _run(
    code: Code, table: list[Any], label: Label, stream: BaseStream, roots: Roots, watches: Watches
) -> Run:
    for slot, step in code.late:
        table[slot] = dynamic_steps.prepare(step, stream, roots)
    return Run(code, table, label, watches)
