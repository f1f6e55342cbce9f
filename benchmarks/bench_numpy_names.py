"""What it costs to reach the ops through NumPy's own names."""

from functools import partial

import numpy as np
from harness import cost

import millstream as ms
from millstream import ops

CALLS = 1000


def k_means(points, k=8, rounds=5):
    centres = points[:k]
    for _ in range(rounds):
        distances = np.linalg.norm(points[:, None] - centres, axis=-1)
        members = np.argmin(distances, axis=1)[:, None] == np.arange(k)
        counts = np.maximum(np.sum(members, axis=0), 1)
        centres = np.dot(members.T, points) / counts[:, None]
    return centres


async def rows():
    async with ms.open_device() as device:
        x = device.zeros((4, 4), "float32")

        def launches(function, *args, **keywords):
            async def launch():
                for _ in range(CALLS):
                    function(*args, **keywords)
                await device.synchronize()

            return launch

        for name, args, keywords in [("add", (x, x), {}), ("sum", (x,), {"axis": 0})]:
            pair = (launches(getattr(each, name), *args, **keywords) for each in (np, ops))
            work = f"`np.{name}` on a small buffer"
            yield await cost(work, *pair, baseline_name=f"of `ops.{name}`", per=CALLS)

        cloud = np.random.default_rng(0).normal(size=(10_000, 8))
        buffer = device.default_stream.upload(cloud)
        for form, run in [("eagerly", k_means), ("as a graph", ms.graph(k_means))]:
            pair = partial(_awaited, run, buffer), partial(k_means, cloud)
            work = f"an unchanged k-means on 10,000 points, {form}"
            yield await cost(work, *pair, baseline_name="on arrays")


def _awaited(run, buffer):
    return run(buffer).numpy()
