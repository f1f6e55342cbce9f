"""A replay is one task: how it is ordered, fails, is cancelled and shows in a trace."""

import json
import threading

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support import Blocker, Hold, conformance

pytestmark = pytest.mark.filterwarnings("ignore:.*the CPU runs it:RuntimeWarning")


def upload(device, values, dtype="float32"):
    return device.default_stream.upload(np.array(values, dtype))


async def values(buffer):
    return (await buffer.numpy()).tolist()


async def spoil(stream, buffer):
    with pytest.raises(ZeroDivisionError):
        await stream.submit(lambda _: 1 / 0, ms.writes(buffer))


def like_its_operand(function, **options):
    def run(x, *, out):
        function()
        out[...] = x

    return ms.kernel(run, infer=lambda x: x, name="user", **options)


@conformance
async def test_it_waits_only_for_the_bytes_that_it_touches(device):
    x = upload(device, range(6))
    head = ms.graph(lambda: ops.add(x[:2], x[2:4], out=x[:2]))
    unrelated = Hold(device.stream(), ms.writes(x[4:]))
    assert await values(head()) == [2, 4]

    related = Hold(device.stream(), ms.writes(x[3:4]))
    await related.started()
    task = device.stream().submit(head)
    await device.stream().run(int)
    assert not task.done()
    related.release()
    assert await values(await task) == [4, 7]
    unrelated.release()


@conformance(ordering="explicit")
async def test_explicit_ordering_sees_what_it_reads_and_writes(device):
    first, second = device.stream(), device.stream()
    x = first.upload(np.ones(4))
    await first.synchronize()
    step = ms.graph(lambda part: ops.add(part, x[3], out=part), name="step")
    step(x[:2], stream=first)
    ops.exp(x[2:], stream=second)
    with pytest.raises(ms.RaceError, match="'step' on stream"):
        ops.exp(x[1:], stream=second)
    with pytest.raises(ms.RaceError):
        step(x[2:3], stream=first)
    await device.synchronize()
    assert await values(x) == [2, 2, 1, 1]


@conformance
async def test_it_fails_as_one_with_the_original_error_and_both_lines(device):
    counter = upload(device, [0])

    @ms.graph
    def lookup(x, ids):
        ops.add(counter, 1, out=counter)
        return x + 1, ops.take(x, ids)

    x = upload(device, [1, 2])
    fine, looked_up = lookup(x, upload(device, [7], "int64"))
    for buffer in (fine, looked_up, counter):
        with pytest.raises(IndexError) as caught:
            await buffer.numpy()
    notes = "\n".join(caught.value.__notes__)
    assert "'take' of a graph" in notes and "ops.take(x, ids)" in notes
    assert "task 'lookup'" in notes and "= lookup(x" in notes
    assert await values(x) == [1, 2]


@conformance
async def test_it_is_skipped_only_for_failed_bytes_that_it_reads_and_heals_the_rest(device):
    @ms.graph
    def refill(x):
        x[:2] = 5
        return x[1:].sum()

    x = upload(device, [1, 2, 3, 4])
    await spoil(device.default_stream, x[:2])
    assert await values(refill(x)) == 12
    assert await values(x) == [5, 5, 3, 4]

    await spoil(device.default_stream, x[3:])
    for buffer in (refill(x), x[:1]):
        with pytest.raises(ZeroDivisionError):
            await buffer.numpy()
    assert await values(x[2]) == 3


@conformance
async def test_a_cancelled_replay_does_nothing(device):
    user = like_its_operand(lambda: None)
    for function in (lambda x: x + 1, lambda x: user(x) + user(x + 1)):
        stream = device.stream()
        x = stream.upload(np.ones(1))
        hold = Hold(stream)
        task = stream.submit(ms.graph(function), x)
        assert task.cancel()
        hold.release()
        with pytest.raises(ms.TaskCancelled):
            await task.out.numpy()
        await stream.synchronize()
    assert device.statistics().tasks.cancelled == 2


@pytest.mark.parametrize("skip", [(), "branches"])
@conformance(threads=True)
async def test_a_running_replay_notices_cancellation(device, skip):
    blocker, later = Blocker(), []
    block, note = like_its_operand(blocker), like_its_operand(lambda: later.append(1))
    idle = like_its_operand(lambda: None)
    graph = ms.graph(lambda x: (note(block(x)), idle(x)), skip=skip)
    task = device.default_stream.submit(graph, upload(device, [1]))
    await blocker.started()
    task.cancel()
    blocker.release()
    with pytest.raises(ms.TaskCancelled):
        await task
    assert blocker.was_told and not later


async def test_two_replays_of_one_graph_run_at_once_on_temporaries_of_their_own():
    meet = like_its_operand(threading.Barrier(2, timeout=30).wait)
    graph = ms.graph(lambda x: meet(x * 2) + 1)
    async with ms.open_device() as device:
        results = [graph(upload(device, [number]), stream=device.stream()) for number in (1, 2)]
        assert [await values(each) for each in results] == [[3], [5]]


async def test_users_kernels_on_streams_of_their_own_run_at_once():
    meet = like_its_operand(threading.Barrier(2, timeout=30).wait)
    async with ms.open_device() as device:
        other = device.stream()
        graph = ms.graph(lambda x: meet(x + 1) * meet(x + 2, stream=other))
        assert await values(graph(upload(device, [1]))) == [6]


@conformance(workers=1)
async def test_a_failure_on_a_branch_is_the_one_failure_of_the_replay(device):
    fine, broken = like_its_operand(lambda: None), like_its_operand(lambda: 1 / 0)
    graph = ms.graph(lambda x: fine(x) + broken(x))
    with pytest.RaisesGroup(ZeroDivisionError):
        async with ms.scope():
            graph(upload(device, [1]))
    tasks = device.statistics().tasks
    assert (tasks.failed, tasks.skipped) == (1, 0)


async def test_an_exclusive_kernel_is_exclusive_of_replays_too():
    blocker, entered = Blocker(), []
    lone = like_its_operand(lambda: (entered.append(1), blocker()), exclusive=True)
    async with ms.open_device() as device:
        x = upload(device, [1])
        ms.graph(lone)(x, stream=device.stream())
        await blocker.started()
        lone(x, stream=device.stream())
        await device.stream().run(int)
        assert entered == [1]
        blocker.release()
    assert entered == [1, 1]


@conformance(memory_limit=1 << 20)
async def test_running_ahead_stays_within_the_memory_limit(device):
    graph = ms.graph(lambda x: (ops.cumsum(x + 1) + x).max())
    x = device.zeros(30_000, "float32")
    streams = [device.stream() for _ in range(8)]
    holds = [Hold(stream) for stream in streams]
    results = [graph(x, stream=stream) for stream in streams * 2]
    for hold in holds:
        hold.release()
    assert [await values(each) for each in results] == [30_000] * 16


@conformance
async def test_a_trace_shows_the_kernels_inside(device, tmp_path):
    graph = ms.graph(lambda x: ops.exp(x @ x), name="model")
    x = device.zeros((2, 2))
    with ms.trace() as trace:
        await graph(x).numpy()
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = {e["name"]: (e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X"}
    points = [spans["model"][0], *spans["matmul"], *spans["exp"], spans["model"][1]]
    assert points == pytest.approx(sorted(points))


def test_replays_give_the_same_result_under_any_schedule():
    left, right = like_its_operand(lambda: None), like_its_operand(lambda: None)

    async def program():
        async with ms.open_device() as device:
            x = upload(device, [1])
            graph = ms.graph(lambda x: ops.add(left(x + 1), right(x + 2), out=x))
            for stream in (device.stream(), device.stream()):
                graph(x, stream=stream)
            assert await values(x) == [13]

    ms.testing.explore(program, runs=20)
