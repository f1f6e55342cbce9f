"""`recording`, `load_trace`, and the `Trace` that both give."""

import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from millstream.base.contexts import bracket
from millstream.base.errors import TraceWarning, UsageError
from millstream.base.options import at_least
from millstream.tracing.analysis.critical import critical_path
from millstream.tracing.analysis.diff import Diff, compare
from millstream.tracing.analysis.report import Summary
from millstream.tracing.analysis.results import TaskInfo
from millstream.tracing.analysis.summary import summarise
from millstream.tracing.analysis.tasks import describe_path, describe_tasks
from millstream.tracing.analysis.what_if import what_if
from millstream.tracing.formats.save import save
from millstream.tracing.formats.source import DEFAULT_MAX_BYTES
from millstream.tracing.model.merge import merge
from millstream.tracing.model.steps import with_steps
from millstream.tracing.model.timeline import Timeline
from millstream.tracing.page import notebook_frame
from millstream.tracing.patterns import compile_pattern, compile_patterns
from millstream.tracing.record import records
from millstream.tracing.record.capture import capture
from millstream.tracing.record.records import Log
from millstream.tracing.text import printable


class Trace:
    """A timeline of tasks, from `trace()` or `load_trace()`.

    A recorded trace can be read at any time and from any thread, and shows each task as it then is.
    """

    def __init__(self, read: Callable[[], Timeline]) -> None:
        self._read = read

    def save(self, path: str | os.PathLike[str], *, before: "Trace | None" = None) -> list[Path]:
        """Writes Chrome trace JSON (`.json`, `.json.gz`) or a page (`.html`), atomically.

        With `{rank}` in the path, each rank gets a file of its own. Returns the files written.
        In a job, a file that another rank has saved is kept, and this rank's name gets its number.
        With `before`, a page also shows what changed since that trace.
        """
        changes = None if before is None else before.diff(self).to_dict()
        return save(self._read(), path, changes)

    def summary(self) -> Summary:
        """Busy and idle time, overlap, the top kernels and more. Print it to read it."""
        timeline = self._read()
        return summarise(timeline, critical_path(timeline))

    def tasks(self) -> list[TaskInfo]:
        """Every task of every stream."""
        timeline = self._read()
        return list(describe_tasks(timeline, np.flatnonzero(timeline.stream_tasks())))

    def critical_path(self) -> list[TaskInfo] | None:
        """The chain of tasks that decided when the last one ended, if the trace can tell."""
        timeline = self._read()
        path = critical_path(timeline)
        return describe_path(timeline, path) if path else None

    def crop(self, start_us: float | None = None, end_us: float | None = None) -> "Trace":
        """The tasks that ran or waited in a window, which is all that the figures then cover."""
        timeline = self._read()
        start = timeline.start if start_us is None else start_us * 1000
        end = timeline.end if end_us is None else end_us * 1000
        if math.isnan(start - end) or start > min(end, timeline.end) or end < timeline.start:
            raise UsageError(
                f"can't crop from {start / 1000} to {end / 1000} us: the window must run forwards "
                f"and meet the trace, which is {timeline.start / 1000} to {timeline.end / 1000} us"
            )
        cropped = timeline.cropped(round(max(start, timeline.start)), round(min(end, timeline.end)))
        return Trace(lambda: cropped)

    def with_steps(self, pattern: str) -> "Trace":
        """The trace whose steps are the spans or ranges that a regular expression matches."""
        timeline = with_steps(self._read(), compile_pattern(pattern))
        if not timeline.steps:
            timeline = timeline.noting(f"No steps: no span or range matches {pattern!r}.")
        return Trace(lambda: timeline)

    def diff(self, after: "Trace") -> Diff:
        """What changed from this trace to another, by kernel, step and wait reason."""
        if not isinstance(after, Trace):
            raise UsageError(
                f"diff takes a trace, as in before.diff(ms.load_trace(path)), not {after!r}"
            )
        return compare(self._read(), after._read())

    def what_if(self, factors: Mapping[str, float]) -> "Trace":
        """The trace that would result if some tasks took so many times as long.

        Each key is a regular expression for a task's name or category, as in `{"matmul": 0.5}`.
        Dependencies and the host's own delays are kept.
        """
        predicted = what_if(self._read(), factors)
        return Trace(lambda: predicted)

    def _repr_html_(self) -> str:
        return notebook_frame(self._read())


class _Recording:
    def __init__(self, last: int | None) -> None:
        # One more shows whether any were dropped. As a rule, a task allocates and frees once, and
        # has no more than a few awaits, spans or items.
        self.log = Log(
            tasks=deque(maxlen=last and last + 1),
            stragglers=deque(maxlen=last),
            memory=deque(maxlen=last and 2 * last),
            awaits=deque(maxlen=last and 4 * last),
            spans=deque(maxlen=last and 4 * last + 1),
            items=deque(maxlen=last and 4 * last + 1),
            stalls=deque(maxlen=last),
            crashes=deque(maxlen=last),
        )
        self._final: Timeline | None = None

    def read(self) -> Timeline:
        if self._final is not None:
            return self._final
        stopped = self.log.closed is not None
        timeline = capture(self.log)
        if stopped and not (timeline.tasks.unfinished() & timeline.work()).any():
            self._final = timeline
        return timeline


@bracket
def recording(last: int | None = None) -> Iterator[Trace]:
    """`ms.trace`, except that it watches a loop only once that has a device or a span."""
    recorder = _Recording(None if last is None else at_least(1, "last", last))
    records.start(recorder.log)
    yield Trace(recorder.read)
    records.stop(recorder.log)


def load_trace(
    *paths: str | os.PathLike[str],
    communication: str | Iterable[str] = (),
    max_bytes: int = DEFAULT_MAX_BYTES,
) -> Trace:
    """Reads traces onto one timeline: ours, PyTorch's, Nsight's, MindSpore's, JAX's or Chrome's.

    A kernel whose name matches a regular expression in `communication` counts as communication,
    besides those known. A gzipped file may unpack to `max_bytes` at most.
    """
    from millstream.tracing.formats.load import load  # A program that only records needs none.

    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UsageError("load_trace takes one or more paths, as in load_trace(*paths)")
    patterns = compile_patterns(communication)
    timelines = []
    for path in paths:
        found, problems = load(path, patterns, max_bytes)
        for problem in problems:
            warnings.warn(problem, TraceWarning, stacklevel=2)
        timelines += [timeline.noting(*map(printable, problems)) for timeline in found]
    merged = merge(timelines)
    return Trace(lambda: merged)
