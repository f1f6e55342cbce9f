"""The service's use of the device: queues for the model and the tokenizer, and a trace."""

import contextlib
import gc
import logging
import tempfile
from pathlib import Path

import anyio

import millstream as ms
from embeddings.checkpoint import load, load_tokenizer, tokenize
from embeddings.model import Model
from embeddings.workers import ModelInProcesses

logger = logging.getLogger("embeddings")

TRACED_TASKS = 5000


class Engine:
    def __init__(self, device, model, tokenizer, trace):
        self.device = device
        self._model = model
        self._tokenizer = tokenizer
        self._trace = trace
        # When workers are scarce, tokenizing goes first: it is brief, and fills the next batch.
        self._tokenizing = device.queue("tokenize", concurrency=2, priority=-1)
        self._drawing = anyio.CapacityLimiter(1)

    async def tokenize(self, texts):
        return await self._tokenizing.run(tokenize, self._tokenizer, texts)

    async def embed(self, planes):
        return await self._model.embed(planes)

    async def timeline(self, seconds):
        """A page of the last seconds, or None if nothing is recorded."""
        if self._trace is None:
            return None
        # As a task of the device, the drawing would be in its own picture, and unfinished.
        return await anyio.to_thread.run_sync(self._draw, seconds, limiter=self._drawing)

    def statistics(self):
        queue = self._model.queue.statistics()
        return {"device": self.device.statistics().as_dict(), "model": queue.as_dict()}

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
        if settings.processes:
            model = ModelInProcesses(device, settings.model, settings.lanes)
        else:
            model = Model(device, load(settings.model), settings.lanes)
        await model.warm_up()
        tokenizer = load_tokenizer(settings.model)
        gc.freeze()  # Or each full collection would stall the loop to go through the imports.
        with recording as trace:
            yield Engine(device, model, tokenizer, trace)


def _log(error):
    logger.error("A task failed after its client had left.", exc_info=error)
