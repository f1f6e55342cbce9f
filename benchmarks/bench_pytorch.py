"""The PyTorch device against plain PyTorch: on the GPU if there is one, and else on the CPU."""

import statistics

import numpy as np
import torch
from harness import Row, lateness, speedup

import millstream as ms
from millstream import ops

PLACE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = PLACE == "cuda"
MODULE = torch.get_device_module(PLACE)
CALLS = 1000
BATCHES, WIDTH = 16, 2048 if ON_GPU else 192
LAYERS = 16 if ON_GPU else 4


async def rows():
    for suite in (small_kernels, overlap, punctuality):
        async with ms.open_device(f"torch:{PLACE}") as device:
            async for row in suite(device):
                yield row


async def small_kernels(device):
    x, y = device.zeros(16, "float32"), device.zeros(16, "float32")
    a, b = torch.zeros(16, device=PLACE), torch.zeros(16, device=PLACE)

    def plain():
        for _ in range(CALLS):
            torch.add(a, b, out=a)
        MODULE.synchronize()

    def chain(x, y):
        for _ in range(CALLS):
            ops.add(x, y, out=x)

    for how, submit in (("one by one", chain), ("as a graph", ms.graph(chain))):

        async def ours(submit=submit):
            submit(x, y)
            await device.synchronize()

        work = f"{CALLS:,} dependent 16-element adds on {PLACE}, {how}"
        floor = 0.7 if ON_GPU else 0.4
        yield await speedup(work, ours, plain, peer_name="PyTorch", floor=floor, per=CALLS)


def deep_model(layers):
    weights = torch.eye(WIDTH, device=PLACE)
    MODULE.synchronize()

    def model(x):
        for _ in range(layers):
            x = x @ weights
        return x

    return model


def by_hand(model, batches):
    """Three streams, and two slots of pinned memory each way. NumPy arrays in, and out."""
    up, compute, down = (MODULE.Stream() for _ in range(3))
    shape = batches[0].shape
    inbound, outbound = torch.empty(2, 2, *shape, pin_memory=ON_GPU)
    inputs = torch.empty(2, *shape, device=PLACE)

    def mark():
        event = MODULE.Event()
        event.record()
        return event

    def run():
        results, flying = [], []
        for number, batch in enumerate([*batches, None, None]):
            slot = number % 2
            if number >= 2:
                downloaded, _ = flying.pop(0)
                downloaded.synchronize()
                results.append(outbound[slot].numpy().copy())
            if batch is None:
                continue
            inbound[slot].numpy()[...] = batch
            with MODULE.stream(up):
                inputs[slot].copy_(inbound[slot], non_blocking=True)
                compute.wait_event(mark())
            with MODULE.stream(compute):
                output = model(inputs[slot])
                down.wait_event(mark())
            with MODULE.stream(down):
                outbound[slot].copy_(output, non_blocking=True)
                flying.append((mark(), output))
        return results

    return run


async def overlap(device):
    model = deep_model(LAYERS)
    kernel = ms.kernel(model, device="torch", infer=lambda x: x)
    batches = np.random.default_rng(0).random((BATCHES, WIDTH, WIDTH), "float32")
    up, compute, down = (device.stream() for _ in range(3))

    async def ours():
        downloads = []
        for batch in batches:
            await down.throttle(4)
            downloads.append(down.download(kernel(up.upload(batch), stream=compute)))
        return [await download for download in downloads]

    peer = by_hand(model, batches)
    np.testing.assert_allclose(await ours(), peer(), atol=1e-3)
    work = f"upload, model and download of {BATCHES} batches on {PLACE}"
    floor = 0.9 if ON_GPU else None
    yield await speedup(
        work, ours, peer, peer_name="hand-written streams", floor=floor, per=BATCHES, rounds=9
    )


async def punctuality(device):
    kernel = ms.kernel(deep_model(3000), device="torch", infer=lambda x: x)
    idle = statistics.median(await lateness(lambda late: len(late) < 300))
    task = device.default_stream.submit(kernel, np.ones((WIDTH, WIDTH), "float32"))
    busy = statistics.median(await lateness(lambda late: not (late and task.done())))
    work = f"a 1 ms timer's extra lateness during a long kernel on {PLACE}"
    detail = f"{busy:.2f} ms against {idle:.2f} ms"
    yield Row(work, busy - idle, "ms", detail, ceiling=1 if ON_GPU else None)
