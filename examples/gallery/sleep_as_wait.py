"""A sleep stands in for a wait, which works until the machine is busy."""

import trio

import millstream as ms


async def buggy():
    async with ms.open_device() as dev:
        task = dev.stream("compute").submit(sum, [1, 2])
        await trio.sleep(0.1)
        assert task.result() == 3


async def mended():
    async with ms.open_device() as dev:
        assert await dev.stream("compute").submit(sum, [1, 2]) == 3


SYMPTOM = ms.InvalidStateError
