"""The embedding service's peer: the same app and model, in plain NumPy behind `to_thread`.

`numpy_service.py batched|unbatched` serves on a free port of the loopback interface.
"""

import asyncio
import contextlib
import gc
import os
import sys
from pathlib import Path

import anyio.to_thread
import numpy as np
import threadpoolctl

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

from embeddings import app, servers
from embeddings.batching import Counts
from embeddings.checkpoint import load, tokenize
from embeddings.packing import pack


def gelu(x):
    """With Abramowitz and Stegun's formula 7.1.26 for erf, in place and in single precision."""
    size = np.abs(x)
    t = size * (0.3275911 * 0.5**0.5)
    t += 1
    np.reciprocal(t, out=t)
    tail = t * (1.061405429 / 2)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        tail += coefficient / 2
        tail *= t
    np.square(x, out=t)
    t *= -0.5
    tail *= np.exp(t, out=t)
    tail *= size
    np.maximum(x, 0, out=x)
    x -= tail
    return x


class NumpyEngine:
    def __init__(self, checkpoint):
        self._config, self._weights = checkpoint.config, checkpoint.weights
        self._tokenizer = checkpoint.tokenizer

    async def tokenize(self, texts):
        return await anyio.to_thread.run_sync(tokenize, self._tokenizer, texts)

    async def embed(self, planes):
        return await anyio.to_thread.run_sync(self._forward, *planes)

    def _forward(self, ids, places, owners):
        (rows, width), heads = ids.shape, self._config["num_attention_heads"]
        x = self._weights["embeddings.word_embeddings.weight"][ids.ravel()]
        x += self._weights["embeddings.position_embeddings.weight"][places.ravel()]
        x = self._norm("embeddings", x)
        mask = (owners[:, None, :, None] != owners[:, None, None, :]) * np.float32(-1e9)
        for layer in range(self._config["num_hidden_layers"]):
            name = f"encoder.layer.{layer}"
            projected = self._linear(f"{name}.attention.self.all", x)
            query, key, value = projected.reshape(rows, width, 3, heads, -1).transpose(
                2, 0, 3, 1, 4
            )
            scores = query @ key.swapaxes(2, 3)
            scores += mask
            scores -= scores.max(-1, keepdims=True)
            np.exp(scores, out=scores)
            scores /= scores.sum(-1, keepdims=True)
            attended = (scores @ value).swapaxes(1, 2).reshape(x.shape)
            x += self._linear(f"{name}.attention.output.dense", attended)
            x = self._norm(f"{name}.attention.output", x)
            inner = gelu(self._linear(f"{name}.intermediate.dense", x))
            x += self._linear(f"{name}.output.dense", inner)
            x = self._norm(f"{name}.output", x)
        sums = (np.arange(owners.max() + 1)[:, None] == owners.ravel()).astype("float32") @ x
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def _linear(self, name, x):
        y = x @ self._weights[f"{name}.weight"]
        y += self._weights[f"{name}.bias"]
        return y

    def _norm(self, name, x):
        x -= x.mean(-1, keepdims=True)
        x /= np.sqrt(np.square(x).mean(-1, keepdims=True) + self._config["layer_norm_eps"])
        x *= self._weights[f"{name}.LayerNorm.weight"]
        x += self._weights[f"{name}.LayerNorm.bias"]
        return x


class NoBatcher:
    """Each text runs alone and unpadded, as soon as `to_thread` has a thread for it."""

    def __init__(self, engine, lanes):
        self.counts = Counts()
        self._engine = engine

    async def embed(self, texts):
        batches = (np.array([[ids], [range(len(ids))], [[0] * len(ids)]]) for ids in texts)
        return [(await self._engine.embed(planes))[0] for planes in batches]


class HandWrittenBatcher:
    """Each lane that is free takes as many of the waiting texts as fit in one pass."""

    def __init__(self, engine, lanes):
        self.counts = Counts()
        self._engine = engine
        self._waiting = {}  # Token ids, by the future for their vector.
        self._arrival = asyncio.Event()
        self._lanes = [asyncio.create_task(self._serve()) for _ in range(lanes)]

    async def embed(self, texts):
        futures = {asyncio.Future(): ids for ids in texts}
        self._waiting.update(futures)
        self._arrival.set()
        return await asyncio.gather(*futures)

    async def _serve(self):
        while True:
            while not self._waiting:
                self._arrival.clear()
                await self._arrival.wait()
            oldest = list(self._waiting)
            positions, planes = pack([self._waiting[future] for future in oldest])
            taken = [oldest[position] for position in positions]
            for future in taken:
                del self._waiting[future]
            for future, vector in zip(taken, await self._engine.embed(planes), strict=True):
                if not future.done():
                    future.set_result(vector)


@contextlib.asynccontextmanager
async def open_engine(settings):
    engine = NumpyEngine(load(settings.model))
    gc.freeze()
    with threadpoolctl.threadpool_limits(1, "blas"):
        yield engine


if __name__ == "__main__":
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    app.Batcher = NoBatcher if sys.argv[1] == "unbatched" else HandWrittenBatcher
    servers.run_uvicorn(app.create_app(open_engine=open_engine), servers.listen("127.0.0.1", 0))
