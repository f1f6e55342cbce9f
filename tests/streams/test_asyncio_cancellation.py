"""A cancellation that comes while a block waits for a running function is kept, at no cost."""

import asyncio
import contextlib

import anyio
import pytest

import millstream as ms
from support import LOOPS, Blocker
from support.growth import lines_run

each_asyncio_loop = pytest.mark.parametrize("loop", [name for name in LOOPS if name != "trio"])
each_block = pytest.mark.parametrize("block", [ms.scope, ms.open_device])


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def leave_by_an_error(block, blocker, leaving):
    """Returns, having handled the error, when the blocker has."""
    with contextlib.suppress(KeyError):
        async with block():
            ms.current_stream().submit(blocker)
            await blocker.started()
            leaving.set()
            raise KeyError


def run(loop, test):
    async def main():
        async with ms.open_device():
            await test()

    LOOPS[loop](main)


@each_asyncio_loop
@each_block
@pytest.mark.parametrize("requests", [1, 3])
def test_it_is_delivered_at_the_next_await(loop, block, requests):
    async def test():
        async def request():
            await leave_by_an_error(block, blocker, leaving)
            await turns(10)

        blocker, leaving = Blocker(), asyncio.Event()
        task = asyncio.create_task(request())
        await leaving.wait()
        for _ in range(requests):
            task.cancel("why")
            await turns(3)
        assert not task.done()
        blocker.release()
        with pytest.raises(asyncio.CancelledError, match="why"):
            await task
        assert blocker.returned
        assert task.cancelling() == requests

    run(loop, test)


@each_asyncio_loop
@each_block
@pytest.mark.parametrize("goes_on", [True, False], ids=["goes on", "ends"])
def test_a_timeout_fires_inside_its_block_and_never_after(loop, block, goes_on):
    async def test():
        async def expire():
            await leaving.wait()
            timeout.reschedule(0)
            await turns(5)
            blocker.release()

        blocker, leaving = Blocker(), asyncio.Event()
        helper = asyncio.create_task(expire())
        with pytest.raises(TimeoutError) if goes_on else contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                await leave_by_an_error(block, blocker, leaving)
                await turns(10 if goes_on else 0)
        assert timeout.expired()
        await turns(10)
        await helper
        assert not asyncio.current_task().cancelling()

    run(loop, test)


@each_asyncio_loop
@each_block
def test_a_task_group_whose_child_fails_stops_its_other_children(loop, block):
    async def test():
        async def request():
            await leave_by_an_error(block, blocker, leaving)
            await turns(10)
            pytest.fail("It was not cancelled.")

        async def fail():
            await leaving.wait()
            helpers.append(asyncio.create_task(turns(5)))
            helpers[0].add_done_callback(lambda _: blocker.release())
            raise OSError

        blocker, leaving, helpers = Blocker(), asyncio.Event(), []
        with pytest.RaisesGroup(OSError):
            async with asyncio.TaskGroup() as group:
                task = group.create_task(request())
                group.create_task(fail())
        assert task.cancelled()

    run(loop, test)


@each_asyncio_loop
@each_block
@pytest.mark.parametrize("by_an_error", [False, True], ids=["cancelled", "failed"])
def test_a_cancelled_scope_of_anyio_waits_without_spinning(loop, block, by_an_error):
    async def test():
        async def request():
            with scope:
                if by_an_error:
                    await leave_by_an_error(block, blocker, leaving)
                else:
                    async with block():
                        task = ms.current_stream().submit(blocker)
                        await blocker.started()
                        leaving.set()
                        await task
                await turns(10)

        blocker, leaving, scope = Blocker(), asyncio.Event(), anyio.CancelScope()
        idle = await lines_run(turns, 200)
        task = asyncio.create_task(request())
        await leaving.wait()
        scope.cancel()
        await turns(20)
        waiting = await lines_run(turns, 200)
        assert not task.done()
        blocker.release()
        await task
        assert waiting < 1.2 * idle
        assert scope.cancelled_caught and blocker.was_told

    run(loop, test)
