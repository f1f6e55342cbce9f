"""What must stay flat as plans, buffers, views and shapes multiply."""

import gc
import sys
import time

import numpy as np
from harness import Row, cost

import millstream as ms
from millstream import ops

CALLS = 1000


async def rows():
    yield await cached_plans()
    yield await live_buffers(scattered=False)
    yield await live_buffers(scattered=True)
    yield await live_views()
    yield await distinct_shapes()


async def cached_plans():
    async with ms.open_device() as cached, ms.open_device() as uncached:
        uncached.plans.resize(0)

        def launches(device):
            x = device.zeros(16, "float32")

            async def launch():
                for _ in range(CALLS):
                    ops.add(x, x, out=x)
                await device.synchronize()

            return launch

        work = "a launch whose plan is cached"
        pair = launches(cached), launches(uncached)
        return await cost(work, *pair, baseline_name="of one whose isn't", ceiling=0.5, per=CALLS)


async def live_buffers(*, scattered):
    sizes = np.random.default_rng(0).integers(1, 4096, CALLS).tolist()

    def churn(device, count):
        """Replace live buffers with ones of other sizes: any of them, or only a working set."""
        live = [device.empty(sizes[number % CALLS], "uint8") for number in range(count)]
        random = np.random.default_rng(1)

        def replace():
            places = random.integers(count if scattered else 1000, size=CALLS).tolist()
            start = time.perf_counter()
            for place, size in zip(places, sizes, strict=True):
                live[place] = device.empty(size, "uint8")
            return time.perf_counter() - start

        return replace

    async with ms.open_device() as crowded, ms.open_device() as roomy:
        work = "an allocation among 100,000 live buffers"
        if scattered:  # Then what is freed has long left the processor's caches.
            work += ", freeing any one of them"
        pair = churn(crowded, 100_000), churn(roomy, 1000)
        return await cost(work, *pair, baseline_name="among 1,000", ceiling=1.5, per=CALLS)


async def live_views():
    def launches(device, count):
        rows = list(device.zeros((count, 16), "float32")) * (CALLS // count)
        stream = device.stream()

        async def launch():
            # As tasks, so that each goes through the record of who touched which bytes.
            for row in rows:
                stream.submit(ops.add, row, row, out=row)
            await stream.synchronize()

        return launch

    async with ms.open_device() as device:
        work = "a launch on one of 1,000 live row views"
        pair = launches(device, 1000), launches(device, 10)
        return await cost(work, *pair, baseline_name="with 10", ceiling=1.5, per=CALLS)


async def distinct_shapes(count=1_000_000):
    async def launch(numbers):
        for number in numbers:
            # Empty, so that a million shapes can differ without the last ones being huge.
            ops.negative(device.empty((0, number), "uint8"))
            if number % 1000 == 0:
                await device.synchronize()
        gc.collect()
        return sys.getallocatedblocks(), device.statistics().memory.reserved

    async with ms.open_device() as device:
        early = await launch(range(count // 10))
        late = await launch(range(count // 10, count))
    detail = f"{late[0]:,} Python objects against {early[0]:,}; {late[1] / early[1]:g} x the pool"
    work = "memory after 1,000,000 distinct shapes"
    return Row(work, late[0] / early[0], "x that after 100,000", detail, ceiling=1.05)
