"""The example services, each with a stub for its model, behind uvicorn and under many schedules."""

import asyncio
import contextlib

import httpx
import numpy as np
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import millstream as ms
from embeddings import app as embeddings
from embeddings import engine, workers
from generation import app as generation
from support.serving import client_of


async def staggered(request, inputs):
    """The answers. A client whose request fails, or is cut short, asks again."""

    async def late(position, value):
        await asyncio.sleep(position / 1000)
        # After an app has raised, uvicorn closes the connection that the second try may be on.
        for _ in range(2):
            with contextlib.suppress(httpx.HTTPError):
                return await request(value)
        return await request(value)

    return await asyncio.gather(*(late(*each) for each in enumerate(inputs)))


def explored(program, faults):
    report = ms.testing.explore(program, loop="asyncio", faults=faults, jitter=not faults, runs=12)
    assert report.distinct > 4


@pytest.mark.parametrize("fault", ["die", "disconnect"])
def test_a_starlette_app_answers_though_a_worker_dies_or_a_connection_is_reset(fault):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with ms.open_device() as device:
            yield {"pool": device.queue(concurrency=2, executor="process")}

    async def shout(request):
        return Response(await request.state.pool.run(bytes.upper, await request.body()))

    async def program():
        async def ask(word):
            return (await client.post("/", content=word)).raise_for_status().text

        app = Starlette(routes=[Route("/", shout, methods=["POST"])], lifespan=lifespan)
        async with client_of(app) as client:
            assert await staggered(ask, ["mill", "stream"]) == ["MILL", "STREAM"]

    explored(program, [fault])


def lengths_of_words(tokenizer, texts):
    return [[0, *map(len, each.split())] for each in texts]


def sums(planes):
    ids, _, owners = planes
    return np.array([[ids[owners == number].sum()] for number in range(owners.max() + 1)])


@pytest.mark.parametrize("faults", [[], ["die"], ["disconnect"]])
def test_each_client_of_the_embedding_service_gets_its_own_vectors(faults, monkeypatch, caplog):
    monkeypatch.setattr(engine, "load_tokenizer", str)
    monkeypatch.setattr(engine, "tokenize", lengths_of_words)
    monkeypatch.setattr(workers, "_load_model", str)
    monkeypatch.setattr(workers, "_embed", sums)

    async def program():
        async def embed(texts):
            return (await client.post("/embed", json={"texts": texts})).json()["embeddings"]

        settings = embeddings.Settings(lanes=2, processes=True, timeline=False)
        async with client_of(embeddings.create_app(settings)) as client:
            vectors = await staggered(embed, [["a"], ["bb", "c c c"], ["dddd"]])
        assert vectors == [[[1]], [[2], [3]], [[4]]]

    explored(program, faults)
    assert not caplog.records  # Uvicorn only logs what an app raises.


class Spelling:
    """Gives a prompt back, a letter at each step."""

    def encode(self, prompt, max_tokens):
        return list(prompt)

    def keep_only(self, keys):
        pass

    def step(self, texts):
        return [text.tokens.pop(0) if text.tokens else None for text in texts]


@pytest.mark.parametrize(
    ("own_process", "faults"), [(False, []), (True, ["die"]), (False, ["disconnect"])]
)
def test_each_client_of_the_generation_service_gets_its_own_tokens(own_process, faults, caplog):
    async def program():
        async def generate(prompt):
            response = await client.post("/generate", json={"prompt": prompt})
            return "".join(response.raise_for_status().text.split('"')[1::2])

        async with client_of(generation.create_app(Spelling, own_process)) as client:
            assert await staggered(generate, ["mi", "l", "ls"]) == ["mi", "l", "ls"]

    explored(program, faults)
    assert not caplog.records
