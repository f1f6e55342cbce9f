"""The model in worker processes, so that a crash in it costs one worker and not the service."""

import asyncio
import contextlib

import millstream as ms
from embeddings.checkpoint import load
from embeddings.model import Model

# A batch that all its clients have given up on may take this many seconds to end. That keeps its
# worker warm, where stopping it would mean loading the model again.
GRACE = 30


class ModelInProcesses:
    def __init__(self, device, name, lanes):
        processes = ms.Processes(_load_model, (name,), grace=GRACE)
        self.queue = device.queue("model", concurrency=lanes, executor=processes)

    async def warm_up(self):
        await _at_most_twice(self.queue.ready)

    async def embed(self, planes):
        return await _at_most_twice(self.queue.run, _embed, planes)


async def _at_most_twice(call, *args):
    with contextlib.suppress(ms.WorkerDied):  # It may have been no fault of this call's.
        return await call(*args)
    return await call(*args)


# The rest runs in a worker, which has a device and an event loop of its own.

_runner = _model = None


def _load_model(name):
    global _runner, _model
    _runner = asyncio.Runner()
    _model = _runner.run(_open_model(name))


async def _open_model(name):
    model = Model(ms.default_device(), load(name), lanes=1)
    await model.warm_up()
    return model


def _embed(planes):
    return _runner.run(_model.embed(planes))
