"""A trio pipeline in flat memory: async fetch, blocking decode, compute, async store.

Each item's four tasks are submitted at once, and each waits for the one before it because it takes
that one's result. A single `throttle` on the last stage bounds them all.
"""

import argparse
import time
import zlib

import numpy as np
import trio

import millstream as ms
from millstream import ops

SAMPLES = 1024
IN_FLIGHT = 256


async def fetch(number):
    """Stands for a download."""
    await trio.sleep(0.001)
    return zlib.compress(np.full(SAMPLES, number % 100, "float32").tobytes(), level=1)


def decode(blob):
    return np.frombuffer(zlib.decompress(blob), "float32")


class Store:
    """Stands for a database."""

    items = 0
    total = 0.0

    async def put(self, energy):
        await trio.sleep(0.001)
        self.items += 1
        self.total += float(energy)


async def process(device, numbers, store):
    fetching = device.queue("fetch", concurrency=64)
    decoding = device.queue("decode", concurrency=2)
    computing = device.stream("compute")
    storing = device.queue("store", concurrency=64)

    async with ms.scope():
        for number in numbers:
            await storing.throttle(IN_FLIGHT)
            blob = fetching.submit(fetch, number)
            samples = decoding.submit(decode, blob)
            energy = computing.submit(ops.matmul, samples, samples)
            storing.submit(store.put, energy)


async def main(items):
    store, start = Store(), time.perf_counter()
    async with ms.open_device() as device:
        await process(device, range(items), store)
    print(f"Stored {store.items:,} items in {time.perf_counter() - start:.1f} s.")
    print(f"Their total is {store.total:.0f}.")
    print(f"The device's memory peaked at {device.statistics().memory.peak:,} bytes.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=100_000)
    trio.run(main, parser.parse_args().items)
