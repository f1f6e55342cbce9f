"""The HTTP side: a Starlette app, for any ASGI server on asyncio or trio."""

import contextlib
import itertools
import math
import os
from typing import Annotated

import anyio
import attrs
import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

import millstream as ms
from embeddings.batching import Batcher
from embeddings.checkpoint import DEFAULT_MODEL
from embeddings.engine import open_engine
from embeddings.packing import MOST_TOKENS

MOST_BODY_BYTES = 256 << 10
MOST_TEXTS_PER_REQUEST = 64
_CLIENT_LEFT = 499  # Only logs will see it.


@attrs.frozen(kw_only=True)
class Settings:
    model: str = DEFAULT_MODEL
    lanes: int = min(os.cpu_count() or 1, 8)  # How many batches run at once.
    processes: bool = False  # Whether each lane is a worker process, with a copy of the model.
    timeout: float = math.inf  # The most seconds that a request may take. It may ask for fewer.
    max_pending: int = 512  # Texts accepted and not yet answered.
    timeline: bool = True


class Query(msgspec.Struct, forbid_unknown_fields=True):
    texts: Annotated[list[str], msgspec.Meta(min_length=1)]
    timeout: Annotated[float, msgspec.Meta(gt=0)] = math.inf


class Service:
    def __init__(self, settings, open_engine):
        self._settings = settings
        self._open_engine = open_engine
        self._pending = self._refused = self._timed_out = 0
        self._numbers = itertools.count(1)

    @contextlib.asynccontextmanager
    async def lifespan(self, app):
        async with self._open_engine(self._settings) as self._engine:
            self._batcher = Batcher(self._engine, self._settings.lanes)
            yield

    async def embed(self, request):
        query = await self._read_query(request)
        texts, seconds = query.texts, min(query.timeout, self._settings.timeout)
        if self._pending + len(texts) > self._settings.max_pending:
            self._refused += 1
            raise HTTPException(503, "Overloaded. Try again soon.", {"Retry-After": "1"})
        self._pending += len(texts)
        try:
            with ms.span(f"request {next(self._numbers)}"), anyio.move_on_after(seconds):
                return await _unless_client_leaves(request, self._answer, texts)
        finally:
            self._pending -= len(texts)
        self._timed_out += 1
        raise HTTPException(504, f"There was no answer within {seconds:g} s.")

    async def health(self, request):
        return _json({"status": "ok"})

    async def metrics(self, request):
        service = {"pending_texts": self._pending, "refused_requests": self._refused}
        service["timed_out_requests"] = self._timed_out
        service |= attrs.asdict(self._batcher.counts)
        return _json({"service": service, **self._engine.statistics()})

    async def timeline(self, request):
        try:
            seconds = float(request.query_params.get("seconds", 5))
        except ValueError:
            seconds = math.nan
        if not 0 < seconds <= 3600:
            raise HTTPException(400, "seconds must be a number above 0, and at most 3600.")
        page = await self._engine.timeline(seconds)
        if page is None:
            raise HTTPException(404, "The timeline is switched off.")
        return HTMLResponse(page)

    async def _read_query(self, request):
        body = bytearray()
        async with contextlib.aclosing(request.stream()) as chunks:
            async for chunk in chunks:
                body += chunk
                if len(body) > MOST_BODY_BYTES:
                    raise HTTPException(413, f"The body may have at most {MOST_BODY_BYTES} bytes.")
        try:
            query = msgspec.json.decode(body, type=Query)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise HTTPException(400, f'Send JSON like {{"texts": ["..."]}}. {error}') from None
        # One that could never be admitted must not be told to try again.
        most = min(MOST_TEXTS_PER_REQUEST, self._settings.max_pending)
        if (count := len(query.texts)) > most:
            raise HTTPException(413, f"Send at most {most} texts at a time, not {count}.")
        return query

    async def _answer(self, texts):
        tokens = await self._engine.tokenize(texts)
        for position, ids in enumerate(tokens):
            if len(ids) > MOST_TOKENS:
                problem = f"Text {position} has {len(ids)} tokens. The limit is {MOST_TOKENS}."
                return _json({"error": problem}, 413)
        vectors = await self._batcher.embed(tokens)
        return _json({"embeddings": [vector.tolist() for vector in vectors]})


async def _unless_client_leaves(request, answer, *args):
    """Neither server cancels a handler whose client has gone, so this listens for that."""
    response = Response(status_code=_CLIENT_LEFT)

    async def listen():
        while (await request.receive())["type"] != "http.disconnect":
            pass
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        group.start_soon(listen)
        response = await answer(*args)
        group.cancel_scope.cancel()
    return response


def _json(content, status=200, headers=None):
    return Response(msgspec.json.encode(content), status, headers, "application/json")


async def _on_refusal(request, error):
    return _json({"error": error.detail}, error.status_code, error.headers)


async def _on_disconnect(request, error):
    return Response(status_code=_CLIENT_LEFT)


def create_app(settings=None, open_engine=open_engine):
    service = Service(settings or Settings(), open_engine)
    return Starlette(
        routes=[
            Route("/embed", service.embed, methods=["POST"]),
            Route("/health", service.health),
            Route("/metrics", service.metrics),
            Route("/timeline", service.timeline),
        ],
        exception_handlers={HTTPException: _on_refusal, ClientDisconnect: _on_disconnect},
        lifespan=service.lifespan,
    )


app = create_app()
