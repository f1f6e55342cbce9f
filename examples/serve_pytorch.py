"""Serve a PyTorch model from asyncio, with copies and compute overlapped.

    python examples/serve_pytorch.py [TRACE.html]

It starts a server on a free local port, sends it requests from several clients at once, and checks
the answers. It uses the GPU if there is one.
"""

import asyncio
import copy
import functools
import sys
import time

import numpy as np
import torch

import millstream as ms

ROWS, FEATURES, CLASSES = 64, 512, 10
CLIENTS, REQUESTS = 8, 25


class Service:
    """One request's upload and another's download go on while a third is being computed."""

    def __init__(self, device, model):
        self._uploads = device.stream("upload")
        self._compute = device.stream("compute")
        self._downloads = device.stream("download")
        # With infer=, the model is issued without waiting for its input to arrive.
        self._model = ms.kernel(
            model,
            name="model",
            device="torch",
            infer=lambda rows: ms.Spec((rows.shape[0], CLASSES), "float32"),
        )

    async def predict(self, rows):
        await self._compute.throttle(16)
        # If the request is cancelled, the scope drops what has not been issued yet.
        async with ms.scope():
            scores = self._model(self._uploads.upload(rows), stream=self._compute)
            return await self._downloads.download(scores)


async def read_rows(reader, width):
    data = await reader.readexactly(ROWS * width * 4)
    return np.frombuffer(data, "float32").reshape(ROWS, width)


async def answer(service, reader, writer):
    try:
        while True:
            scores = await service.predict(await read_rows(reader, FEATURES))
            writer.write(scores.tobytes())
            await writer.drain()
    except (asyncio.IncompleteReadError, ConnectionError):
        pass  # The client has gone.
    finally:
        writer.close()


async def ask(address, requests):
    reader, writer = await asyncio.open_connection(*address)
    replies = []
    for rows in requests:
        writer.write(rows.tobytes())
        replies.append(await read_rows(reader, CLASSES))
    writer.close()
    await writer.wait_closed()
    return replies


async def main():
    model = torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 1024), torch.nn.GELU(), torch.nn.Linear(1024, CLASSES)
    ).eval()
    place = "cuda" if torch.cuda.is_available() else "cpu"
    served = copy.deepcopy(model).to(place)
    # The weights were copied on PyTorch's current stream, which ours know nothing of.
    await ms.wait_for(torch.get_device_module(place).current_stream())
    requests = np.random.default_rng(0).random((CLIENTS, REQUESTS, ROWS, FEATURES), "float32")

    async with ms.open_device(f"torch:{place}") as device:
        handler = functools.partial(answer, Service(device, served))
        async with await asyncio.start_server(handler, "127.0.0.1", 0) as server:
            address, start = server.sockets[0].getsockname(), time.perf_counter()
            replies = await asyncio.gather(*(ask(address, each) for each in requests))
            seconds = time.perf_counter() - start

    with torch.no_grad():
        np.testing.assert_allclose(replies, model(torch.from_numpy(requests)), atol=1e-4)
    print(f"{CLIENTS * REQUESTS} requests on {place} in {seconds:.2f} s; all match plain PyTorch.")


if __name__ == "__main__":
    with ms.trace() as trace:
        asyncio.run(main())
    if len(sys.argv) > 1:
        trace.save(sys.argv[1])
