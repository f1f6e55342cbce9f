import time

import trio.testing

import millstream as ms
from millstream.streams import linger
from support import Blocker, background
from support.control import PATIENCE


async def test_a_lone_brief_task_ends_without_waking_the_loop(monkeypatch):
    monkeypatch.setattr(linger, "_SECONDS", PATIENCE)
    async with ms.open_device(workers=1) as device:
        with monkeypatch.context() as patch:
            patch.setattr(device._core.bridge, "post", None)
            assert await device.stream().run(time.sleep, 0.002) is None


async def test_the_loop_does_not_linger_over_one_of_several_tasks(monkeypatch):
    monkeypatch.setattr(linger, "_SECONDS", 2 * PATIENCE)
    async with ms.open_device() as device:
        stream, blocker = device.stream(), Blocker()
        stream.submit(blocker)
        async with background(stream.run, int):
            await trio.testing.wait_all_tasks_blocked()
            blocker.release()


async def test_after_a_miss_the_loop_passes_up_its_next_chance(monkeypatch):
    async with ms.open_device() as device:
        for seconds in (0, 2 * PATIENCE):
            monkeypatch.setattr(linger, "_SECONDS", seconds)
            blocker = Blocker()
            async with background(device.stream().run, blocker):
                await trio.testing.wait_all_tasks_blocked()
                blocker.release()
