"""Writes a timeline as Chrome trace JSON that Perfetto opens and that loads back whole.

Events are formatted by hand, one a line: all that tasks share is encoded once, not once a task.
"""

import itertools
import json
from collections.abc import Iterator

import attrs
import numpy as np

from millstream.tracing.model import layout
from millstream.tracing.model.columns import NO_INDEX, NO_TIME, Numbering
from millstream.tracing.model.timeline import (
    Category,
    Prediction,
    Reason,
    SliceLabel,
    SliceState,
    SpanPath,
    StepRange,
    Timeline,
)

VERSION = 3

_BATCH = 8192
_DEPTH_POINTS = 2000
_STATES = [state.word for state in SliceState]
_REASONS = [reason.word for reason in Reason]


def chrome_json(timeline: Timeline) -> Iterator[bytes]:
    """The file, in pieces."""
    yield _header(timeline).encode()
    events = _Events(timeline).all()
    separator = ""
    while batch := list(itertools.islice(events, _BATCH)):
        yield (separator + ",\n".join(batch)).encode()
        separator = ",\n"
    yield b"\n]}\n"


def _header(timeline: Timeline) -> str:
    """All but the events. It comes first, so that a truncated file still has it."""
    header: dict[str, object] = {
        "millstream": {
            "version": VERSION,
            "tasks": len(timeline.tasks),
            "epoch_ns": timeline.epoch,
            "start_ns": timeline.start,
            "end_ns": timeline.end,
            "ranks": list(timeline.ranks),
            "ranked": timeline.ranked,
            "linked": timeline.linked,
            "has_awaits": timeline.has_awaits,
            "notes": list(timeline.notes),
            "lanes": [attrs.asdict(lane) for lane in timeline.lanes],
            "memory": [{"rank": curve.rank, "device": curve.device} for curve in timeline.memory],
            "steps": [_step(step) for step in timeline.steps],
            "prediction": timeline.prediction and _prediction(timeline.prediction),
        },
        "displayTimeUnit": "ns",
    }
    if len(timeline.ranks) == 1:
        header["distributedInfo"] = {"rank": timeline.ranks[0]}
    return json.dumps(header)[:-1] + ', "traceEvents": [\n'


def _step(step: StepRange) -> dict[str, object]:
    times = {"opened_ns": step.opened, "closed_ns": step.closed}
    known = {key: time for key, time in times.items() if time != NO_TIME}
    return {"name": step.name, "rank": step.rank, **known}


def _prediction(prediction: Prediction) -> dict[str, object]:
    return {"factors": dict(prediction.factors), "recorded_ns": prediction.recorded}


def _metadata(kind: str, pid: int, tid: int, **args: object) -> str:
    return json.dumps({"ph": "M", "name": kind, "pid": pid, "tid": tid, "ts": 0, "args": args})


def _shared_parts(label: SliceLabel) -> tuple[str, str]:
    """How the events of the tasks with this label begin and end."""
    fields = {name: value for name, value in label._asdict().items() if value}
    fields.pop("name", None)
    fields.pop("category", None)
    args = "".join(f',"{name}":{json.dumps(value)}' for name, value in fields.items())
    return f'{{"ph":"X","cat":"{label.category.word}","name":{json.dumps(label.name)}', args + "}}"


def _span_args(span: SpanPath) -> str:
    args = f',"span":{json.dumps(span.text)}'
    return f'{args},"nesting":{json.dumps(span.exact)}' if span.exact else args


class _Events:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._lanes = list(layout.lanes_in_order(timeline))
        self._processes = Numbering[tuple[int, str]]()
        self._track_texts: dict[int, str] = {}
        self._tid = np.zeros(len(timeline.tasks), np.int32)

    def all(self) -> Iterator[str]:
        yield from self._tracks()
        yield from self._slices_and_flows()
        yield from self._counters()

    def _process(self, rank: int, device: str) -> int:
        return self._processes[rank, device] + 1

    def _tracks(self) -> Iterator[str]:
        """Names the tracks, and puts each task on one.

        Perfetto drops a slice that partly overlaps another, so a lane may need several tracks.
        """
        timeline, tasks = self._timeline, self._timeline.tasks
        devices = [(lane.rank, lane.device) for _, lane, _ in self._lanes]
        devices += [(curve.rank, curve.device) for curve in timeline.memory]
        for rank, device in dict.fromkeys(devices):
            pid = self._process(rank, device)
            name = f"rank {rank}: {device}" if timeline.ranked else device
            yield _metadata("process_name", pid, 0, name=name)
            yield _metadata("process_sort_index", pid, 0, sort_index=pid)

        # Perfetto takes a tid of 0, or one equal to a pid, for a process's main thread.
        first_tid, categories = len(self._processes) + 1, timeline.categories()
        for _, lane, rows in self._lanes:
            # One request that lies within another's time is no part of it.
            are_apart = lane.kind == "queue" or (categories[rows[:1]] >= Category.SPAN).any()
            arrange = layout.stack if are_apart else layout.nest
            levels = arrange(tasks.start[rows], tasks.end[rows])
            pid, count = self._process(lane.rank, lane.device), int(levels.max(initial=0)) + 1
            self._tid[rows] = first_tid + levels
            for tid in range(first_tid, first_tid + count):
                self._track_texts[tid] = f'"pid":{pid},"tid":{tid}'
                yield _metadata("thread_name", pid, tid, name=lane.name)
                yield _metadata("thread_sort_index", pid, tid, sort_index=tid)
            first_tid += count

    def _slices_and_flows(self) -> Iterator[str]:
        """Each slice, followed by the flows that it completes."""
        timeline = self._timeline
        shared = [_shared_parts(label) for label in timeline.labels]
        meetings = [json.dumps(meeting) for meeting in timeline.meetings]
        spans = [_span_args(span) for span in timeline.spans]
        flows = self._flows()
        flow = next(flows, None)
        for first in range(0, len(timeline.tasks), _BATCH):
            batch = slice(first, first + _BATCH)
            numbers = range(len(timeline.tasks))[batch]
            rows = zip(numbers, *timeline.tasks[batch].lists(), strict=True)
            for row, lane, label, state, reason, meeting, step, span, *rest in rows:
                launcher, its_batch, submitted, head, ready, start, joined, end = rest
                opening, closing = shared[label]
                args = f'"id":{row},"stream":{lane},"state":"{_STATES[state]}"'
                if submitted != NO_TIME:
                    args += f',"submitted":{submitted / 1000}'
                if head != NO_TIME:
                    args += f',"head":{head / 1000}'
                if ready != NO_TIME:
                    args += f',"ready":{ready / 1000}'
                if reason != Reason.UNKNOWN:
                    args += f',"waited_for":"{_REASONS[reason]}"'
                if NO_TIME < ready < start and not timeline.lanes[lane].foreign:
                    args += f',"no_free_worker_us":{(start - ready) / 1000}'
                if joined != NO_TIME:
                    args += f',"peers_joined":{joined / 1000}'
                if meeting != NO_INDEX:
                    args += f',"meeting":{meetings[meeting]}'
                if step != NO_INDEX:
                    args += f',"step":{step}'
                if span != NO_INDEX:
                    args += spans[span]
                if launcher != NO_INDEX:
                    args += f',"launcher":{launcher}'
                if its_batch != NO_INDEX:
                    args += f',"batch":{its_batch}'
                when = f'"ts":{start / 1000},"dur":{(end - start) / 1000}'
                yield f'{opening},{self._track(row)},{when},"args":{{{args}{closing}'
                while flow is not None and flow[0] == row:
                    yield flow[1]
                    flow = next(flows, None)

    def _flows(self) -> Iterator[tuple[int, str]]:
        """The row after which each flow goes, and its two events.

        Perfetto reads the events of one instant in file order, so a flow's start must be first.
        """
        tasks, flows = self._timeline.tasks, self._timeline.flows
        # Perfetto rejects a flow that runs backwards, as it might between two devices' clocks.
        flows = flows[tasks.start[flows.source] <= tasks.end[flows.target]]
        flows = flows[np.argsort(np.maximum(flows.source, flows.target), kind="stable")]
        leaves = tasks.start[flows.source]
        # A collective has started by the time that its last peer does.
        arrives = np.maximum(leaves, tasks.start[flows.target])
        rows = zip(*flows.lists(), leaves.tolist(), arrives.tolist(), strict=True)
        for number, (source, target, reason, inferred, left, arrived) in enumerate(rows, 1):
            both = f'"cat":"dependency","name":"{_REASONS[reason]}","id":{number}'
            start = f'"ph":"s",{both},{self._track(source)},"ts":{left / 1000}'
            finish = f'"ph":"f","bp":"e",{both},{self._track(target)},"ts":{arrived / 1000}'
            mark = ',"inferred":true' if inferred else ""
            args = f'"args":{{"after":{source},"id":{target}{mark}}}'
            yield max(source, target), f"{{{start}}},\n{{{finish},{args}}}"

    def _track(self, row: int) -> str:
        return self._track_texts[self._tid.item(row)]

    def _counters(self) -> Iterator[str]:
        timeline = self._timeline
        for index, curve in enumerate(timeline.memory):
            pid = self._process(curve.rank, curve.device)
            for time, in_use, reserved in zip(*curve.samples.lists(), strict=True):
                yield (
                    f'{{"ph":"C","name":"memory","id":{index},"pid":{pid},"ts":{time / 1000},'
                    f'"args":{{"in_use":{in_use},"reserved":{reserved}}}}}'
                )

        # Depth follows from the tasks' own times, so a thinned curve loses nothing.
        categories = timeline.categories()
        for _, lane, rows in self._lanes:
            pid, name = self._process(lane.rank, lane.device), f"queue depth of {lane.name}"
            opening = f'{{"ph":"C","name":{json.dumps(name)},"pid":{pid}'
            times, depths = layout.queue_depth(timeline, rows, categories)
            kept = layout.thin(depths, _DEPTH_POINTS)
            for time, depth in zip(times[kept].tolist(), depths[kept].tolist(), strict=True):
                yield f'{opening},"ts":{time / 1000},"args":{{"tasks":{depth}}}}}'
