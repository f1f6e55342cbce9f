"""Dynamic batching: texts gather while every lane is busy, and none waits for more."""

import anyio
import attrs

from embeddings.packing import pack

GATHERED_TEXTS = 16  # At most. More would leave one lane with what two could share.


@attrs.define(eq=False)
class _Text:
    ids: list
    started: bool = False


@attrs.define
class Counts:
    batches: int = 0
    texts: int = 0
    dropped_texts: int = 0  # Never run, because their client had left.


class Batcher:
    def __init__(self, engine, lanes):
        self.counts = Counts()
        self._engine = engine
        queue = engine.device.queue("batches", concurrency=lanes)
        self._embed_one = queue.batched(self._embed_gathered, max_size=GATHERED_TEXTS)

    async def embed(self, texts):
        """A vector for each list of token ids. Cancelling this drops those not yet in a batch."""
        vectors = [None] * len(texts)

        async def embed_one(position, text):
            try:
                vectors[position] = await self._embed_one(text)
            finally:
                self.counts.dropped_texts += not text.started

        async with anyio.create_task_group() as group:
            for position, ids in enumerate(texts):
                group.start_soon(embed_one, position, _Text(ids))
        return vectors

    async def _embed_gathered(self, texts):
        """Long texts may need more than one pass through the model."""
        vectors = {}
        while left := [text for text in texts if text not in vectors]:
            positions, planes = pack([text.ids for text in left])
            taken = [left[position] for position in positions]
            for text in taken:
                text.started = True
            self.counts.batches += 1
            self.counts.texts += len(taken)
            vectors.update(zip(taken, await self._engine.embed(planes), strict=False))
        return [vectors[text] for text in texts]
