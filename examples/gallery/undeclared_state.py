"""Two functions share a dict. The runtime orders by arguments, and can't see it."""

import millstream as ms


async def buggy():
    async with ms.open_device() as dev:
        cache = {}
        dev.stream("load").submit(cache.update, weights=[1, 2])
        assert await dev.stream("compute").submit(lambda: sum(cache["weights"])) == 3


async def mended():
    async with ms.open_device() as dev:
        weights = dev.stream("load").submit(lambda: [1, 2])
        assert await dev.stream("compute").submit(sum, weights) == 3


SYMPTOM = KeyError
