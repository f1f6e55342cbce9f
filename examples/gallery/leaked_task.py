"""The program waits for one stream and returns, while another may still be writing its log."""

import millstream as ms


async def work(dev):
    loss = dev.stream("compute").submit(sum, [1, 2])
    dev.stream("log").submit(str, loss)
    return await loss


async def buggy():
    await work(await ms.open_device())


async def mended():
    async with ms.open_device() as dev:
        await work(dev)


SYMPTOM = ms.testing.LeakError
