"""The service's use of the device: queues for the model and the tokenizer, and a trace."""

import contextlib
import gc
import logging
import tempfile
from pathlib import Path

import anyio
import numpy as np

import millstream as ms
from embeddings.checkpoint import load, tokenize
from embeddings.model import Encoder
from embeddings.packing import SHAPES

logger = logging.getLogger("embeddings")

TRACED_TASKS = 5000


class Engine:
    def __init__(self, device, checkpoint, lanes, trace):
        self.device = device
        self._tokenizer = checkpoint.tokenizer
        self._trace = trace
        # When workers are scarce, tokenizing goes first: it is brief, and fills the next batch.
        self._tokenizing = device.queue("tokenize", concurrency=2, priority=-1)
        self._model = device.queue("model", concurrency=lanes)
        self._drawing = anyio.CapacityLimiter(1)
        self._encoder = Encoder(checkpoint, device.default_stream)

    async def warm_up(self):
        """Record the graph for every shape now, since recording holds up the event loop."""
        stream = self.device.stream()
        for shape in SHAPES:
            stream.submit(self._encoder.embed, np.zeros((3, *shape), "int64")).cancel()
        await self.device.synchronize()

    async def tokenize(self, texts):
        return await self._tokenizing.run(tokenize, self._tokenizer, texts)

    async def embed(self, planes):
        vectors = await self._model.run(self._encoder.embed, planes)
        return await vectors.numpy()

    async def timeline(self, seconds):
        """A page of the last seconds, or None if nothing is recorded."""
        if self._trace is None:
            return None
        # As a task of the device, the drawing would be in its own picture, and unfinished.
        return await anyio.to_thread.run_sync(self._draw, seconds, limiter=self._drawing)

    def statistics(self):
        return self.device.statistics().as_dict()

    def _draw(self, seconds):
        summary = self._trace.summary()
        start_us = summary.start_us + summary.duration_us - seconds * 1e6
        with tempfile.TemporaryDirectory() as folder:
            [page] = self._trace.crop(start_us).save(Path(folder, "timeline.html"))
            return page.read_bytes()


@contextlib.asynccontextmanager
async def open_engine(settings):
    # Batches side by side, on a core each, get more done than one batch at a time on all cores.
    opening = ms.open_device(blas_threads=1, workers=settings.lanes + 3, on_error=_log)
    recording = ms.trace(last=TRACED_TASKS) if settings.timeline else contextlib.nullcontext()
    async with opening as device:
        with recording as trace:
            engine = Engine(device, load(settings.model), settings.lanes, trace)
            await engine.warm_up()
            gc.freeze()  # Or each full collection would stall the loop to go through the imports.
            yield engine


def _log(error):
    logger.error("A task failed after its client had left.", exc_info=error)
