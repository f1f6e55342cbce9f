"""Streams tokens as server-sent events. Run it from examples/: `uvicorn generation.app:app`."""

import contextlib
import json
import logging
import os

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

import millstream as ms
from generation.worker import Worker

logger = logging.getLogger("generation")


class Query(BaseModel):
    prompt: str = Field(min_length=1, max_length=4000)
    max_tokens: int = Field(40, ge=1, le=500)


def load_model():
    from generation.model import Model

    return Model(os.environ.get("MODEL", "distilbert/distilgpt2"))


def create_app(load_model=load_model, own_process=False):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with ms.open_device(on_error=log) as device:
            yield {"device": device, "worker": await Worker.start(device, load_model, own_process)}

    app = FastAPI(lifespan=lifespan)

    @app.post("/generate")
    async def generate(query: Query, request: Request):
        worker = request.state.worker
        try:
            text = await worker.begin(query.prompt, query.max_tokens)
        except ValueError as error:
            raise HTTPException(413, str(error)) from None

        # When the client leaves, the server cancels this, and the text is in no further step.
        async def events():
            async for news in worker.extend(text, query.max_tokens):
                yield f"data: {json.dumps(news)}\n\n"
            yield "event: end\ndata: null\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    @app.get("/metrics")
    async def metrics(request: Request):
        return request.state.device.statistics().as_dict()

    return app


def log(error):
    logger.error("A step failed after its clients had left.", exc_info=error)


app = create_app(own_process=os.environ.get("WORKER") == "process")
