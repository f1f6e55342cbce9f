import gc
import json
import operator
import time
import weakref

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from millstream.tracing.record import records
from support import Hold, conformance, eventually
from support.traces import Script, by_name


def first():
    pass


def second(*_):
    pass


@conformance
async def test_a_task_has_its_times_shapes_line_and_span(device):
    copy, compute = device.stream("copy"), device.stream("compute")
    with ms.trace() as trace:
        x = copy.upload(np.ones((4, 3), "float32"))
        with ms.span("step"):
            await ops.add(x, x, stream=compute).numpy()

    upload, add = by_name(trace)["upload"], by_name(trace)["add"]
    assert (add.stream, add.category, add.state, add.span) == ("compute", "kernel", "ok", "step")
    assert add.submitted_us <= add.ready_us <= add.start_us <= add.end_us
    assert "float32[4, 3]" in add.shapes
    assert add.source.startswith("test_recording.py:") and "ops.add(x, x" in add.source
    assert add.after == {upload.id: "data"}
    assert upload.span == ""


@pytest.mark.parametrize("how", ["event", "stream", "relay", "queue", "argument"])
@conformance
async def test_a_dependency_leads_to_the_task_behind_the_markers(device, how):
    source, other = device.stream(), device.stream()
    target = device.queue(concurrency=2) if how == "queue" else device.stream()
    with ms.trace() as trace:
        hold = Hold(source)
        task = source.submit(first)
        if how == "event":
            target.wait_event(source.record())
        elif how == "relay":
            other.wait_stream(source)
            target.wait_stream(other)
        elif how != "argument":
            target.wait_stream(source)
            target.wait_stream(other)
        waiting = target.submit(second, *([task] if how == "argument" else []))
        await hold.started()
        hold.release()
        await waiting

    tasks, reason = by_name(trace), "data" if how == "argument" else "event"
    assert len(trace.tasks()) == 3
    assert tasks["second"].after == {tasks["first"].id: reason}
    assert tasks["second"].ready_us == tasks["first"].end_us
    assert reason in tasks["second"].waits_us


@conformance
async def test_a_hang_can_be_looked_at_and_the_trace_follows_its_end(device, tmp_path):
    holder, waiter = device.stream("holder"), device.stream("waiter")
    with ms.trace() as trace:
        hold = Hold(holder)
        waiter.submit(second, hold.task)
        waiter.submit(first)
        await hold.started()
    [path] = trace.save(tmp_path / "hang.json")
    hold.release()
    await device.synchronize()

    hung = ms.load_trace(path)
    assert [task.state for task in hung.tasks()] == ["running", "queued", "queued"]
    assert [task.stream for task in hung.summary().unfinished] == ["holder", "waiter"]
    assert list(by_name(hung)["second"].waits_us) == ["data"]
    assert [task.state for task in trace.tasks()] == ["ok"] * 3


@conformance
async def test_failed_skipped_and_cancelled_tasks_are_told_apart(device):
    stream = device.stream()
    with ms.trace() as trace:
        hold = Hold(stream)
        reader = stream.submit(abs, stream.submit(operator.truediv, 1, 0))
        stream.submit(first).cancel()
        hold.release()
        with pytest.raises(ZeroDivisionError):
            await reader
        await stream.submit(second)

    tasks = trace.tasks()
    assert [task.state for task in tasks] == ["ok", "failed", "skipped", "cancelled", "ok"]
    assert tasks[1].error == "ZeroDivisionError: division by zero"
    assert tasks[2].start_us is None


@conformance(memory_limit=3 << 20)
async def test_a_wait_that_the_pool_adds_says_so(device):
    slow, eager = device.stream(), device.stream()
    with ms.trace() as trace:
        hold = Hold(slow, device.zeros((2 << 20,), "uint8"))
        await hold.started()
        eager.upload(np.ones(2 << 20, "uint8"))
        hold.release()
        await device.synchronize()

    assert "pool" in by_name(trace)["upload"].after.values()


@conformance
async def test_memory_and_queue_depth_are_counters(device, tmp_path):
    stream = device.stream("busy")
    with ms.trace() as trace:
        hold = Hold(stream)
        kept = [stream.upload(np.ones(1024, "uint8")) for _ in range(3)]
        hold.release()
        await kept[-1].numpy()

    events = json.loads(trace.save(tmp_path / "t.json")[0].read_text())["traceEvents"]
    assert max(e["args"]["in_use"] for e in events if e["name"] == "memory") == 3 * 1024
    assert max(e["args"]["tasks"] for e in events if e["name"] == "queue depth of busy") == 4


@pytest.mark.parametrize("how", ["task", "numpy", "event", "stream", "device", "throttle"])
@conformance
async def test_the_programs_await_is_recorded_around_the_end_of_its_task(device, tmp_path, how):
    stream = device.stream()
    with ms.trace() as trace:
        x = stream.upload(np.ones(4))
        task = stream.submit(time.sleep, 0.02)
        waits = {
            "task": lambda: task,
            "numpy": lambda: ops.add(x, x, stream=stream).numpy(),
            "event": stream.record,
            "stream": stream.synchronize,
            "device": device.synchronize,
            "throttle": lambda: stream.throttle(1),
        }
        await waits[how]()
        await stream.submit(first)

    events = json.loads(trace.save(tmp_path / "t.json")[0].read_text())["traceEvents"]
    tasks, ends = by_name(trace), [e["ts"] + e["dur"] for e in events if e["name"] == "await"]
    assert any(tasks["sleep"].end_us <= end <= tasks["first"].submitted_us for end in ends)
    assert "await" not in tasks


@conformance
async def test_traces_nest_and_record_only_their_own_block(device):
    stream = device.stream()
    await stream.submit(abs, 1)
    with ms.trace() as outer:
        with ms.trace() as inner:
            await stream.submit(first)
        await stream.submit(second)
    await stream.submit(abs, 1)

    assert list(by_name(inner)) == ["first"]
    assert list(by_name(outer)) == ["first", "second"]
    assert not records.active


@conformance
async def test_a_ring_keeps_the_last_tasks_and_no_results(device):
    class Result:
        pass

    stream = device.stream()
    with ms.trace(last=5) as trace:
        for number in range(20):
            with ms.span(str(number)):
                result = weakref.ref(await stream.submit(Result))
        await stream.submit(first)

    assert [task.span for task in trace.tasks()] == ["16", "17", "18", "19", ""]
    gc.collect(1)
    assert result() is None


def test_a_ring_does_not_blame_workers_for_the_time_behind_forgotten_tasks():
    script = Script(last=2)
    stream = script.stream("s")
    for start in (0, 100, 200, 300):
        script.task(stream, "step", start, start + 100)
    assert [task.waits_us for task in script.trace.tasks()] == [{}, {}]


def test_a_ring_shows_the_stretch_that_is_whole_on_every_rank(tmp_path):
    script = Script(last=9)
    streams = [script.stream("compute", rank) for rank in (0, 1)]
    script.memory(streams[0], 0, 1, 1)
    for rank, stream in enumerate(streams):  # Each host submits all its steps at once.
        for step in range(6):
            start = 1000 + 100 * step
            parts = [("inner", start, start + 50)]
            when = {"submitted": 10 + 10 * rank + step, "span": f"step {step}"}
            script.task(stream, "replay", start, start + 100, parts=parts, **when)

    merged = ms.load_trace(*script.trace.save(tmp_path / "{rank}.json"))
    for summary in script.trace.summary(), merged.summary():
        assert summary.duration_us == 300
        for rank in summary.ranks:
            assert [stream.idle_us for stream in rank.streams] == [0]
            assert [step.name for step in rank.steps] == ["step 4", "step 5"]
        assert any("Older tasks were dropped" in note for note in summary.notes)
    assert len(script.trace.tasks()) == 9


def test_a_ring_that_is_only_just_full_has_dropped_nothing():
    script = Script(last=2)
    stream = script.stream("s")
    for start in (50, 100):
        script.task(stream, "step", start, start + 50)
    summary = script.trace.summary()
    assert (summary.duration_us, summary.notes) == (150, [])


def test_a_ring_is_not_cut_short_by_a_stream_that_starts_late():
    script = Script(last=3)
    stream, rare = script.stream("s"), script.stream("rare")
    for start in (0, 100, 200):
        script.task(stream, "step", start, start + 100, submitted=start)
    script.task(rare, "report", 295, 300, submitted=290)
    assert script.trace.summary().duration_us == 200


@pytest.mark.parametrize("last", [0, -1, 1.5, "3", True])
def test_a_ring_needs_a_positive_size(last):
    with pytest.raises(ms.UsageError, match="last"), ms.trace(last=last):
        pass


def test_a_long_run_of_markers_keeps_the_latest_task_of_each_stream():
    script = Script()
    source, target = script.stream("source"), script.stream("target")
    for start in range(200):
        task = script.task(source, "step", start, start + 1)
        script.task(target, "wait", start, start, category="marker", after=[(task, "event")])
    script.task(target, "after", 200, 201)
    after = by_name(script.trace)["after"].after
    assert 199 in after and len(after) <= 16


async def test_ranks_share_a_timeline_that_shows_who_came_last(tmp_path):

    async def worker(comm):
        stream = comm.device.default_stream
        if comm.rank == 1:
            await eventually(lambda: any(task.state == "running" for task in trace.tasks()))
        await stream.submit(comm.barrier)

    with ms.trace() as trace:
        await ms.run_ranks(worker, size=2)

    for each in (trace, ms.load_trace(*trace.save(tmp_path / "{rank}.json"))):
        early, late = each.tasks()
        assert (early.rank, early.after, late.after) == (0, {late.id: "peers"}, {})
        assert early.waits_us["peers"] > 0
        assert each.summary().straggler == 1
