"""The calls that have nothing to open or close."""

import asyncio
import os
import threading

import psutil
import pytest

import millstream as ms
from support import Blocker, background, eventually, on_each_loop
from support.settings import LOOPS


@pytest.mark.parametrize("loop", LOOPS)
def test_each_loop_has_one_which_ends_with_it(loop):
    async def main():
        assert await ms.to_thread(lambda *, function: function, function=3) == 3
        assert await ms.to_thread(threading.get_ident) != threading.get_ident()
        assert ms.default_device() is ms.default_device()
        return ms.default_device(), await ms.to_process(os.getpid)

    before = set(threading.enumerate())
    (first, pid), (second, _) = LOOPS[loop](main), LOOPS[loop](main)
    assert first is not second and "closed" in repr(first)
    assert not psutil.pid_exists(pid) and set(threading.enumerate()) <= before


def test_a_call_may_be_made_before_there_is_a_loop_but_the_device_needs_one():
    assert asyncio.run(ms.to_thread(abs, -1)) == 1
    with pytest.raises(ms.UsageError, match="needs a running"):
        ms.default_device()


@on_each_loop
async def test_once_closed_it_is_opened_again():
    await ms.default_device().aclose()
    assert await ms.to_thread(abs, -1) == 1


@on_each_loop
async def test_it_takes_no_kernel_from_a_device_that_the_program_opened():
    async with ms.open_device() as device:
        await ms.to_thread(int)
        assert ms.current_stream().device is device


@on_each_loop
async def test_a_scope_that_was_opened_before_it_owns_its_tasks():
    blocker = Blocker()

    async def call():
        async with ms.scope():
            await ms.to_thread(blocker)

    async with background(call) as job:
        await blocker.started()
        job.cancel()
        await eventually(lambda: ms.default_device().engine.heads()[0].cancel_requested)
        assert not job.finished
        blocker.release()
    assert blocker.was_told


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_the_explorer_finds_their_orders(loop):
    async def program():
        order = []
        async with background(ms.to_thread, order.append, 0):
            order.append(await ms.to_process(abs, 1))
        assert order == [0, 1]

    with pytest.raises(ms.testing.ScheduleFailure, match=r"\[1, 0\]"):
        ms.testing.explore(program, loop=loop)
