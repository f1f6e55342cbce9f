"""Programs that pay mostly for overhead: a loop over elements, and a script that runs once."""

import subprocess
import sys

import numpy as np
from harness import cost, speedup

import millstream as ms

SIDE = 64

WITH_A_DEVICE = """
import asyncio, millstream as ms
async def main():
    async with ms.open_device() as device:
        await device.default_stream.run(abs, -1)
asyncio.run(main())
"""
WITH_A_THREAD = """
import asyncio
async def main():
    await asyncio.to_thread(abs, -1)
asyncio.run(main())
"""


def running_sums(a):
    for i in range(SIDE):
        for j in range(1, SIDE):
            a[i, j] += a[i, j - 1]


def script(source):
    return lambda: subprocess.run([sys.executable, "-c", source], check=True)


async def rows():
    async with ms.open_device() as device:

        async def on_a_buffer():
            running_sums(device.zeros((SIDE, SIDE)))
            await device.synchronize()

        yield await speedup(
            "`a[i, j] += a[i, j - 1]` over a matrix",
            on_a_buffer,
            lambda: running_sums(np.zeros((SIDE, SIDE))),
            peer_name="NumPy",
            floor=0.15,
            per=SIDE * (SIDE - 1),
        )
    yield await cost(
        "a script that opens a device and runs one function",
        script(WITH_A_DEVICE),
        script(WITH_A_THREAD),
        baseline_name="with `asyncio.to_thread`",
        ceiling=3,
    )
