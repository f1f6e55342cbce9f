"""A sum starts from memory that nobody zeroed. Fresh pages are zero, so it passes on a CPU."""

import numpy as np

import millstream as ms


async def accumulate(dev, total):
    for _ in range(3):
        total += dev.default_stream.upload(np.ones(4))
    assert (await total.numpy()).tolist() == [3, 3, 3, 3]


async def buggy():
    async with ms.open_device() as dev:
        await accumulate(dev, dev.empty(4))


async def mended():
    async with ms.open_device() as dev:
        await accumulate(dev, dev.zeros(4))


SYMPTOM = AssertionError
