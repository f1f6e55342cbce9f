"""A consumer waits for a flag that only a successful load sets. An injected fault shows it."""

import trio

import millstream as ms


async def buggy():
    async with ms.open_device() as dev:
        loaded = trio.Event()

        def on_done(task):
            task.result()
            loaded.set()

        dev.stream("load").submit(list, range(4)).add_done_callback(on_done)
        await loaded.wait()


async def mended():
    async with ms.open_device() as dev:
        await dev.stream("load").submit(list, range(4))


OPTIONS = {"faults": True}
SYMPTOM = ms.DeadlockError
