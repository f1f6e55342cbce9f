"""The example services, each with a stub for its model, under many schedules."""

import asyncio
import contextlib

import httpx2 as httpx
import numpy as np
import pytest

import millstream as ms
from embeddings import app as embeddings
from generation import app as generation

each_way = pytest.mark.parametrize("jitter", [False, True])


@contextlib.asynccontextmanager
async def client_of(app):
    async with app.router.lifespan_context(app) as state:

        async def with_state(scope, receive, send):
            await app({**scope, "state": dict(state or {})}, receive, send)

        transport = httpx.ASGITransport(with_state)
        async with httpx.AsyncClient(transport=transport, base_url="http://service") as client:
            yield client


async def staggered(request, inputs):
    async def late(position, value):
        await asyncio.sleep(position / 1000)
        return await request(value)

    return await asyncio.gather(*(late(*each) for each in enumerate(inputs)))


class Summing:
    """A text's tokens are the lengths of its words, and its vector is their sum."""

    def __init__(self, device):
        self.device = device
        self._tokenizing = device.queue(concurrency=2)

    async def tokenize(self, texts):
        return await self._tokenizing.run(lambda: [[0, *map(len, each.split())] for each in texts])

    async def embed(self, planes):
        ids, _, owners = planes
        await ms.testing.pause()
        return np.array([[ids[owners == number].sum()] for number in range(owners.max() + 1)])


@each_way
def test_each_client_of_the_embedding_service_gets_its_own_vectors(jitter):
    @contextlib.asynccontextmanager
    async def open_engine(settings):
        async with ms.open_device() as device:
            yield Summing(device)

    async def program():
        async def embed(texts):
            return (await client.post("/embed", json={"texts": texts})).json()["embeddings"]

        app = embeddings.create_app(embeddings.Settings(lanes=2), open_engine)
        async with client_of(app) as client:
            vectors = await staggered(embed, [["a"], ["bb", "c c c"], ["dddd"]])
        assert vectors == [[[1]], [[2], [3]], [[4]]]

    assert ms.testing.explore(program, loop="asyncio", jitter=jitter, runs=12).distinct > 6


class Spelling:
    """Gives a prompt back, a letter at each step."""

    def begin(self, prompt, max_tokens):
        return iter(prompt)

    def step(self, texts):
        return [next(text, None) for text in texts]


@each_way
def test_each_client_of_the_generation_service_gets_its_own_tokens(jitter):
    async def program():
        async def generate(prompt):
            response = await client.post("/generate", json={"prompt": prompt})
            return "".join(response.text.split('"')[1::2])

        async with client_of(generation.create_app(Spelling)) as client:
            assert await staggered(generate, ["mill", "st", "ream"]) == ["mill", "st", "ream"]

    assert ms.testing.explore(program, loop="asyncio", jitter=jitter, runs=12).distinct > 6
