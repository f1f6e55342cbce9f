"""The classic: enqueue with a callback, then wait with no predicate. The callback may be first."""

import trio

import millstream as ms


async def buggy():
    async with ms.open_device() as dev:
        waiters = trio.lowlevel.ParkingLot()  # A condition variable, less its lock.
        task = dev.stream("compute").submit(sum, [1, 2])
        task.add_done_callback(lambda task: waiters.unpark_all())
        await trio.sleep(0)  # Any other business.
        await waiters.park()
        assert task.result() == 3


async def mended():
    async with ms.open_device() as dev:
        task = dev.stream("compute").submit(sum, [1, 2])
        await trio.sleep(0)
        assert await task == 3


SYMPTOM = ms.DeadlockError
