"""Traces with chosen times, and the files and tools that only some machines have."""

import itertools
import json
import threading
import types
from pathlib import Path

import pytest

import millstream as ms
from millstream.tracing.record import records
from millstream.tracing.record.spans import Batch, Item, Span
from millstream.tracing.record.stacks import Stack

SHARED = Path(__file__).parents[3] / "shared"


def shared(name):
    path = SHARED / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}")
    return path


def _submitting_line():
    pass


class Script:
    """Plays the runtime's part, so that a test can choose every time. They are microseconds."""

    def __init__(self, **options):
        with ms.trace(**options) as self.trace:
            self._log = records.active[-1]
        self._ids = itertools.count(1)
        self._origins, self._named = {}, {}

    def stream(self, name, rank=None, concurrent=False):
        origin = self._origins.setdefault(rank, records.Origin("cpu", rank))
        return records.Track(origin, name, concurrent)

    def task(self, track, name, start=None, end=None, *, submitted=0, after=(), **more):
        state = "queued" if start is None else "running" if end is None else "ok"
        joined, parts = more.get("joined"), more.get("parts", ())
        category = more.get("category", "collective" if "meeting" in more else "kernel")
        record = types.SimpleNamespace(
            id=next(self._ids),
            track=track,
            label=records.Label(name, category, more.get("shapes", ())),
            site=(_submitting_line.__code__, 0),
            within=self._within(more.get("span")),
            state=more.get("state", state),
            submitted=_nanoseconds(submitted),
            started=_nanoseconds(start),
            ended=_nanoseconds(end),
            detail=records.Detail(
                error=more.get("error", ""),
                on_loop=more.get("on_loop", False),
                joined=_nanoseconds(joined),
                meeting=more.get("meeting", ""),
                parts=[
                    (records.Label(n, "kernel"), *map(_nanoseconds, span)) for n, *span in parts
                ],
            ),
            causes=[(cause.id, reason) for cause, reason in after],
        )
        self._log.tasks.append(record)
        return record

    def _within(self, span):
        """A span that is given as `outer/inner` has no times, like those of an old file."""
        if not isinstance(span, str):
            return span
        if span not in self._named:
            outer, _, name = span.rpartition("/")
            self._named[span] = Span(name, self._within(outer or None))
        return self._named[span]

    def span(self, name, opened, closed=None, within=None, rank=None):
        times = iter([opened, closed])
        span = Span(name, within, rank, lambda: _nanoseconds(next(times)))
        span.close()
        self._log.spans.append(span)
        return span

    def item(self, span, added, due=None, error=""):
        item = Item(span, None, _nanoseconds(added), _nanoseconds(added if due is None else due))
        item.error = error
        self._log.items.append(item)
        return item

    def batch(self, track, name, start, end, items, **more):
        """Returns what the tasks that its function submits take as their `span`."""
        batch = Batch(items=list(items))
        more = {"submitted": max(item.due for item in items) / 1000, **more}
        batch.task = self.task(track, name, start, end, category="function", span=batch, **more).id
        for item in items:
            item.batch, item.taken, item.ended = batch, _nanoseconds(start), _nanoseconds(end)
        return batch

    def stall(self, since, until, *holders, span=None, thread=None):
        """The loop is seen in each of these functions in turn, for equal times."""
        since, until = _nanoseconds(since), _nanoseconds(until)
        looks = []
        for number, holder in enumerate(holders or [_submitting_line], 1):
            site = holder.__code__, 0
            when = since + (until - since) * number // max(len(holders), 1)
            looks.append(records.Look(when, 0, Stack((site,), site), span, Stack()))
        self._log.stalls.append(records.Stall(thread or threading.get_ident(), since, until, looks))

    def awaited(self, track, since, until):
        self._log.awaits.append((track.origin, _nanoseconds(since), _nanoseconds(until), None))

    def memory(self, track, time, in_use, reserved):
        self._log.memory.append((track.origin, _nanoseconds(time), in_use, reserved))


def _nanoseconds(microseconds):
    return None if microseconds is None else round(microseconds * 1000)


def eventful():
    """Two ranks, with something of everything that a trace can hold."""
    script = Script()
    copy, compute, talk = (script.stream(name, 0) for name in ("copy", "compute", "talk"))
    queue, peer = script.stream("io", 0, concurrent=True), script.stream("compute", 1)
    upload = script.task(copy, "upload", 0, 100, category="copy", shapes=["float32[4]"])
    matmul = script.task(compute, "matmul", 110, 400, after=[(upload, "data")], span="step 1")
    script.task(compute, "replay", 400, 650, parts=[("add", 400, 500), ("relu", 450, 650)])
    script.task(peer, "slow", 0, 600)
    script.task(talk, "all_reduce", 400, 700, after=[(matmul, "data")], joined=600, meeting="g/1")
    script.task(peer, "all_reduce", 600, 701, joined=600, meeting="g/1")
    script.task(queue, "fetch", 10, 300, category="function")
    broken = script.task(
        queue, "parse", 200, 500, category="function", state="failed", error="KeyError: 'é'"
    )
    script.task(copy, "skipped", 500, 501, after=[(broken, "data")], state="skipped")
    stuck = script.task(peer, "stuck", 720, category="function")
    script.task(copy, "waiting", submitted=800, after=[(stuck, "data")])
    script.task(compute, "last", 900, 1000, submitted=890)
    script.memory(copy, 0, 512, 4096)
    script.memory(copy, 110, 2048, 4096)
    return script.trace


def service():
    """Quick requests, and two that share a slow batch and then wait out a stall. One item fails."""
    script = Script()
    model = script.stream("model")
    for number in range(3):
        opened = 2000 * number
        item = script.item(script.span(f"request {number}", opened, opened + 1100), opened)
        script.batch(model, "embed", opened, opened + 1000, [item])
    slow, other = (
        script.span("request 9", 10_000, 910_000),
        script.span("request 10", 30_000, 901_000),
    )
    items = (
        script.item(slow, 15_000, 35_000),
        script.item(other, 30_000, 35_000, "ValueError: empty"),
    )
    script.batch(model, "embed", 40_000, 840_000, items)
    script.stall(840_000, 900_000, span=other)
    return script.trace


def steps_of(trace, rank=0):
    return trace.summary().ranks[rank].steps


def by_name(trace):
    return {task.name: task for task in trace.tasks()}


def streams_of(trace, rank=0):
    return {stream.name: stream for stream in trace.summary().ranks[rank].streams}


def kernel(name, start, length, stream=7, category="kernel", **args):
    """An event as PyTorch writes it."""
    place = {"pid": 0, "tid": stream, "args": {"stream": stream, **args}}
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length, **place}


def on_host(name, start, length, category="cpu_op", thread=99, **args):
    place = {"pid": 99, "tid": thread, "args": args}
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length, **place}


def call(name, start, length=1, correlation=0, thread=99):
    return on_host(name, start, length, "cuda_runtime", thread, correlation=correlation)


_correlations = itertools.count(1000)


def launched(name, at, start, length, *, taking=1, thread=99, **more):
    """A kernel, and the call that launched it."""
    number = next(_correlations)
    launch = call("cudaLaunchKernel", at, taking, number, thread)
    return launch, kernel(name, start, length, correlation=number, **more)


def profile(folder, *events, **options):
    """The trace of these events, or tuples of them."""
    flat = [each for item in events for each in (item if isinstance(item, tuple) else [item])]
    return ms.load_trace(write_events(folder / "profile.json", flat), **options)


def findings(trace):
    return {finding.kind: finding for finding in trace.summary().findings}


def write_events(path, events, **fields):
    path.write_text(json.dumps({**fields, "traceEvents": events}))
    return path
