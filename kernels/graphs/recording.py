"""An optimised program, ready to be bound to a call's buffers and submitted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from millstream.base.sites import Site
from millstream.kernels.graphs import accesses, dynamic_steps, trees
from millstream.kernels.graphs.interpreter import Code, Run
from millstream.kernels.graphs.lanes import Fork, Inner
from millstream.kernels.graphs.program import (
    Base,
    CollectiveStep,
    Program,
    Segment,
    View,
    lane_title,
)
from millstream.kernels.graphs.table import ArrayTable, Roots, buffer_of, region_of
from millstream.memory.buffer import Buffer
from millstream.memory.history import Region
from millstream.streams.failure import Failure
from millstream.streams.stream import Stream
from millstream.streams.task import Task
from millstream.streams.work import Work
from millstream.tracing.records import Category, Label


class Result:
    """Stands, in what the function returned, for the program's result at this position."""

    def __init__(self, position: int) -> None:
        self.position = position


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
        regions = self.fixed + [roots[base]._region for base in self.roots]
        if self.views:
            regions += [region_of(view, roots) for view in self.views]
        return regions


class Recording:
    def __init__(self, name: str, program: Program, returned: Any, device: Any) -> None:
        self._arguments = program.arguments
        self._results = program.results
        self._returned = returned
        self._table = ArrayTable(device._allocator)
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
        own = [base.root for base in bases if base.kind in ("temporary", "dynamic")]
        reads, writes = accesses.declared(program)
        self._reads, self._writes = _Regions.of(reads), _Regions.of([*writes, *own])

        shapes = [view.layout for view in (*(b.root for b in self._arguments), *self._results)]
        nbytes = sum(step.label.nbytes for step in program.steps)
        category: Category = "annotation" if program.segments else "kernel"
        self._label = Label(name, category, [each for each in shapes if each], nbytes, "a graph")

    def replay(
        self, stream: Stream, buffers: Sequence[Buffer], site: Site, sources: Sequence[Task]
    ) -> Task:
        """Submit it as one task, which takes the results of `sources`."""
        roots = dict(zip(self._arguments, buffers, strict=True))
        after = [each._node for each in sources] if sources else ()
        if self._whole is None:
            return self._fork(stream, roots, site, sources, after)
        work = _run(self._whole, self._allocate(stream, roots, site), stream, roots)
        work.label = self._label
        out = self._declare(work, roots, sources)
        return Task(stream._enqueue(work, site, after), work, out)

    def _fork(
        self, stream: Stream, roots: Roots, site: Site, sources: Sequence[Task], after: Any
    ) -> Task:
        fork = Fork(self._label, stream, site)
        added: dict[Segment, Inner] = {}
        remaining = iter(self._segments or ())
        try:
            table = self._allocate(stream, roots, site)
            for segment in remaining:
                lane = fork.lane(lane_title(segment.lane), [added[each] for each in segment.after])
                if isinstance(step := segment.steps[0], CollectiveStep):
                    dynamic_steps.communicate(step, lane, roots)
                else:
                    lane._enqueue(_run(self._code[segment], table, stream, roots), site)
                added[segment] = lane.last
            out = self._declare(fork, roots, sources)
            return Task(fork.submit(stream, after), fork, out)
        except BaseException as error:
            # Each collective takes its number all the same, so that the ranks stay in step.
            for segment in remaining:
                if isinstance(step := segment.steps[0], CollectiveStep):
                    step.collective._refuse(step.keywords, step.site, error)
            fork.call_off(Failure(error))
            raise

    def _allocate(self, stream: Stream, roots: Roots, site: Site) -> list[Any]:
        """Add the outputs and the arena to `roots`, and return the table of arrays."""
        allocate, lane = stream._device._pool.allocate, stream._reuse_lane
        for base in self._fresh:
            roots[base] = Buffer._over(allocate(base.layout, lane, site))
        return self._table.fill(roots)

    def _declare(self, work: Work, roots: Roots, sources: Sequence[Task]) -> Any:
        """Tell the work what it touches, and return what the caller gets."""
        work.reads, work.writes = self._reads.find(roots), self._writes.find(roots)
        if sources:
            work.inputs = [each._work for each in sources]
        return self._out(roots)

    def _out(self, roots: Roots) -> Any:
        results = [buffer_of(view, roots) for view in self._results]
        if type(self._returned) is Result:
            return results[0]
        if self._returned is None:
            return None
        return trees.transform(
            self._returned, lambda leaf: results[leaf.position] if type(leaf) is Result else leaf
        )


def _run(code: Code, table: list[Any], stream: Stream, roots: Roots) -> Run:
    for slot, step in code.late:
        table[slot] = dynamic_steps.prepare(step, stream, roots)
    return Run(code, table)
