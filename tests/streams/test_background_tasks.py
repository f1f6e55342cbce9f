"""An async task that a block has started may wait for the block, unless the block waits for it."""

import asyncio

import anyio
import pytest
import trio

import millstream as ms
from support import LOOPS, checkpoint
from support.calls import values


async def in_a_borrow(stream, x, body):
    async with x.borrow(write=True) as array:
        await body()
        array[...] = 2


async def in_an_async_function(stream, x, body):
    async def work(array):
        await body()
        array[...] = 2

    await stream.run(work, ms.writes(x))


async def reads(stream, x):
    return await values(x)


async def borrows(stream, x):
    async with x.borrow() as array:
        return array.tolist()


async def runs(stream, x):
    return await stream.run(list, x)


async def synchronizes(stream, x):
    await stream.device.synchronize()
    return await values(x)


each_block = pytest.mark.parametrize("block", [in_a_borrow, in_an_async_function])
each_wait = pytest.mark.parametrize("wait", [reads, borrows, runs, synchronizes])


async def turns():
    for _ in range(5):
        await checkpoint()


@each_block
@each_wait
@pytest.mark.parametrize("loop", [name for name in LOOPS if name != "trio"])
def test_under_asyncio_it_sees_what_the_block_wrote(loop, block, wait):
    async def main():
        async def body():
            tasks.append(asyncio.create_task(wait(stream, x)))
            await turns()
            assert not tasks[0].done()

        async with ms.open_device() as device:
            stream, x, tasks = device.stream(), device.zeros(1), []
            await block(stream, x, body)
            assert await tasks[0] == [2]

    LOOPS[loop](main)


@each_block
@each_wait
async def test_in_an_outer_nursery_it_sees_what_the_block_wrote(block, wait):
    async def waiter():
        seen.append(await wait(stream, x))

    async def body():
        nursery.start_soon(waiter)
        await turns()
        assert not seen

    async with ms.open_device() as device, trio.open_nursery() as nursery:
        stream, x, seen = device.stream(), device.zeros(1), []
        await block(stream, x, body)
    assert seen == [[2]]


async def through_a_task(coroutine):
    await asyncio.create_task(coroutine)


async def through_a_group(coroutine):
    async with asyncio.TaskGroup() as group:
        group.create_task(coroutine)


async def through_wait(coroutine):
    (task,), _ = await asyncio.wait([asyncio.create_task(coroutine)])
    task.result()


async def through_anyio(coroutine):
    async with anyio.create_task_group() as group:
        group.start_soon(through_a_task, coroutine)


JOINS = [through_a_task, through_a_group, through_wait, through_anyio, asyncio.gather]


@each_block
@pytest.mark.parametrize("join", JOINS)
def test_a_block_that_does_wait_for_it_is_told_of_the_deadlock(block, join):
    async def main():
        async def body():
            with pytest.RaisesGroup(ms.DeadlockError, allow_unwrapped=True):
                await join(reads(stream, x))

        async with ms.open_device() as device:
            stream, x = device.stream(), device.zeros(1)
            await block(stream, x, body)
            assert await values(x) == [2]

    asyncio.run(main())
