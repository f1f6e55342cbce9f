"""Pure Python on two streams, in an interpreter that has no GIL."""

import sys

from harness import speedup

import millstream as ms

TASKS = 200


def count(limit):
    total = 0
    for number in range(limit):
        total += number % 7
    return total


async def rows():
    assert not sys._is_gil_enabled()
    async with ms.open_device() as device:
        first, second = device.stream(), device.stream()

        async def on(streams, limit):
            for number in range(TASKS):
                streams[number % len(streams)].submit(count, limit)
            await device.synchronize()

        for limit, floor in ((20_000, 1.7), (1000, None)):
            yield await speedup(
                f"functions that count to {limit:,}, on two streams",
                lambda limit=limit: on([first, second], limit),
                lambda limit=limit: on([first], limit),
                peer_name="one stream",
                floor=floor,
                per=TASKS,
            )
