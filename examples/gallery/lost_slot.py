"""A request that times out never gives its slot back, and the next one waits for ever."""

import trio

import millstream as ms


async def release_on_success(slots, stream):
    await slots.acquire()
    await stream.run(sum, [1, 2])
    slots.release()


async def release_always(slots, stream):
    async with slots:
        await stream.run(sum, [1, 2])


async def serve(handle):
    async with ms.open_device() as dev:
        slots, stream = trio.Semaphore(1), dev.stream("model")
        with trio.move_on_after(0.05):
            await handle(slots, stream)
        await handle(slots, stream)


async def buggy():
    await serve(release_on_success)


async def mended():
    await serve(release_always)


SYMPTOM = ms.DeadlockError
