"""A wait costs the same, however long the backlog is and however many others wait.

The simulator runs all on the loop's thread, where it is counted.
"""

import functools

import pytest
import trio

import millstream as ms
from support import Hold, assert_linear


async def tasks_await_one_stream(device, count):
    async def handler():
        tasks.append(shared.submit(int))
        if len(tasks) == count:
            hold.release()
        await tasks[-1]

    shared, tasks = device.stream(), []
    hold = Hold(shared)
    for _ in range(count):
        device.stream().submit(handler)


async def tasks_of_a_queue_read_one_buffer(device, count):
    async def handler():
        ms.ops.add(x, 1, out=x)
        await x.numpy()

    x, queue = device.zeros(1), device.queue(concurrency=count)
    for _ in range(count):
        queue.submit(handler)


async def a_task_awaits_each_of_its_own(device, count):
    async def producer():
        for task in [stream.submit(int) for _ in range(count)]:
            await task

    stream = device.stream()
    device.stream().submit(producer)


async def a_task_throttles_itself(device, count):
    async def producer():
        for _ in range(count):
            await stream.throttle(count // 2)
            stream.submit(int)

    stream = device.stream()
    device.stream().submit(producer)


async def many_synchronize(device, count, make, whole_device):
    async def client(task_status):
        stream = shared or make(device)
        stream.submit(abs, hold.task)
        task_status.started()
        await (device if whole_device else stream).synchronize()

    hold = Hold(device.stream())
    shared = None if whole_device else make(device)
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            await nursery.start(client)
        hold.release(0)


def a_queue(device):
    return device.queue(concurrency=2)


async def one_synchronizes_beside_many_busy_streams(device, count):
    holds, stream = [Hold(device.stream()) for _ in range(count)], device.stream()
    for _ in range(count):
        stream.submit(int)
        await stream.synchronize()
    for hold in holds:
        hold.release()


async def many_consumers_share_a_map(device, count):
    async def consume():
        async for _ in results:
            pass

    async with (
        device.stream().map(trio.sleep, [1] * count, ordered=False) as results,
        trio.open_nursery() as nursery,
    ):
        for _ in range(count):
            nursery.start_soon(consume)


PROGRAMS = {
    each.__name__: each
    for each in (
        tasks_await_one_stream,
        tasks_of_a_queue_read_one_buffer,
        a_task_awaits_each_of_its_own,
        a_task_throttles_itself,
        one_synchronizes_beside_many_busy_streams,
        many_consumers_share_a_map,
    )
} | {
    f"many_synchronize_{name}": functools.partial(many_synchronize, make=make, whole_device=whole)
    for name, make, whole in [
        ("a_stream", ms.Device.stream, False),
        ("a_queue", a_queue, False),
        ("the_device", ms.Device.stream, True),
    ]
}


@pytest.mark.parametrize("name", PROGRAMS)
async def test_waits_take_linear_time(name, autojump_clock):
    async def program(count):
        async with ms.open_device("sim") as device:
            await PROGRAMS[name](device, count)
            await device.synchronize()
            assert device.statistics().tasks.succeeded >= count

    await assert_linear(program, 60)
