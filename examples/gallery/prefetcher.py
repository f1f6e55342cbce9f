"""A double-buffered prefetcher refills a slot while the step that uses it may still be reading."""

import numpy as np

import millstream as ms


async def train(*, wait_for_reader):
    async with ms.open_device(ordering="explicit") as dev:
        copy, compute = dev.stream("copy"), dev.stream("compute")
        slots = [dev.empty(4), dev.empty(4)]
        steps = []
        for batch in range(4):
            slot = slots[batch % 2]
            if wait_for_reader and batch >= 2:
                copy.wait_event(steps[batch - 2])
            copy.upload(np.full(4, batch), out=slot)
            compute.wait_stream(copy)
            steps.append(compute.submit(np.sum, slot))
        assert [await step for step in steps] == [0, 4, 8, 12]


async def buggy():
    await train(wait_for_reader=False)


async def mended():
    await train(wait_for_reader=True)


SYMPTOM = ms.RaceError
