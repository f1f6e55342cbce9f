"""The public calls, each in a small program that checks what came of it.

A program takes a device and an `Injection`, and makes its call inside `with` that. An interrupted
call may have taken effect or not, but never twice, and must harm no other task.
"""

import contextlib
import gc

import numpy as np

import millstream as ms
from support.control import Blocker, Hold, checkpoint, eventually
from support.invariants import validate

CALLS = {}
NATIVE = {
    "write_a_view",
    *("launch_on_the_spot", "launch_behind_a_task", "launch_behind_another_stream"),
    *("launch_for_a_worker", "launch_on_a_queue"),
    *("submit_a_function", "submit_in_a_scope", "submit_to_a_queue"),
}
"""Once they are cached, these run none of our Python, so that only a real signal reaches them."""


def call(program):
    CALLS[program.__name__] = program
    return program


def among(injection, found, done, *undone):
    assert found == done or (injection.interrupted and found in undone), found


async def values(buffer):
    return (await buffer.numpy()).tolist()


async def settled(device):
    await eventually(lambda: not device.engine.busy_lanes())


async def assert_works(device):
    """The engine is whole, and every kind of task still runs."""
    validate(device)
    await settled(device)
    stream = device.stream()
    first, second = stream.upload([1, 2]), stream.upload([10, 20])
    task = stream.submit(np.sum, first + second)
    await eventually(task.done)
    assert (await task, await values(first), await values(second)) == (33, [1, 2], [10, 20])
    await device.synchronize()
    validate(device)


@call
async def launch_on_the_spot(device, injection):
    x = device.zeros(2)
    with injection:
        x += 1
    among(injection, await values(x), [1, 1], [0, 0])


@call
async def launch_behind_a_task(device, injection):
    x = device.zeros(2)
    hold = Hold(device.default_stream, ms.writes(x))
    with injection:
        x += 1
    x *= 3
    hold.release()
    among(injection, await values(x), [3, 3], [0, 0])


@call
async def launch_behind_another_stream(device, injection):
    x, stream = device.zeros(2), device.stream()
    hold = Hold(device.stream(), x)
    with injection:
        ms.ops.add(x, 1, out=x, stream=stream)
    x *= 3
    hold.release()
    among(injection, await values(x), [3, 3], [0, 0])


@call
async def launch_for_a_worker(device, injection):
    x = device.zeros(50_000)
    await settled(device)
    with injection:
        x += 1
    among(injection, set(await values(x[::9999])), {1}, {0})


@call
async def allocate_outputs(device, injection):
    x = y = device.default_stream.upload([1.0, 2.0])
    with injection:
        y = (x + x) * x + x
    other = x - x
    among(injection, await values(y), [3, 10], [1, 2])
    assert await values(other) == [0, 0]


@call
async def allocate_and_free(device, injection):
    kept, freed = device.default_stream.upload([7, 7]), device.zeros(300)
    with injection:
        freed.free()
        device.zeros(100)
        device.trim()
    fresh = [device.default_stream.upload(np.full(100, n)) for n in range(4)]
    assert [await values(each[-1]) for each in fresh] == [0, 1, 2, 3]
    assert await values(kept) == [7, 7]


@call
async def write_a_view(device, injection):
    x, y = device.zeros(4), device.default_stream.upload([1.0, 2.0, 3.0])
    hold = Hold(device.stream(), ms.writes(x[:2]))
    with injection:
        x[1:3] += y[:2]
    hold.release()
    among(injection, await values(x), [0, 1, 2, 0], [0, 0, 0, 0])


@call
async def wrap_an_array(device, injection):
    array = np.ones(2)
    with injection:
        device.wrap(array)
    gc.collect(0)
    assert await values(device.wrap(array) + 1) == [2, 2]


@call
async def upload(device, injection):
    x = device.zeros(2)
    with injection:
        device.default_stream.upload([4.0, 5.0], out=x)
        device.default_stream.upload([6.0])
    among(injection, await values(x), [4, 5], [0, 0])


async def _submits(stream, injection, work, *args):
    log = []
    with injection:
        stream.submit(work, log.append, *args)
    await settled(stream.device)
    among(injection, log, ["ran"], [])


@call
async def submit_a_function(device, injection):
    await _submits(device.stream(), injection, lambda note, x: note("ran"), device.zeros(2))


@call
async def submit_an_async_function(device, injection):
    async def work(note):
        await checkpoint()
        note("ran")

    await _submits(device.stream(), injection, work)


@call
async def submit_a_deferred_function(device, injection):
    x = device.zeros(2)
    work = ms.deferred(lambda done, note, x: done(note("ran")))
    await _submits(device.stream(), injection, work, ms.writes(x))
    assert await values(x + 1) == [1, 1]


@call
async def submit_in_a_scope(device, injection):
    async with ms.scope():
        await _submits(device.stream(), injection, lambda note: note("ran"))


@call
async def submit_to_a_queue(device, injection):
    await _submits(device.queue(concurrency=1), injection, lambda note: note("ran"))


@call
async def launch_on_a_queue(device, injection):
    x, queue = device.zeros(2), device.queue(concurrency=1)
    with injection:
        ms.ops.add(x, 1, out=x, stream=queue)
    await eventually(queue.submit(int).done)
    among(injection, await values(x), [1, 1], [0, 0])


@call
async def submit_threadsafe(device, injection):
    stream, log = device.stream(), []
    with injection:
        stream.submit_threadsafe(log.append, "ran")
    await eventually(stream.submit_threadsafe(int).done)
    among(injection, log, ["ran"], [])


@call
async def record_and_wait(device, injection):
    first, second, log = device.stream(), device.stream(), []
    hold = Hold(first)
    first.submit(log.append, 1)
    with injection:
        second.wait_event(first.record())
    second.submit(log.append, 2)
    hold.release()
    await settled(device)
    among(injection, log, [1, 2], [2, 1])


@call
async def cancel_a_queued_task(device, injection):
    stream, log = device.stream(), []
    hold = Hold(stream)
    task = stream.submit(log.append, "ran")
    task.add_done_callback(lambda task: log.append("told"))
    with injection:
        task.cancel()
    hold.release()
    await eventually(lambda: "told" in log)
    await settled(device)
    among(injection, (task.cancelled(), log), (True, ["told"]), (False, ["ran", "told"]))


@call
async def cancel_an_async_function(device, injection):
    log = []

    async def work():
        log.append("started")
        await eventually(lambda: False)

    task = device.stream().submit(work)
    await eventually(lambda: log)
    with injection:
        task.cancel()
    task.cancel()
    await eventually(task.cancelled)


@call
async def report_done(device, injection):
    x, stream = device.zeros(2), device.queue(concurrency=1)
    hold = Hold(stream, ms.writes(x))
    followers = [stream.submit(int), device.stream().submit(abs, hold.task)]
    log = []
    hold.task.add_done_callback(log.append)
    await eventually(lambda: hold.task.node.state.name == "SUSPENDED")
    with injection:
        hold.release(-1)
    hold.release(-2)
    await eventually(lambda: log and all(each.done() for each in followers))
    among(injection, followers[1].result(), 1, 2)
    assert log == [hold.task]


@call
async def report_an_error(device, injection):
    x, error = device.zeros(2), ValueError()
    hold = Hold(device.stream(), ms.writes(x))
    reader = device.stream().submit(np.sum, x)
    await eventually(lambda: hold.task.node.state.name == "SUSPENDED")
    with injection:
        hold.release(error=error)
    hold.release(error=error)
    await eventually(reader.done)
    assert reader.exception() is hold.task.exception() is error


@call
async def add_callbacks(device, injection):
    stream, log = device.stream(), []
    ended = stream.submit(int)
    await ended
    hold = Hold(stream)
    with injection:
        ended.add_done_callback(lambda task: log.append(1))
        hold.task.add_done_callback(lambda task: log.append(2))
    hold.release()
    await hold.task
    await device.synchronize()
    among(injection, log, [1, 2], [1], [])


@call
async def look_on(device, injection):
    hold = Hold(device.stream(), device.zeros(2))
    with injection:
        assert not hold.task.done()
        assert device.statistics().tasks.unfinished
        assert "_start" in device.describe()
    hold.release()


@ms.graph
def _step(x):
    x += (x + 1) * 2


@call
async def call_a_graph(device, injection):
    x = device.zeros(2)
    with injection:
        _step(x)
    await settled(device)
    if not injection.interrupted:
        assert await values(x) == [2, 2]


async def _awaits(device, injection, wait):
    """The task ends only once the waiter has gone to sleep."""
    stream, blocker = device.stream(), Blocker()
    x = stream.upload([1, 2])
    task = stream.submit(blocker, ms.writes(x))
    await blocker.started()
    device.engine.bridge.post(blocker.release)
    with injection:
        await wait(stream, task, x)
        assert blocker.returned
    await eventually(task.done)
    assert await values(x) == [1, 2]


@call
async def await_a_task(device, injection):
    await _awaits(device, injection, lambda stream, task, x: task)


@call
async def await_run(device, injection):
    await _awaits(device, injection, lambda stream, task, x: stream.run(int))


@call
async def await_values(device, injection):
    await _awaits(device, injection, lambda stream, task, x: x.numpy())


@call
async def await_a_stream(device, injection):
    await _awaits(device, injection, lambda stream, task, x: stream.synchronize())


@call
async def await_the_device(device, injection):
    await _awaits(device, injection, lambda stream, task, x: device.synchronize())


@call
async def await_room(device, injection):
    async def wait(stream, task, x):
        streams.append(stream)
        await stream.throttle(1)

    streams = []
    await _awaits(device, injection, wait)
    for stream in streams:
        with contextlib.suppress(ms.TaskCancelled):
            await stream.throttle(1)
