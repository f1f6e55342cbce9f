"""Dynamic batching: a lane that is free takes whatever is waiting, and never waits for more."""

import itertools

import anyio
import attrs

from embeddings.packing import MOST_TEXTS, pack


@attrs.define(eq=False)
class _Job:
    """The texts of one request."""

    texts: list
    vectors: dict = attrs.field(factory=dict)
    error: Exception | None = None
    finished: anyio.Event = attrs.field(factory=anyio.Event)


@attrs.define
class Counts:
    batches: int = 0
    texts: int = 0
    dropped_texts: int = 0  # Never run, because their client had left.


class Batcher:
    """`run_batch(planes, lane)` is an async function that gives a vector for each text."""

    def __init__(self, run_batch):
        self.counts = Counts()
        self._run_batch = run_batch
        self._waiting = {}  # Token ids by job and position in it, oldest first.
        self._arrival = anyio.Event()
        self._way_out = anyio.Lock()

    async def embed(self, texts):
        """A vector for each list of token ids. Cancelling this drops those not yet in a batch."""
        job = _Job(texts)
        self._waiting.update(((job, position), ids) for position, ids in enumerate(texts))
        self._arrival.set()
        try:
            await job.finished.wait()
        finally:
            for position in range(len(texts)):
                self.counts.dropped_texts += self._waiting.pop((job, position), None) is not None
        # In single file, or answering a whole batch would be one long turn of the event loop.
        async with self._way_out:
            await anyio.lowlevel.checkpoint()
        if job.error is not None:
            raise RuntimeError("This request's batch failed.") from job.error
        return [job.vectors[position] for position in range(len(texts))]

    async def serve(self, lane):
        """Run batches on one lane until cancelled."""
        while True:
            while not self._waiting:
                if self._arrival.is_set():
                    self._arrival = anyio.Event()
                await self._arrival.wait()
            await self._run_next(lane)

    async def _run_next(self, lane):
        oldest = list(itertools.islice(self._waiting, MOST_TEXTS))
        taken, planes = pack([self._waiting[entry] for entry in oldest])
        entries = [oldest[position] for position in taken]
        for entry in entries:
            del self._waiting[entry]
        self.counts.batches += 1
        self.counts.texts += len(entries)
        try:
            vectors = await self._run_batch(planes, lane)
        except Exception as error:
            for job, _ in entries:
                job.error = error
                job.finished.set()
            return
        for (job, position), vector in zip(entries, vectors, strict=False):
            job.vectors[position] = vector
            if len(job.vectors) == len(job.texts):
                job.finished.set()
