"""Streams tokens as server-sent events. Run it from examples/: `uvicorn generation.app:app`."""

import contextlib
import json
import logging
import os

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

import millstream as ms

logger = logging.getLogger("generation")


class Query(BaseModel):
    prompt: str = Field(min_length=1, max_length=4000)
    max_tokens: int = Field(40, ge=1, le=500)


def load_model():
    from generation.model import Model

    return Model(os.environ.get("MODEL", "distilbert/distilgpt2"))


def create_app(load_model=load_model):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with ms.open_device(on_error=log) as device:
            stream = device.stream("model", pinned=True)
            model = await stream.run(load_model)
            # Whoever is waiting for a token when the model is free shares its next step.
            step = stream.batched(model.step, max_size=16, max_wait=0.002)
            yield {"device": device, "stream": stream, "model": model, "step": step}

    app = FastAPI(lifespan=lifespan)

    @app.post("/generate")
    async def generate(query: Query, request: Request):
        state = request.state
        try:
            text = await state.stream.run(state.model.begin, query.prompt, query.max_tokens)
        except ValueError as error:
            raise HTTPException(413, str(error)) from None

        # When the client leaves, the server cancels this, and the text is in no further step.
        async def events():
            for _ in range(query.max_tokens):
                if (news := await state.step(text)) is None:
                    break
                yield f"data: {json.dumps(news)}\n\n"
            yield "event: end\ndata: null\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    @app.get("/metrics")
    async def metrics(request: Request):
        return request.state.device.statistics().as_dict()

    return app


def log(error):
    logger.error("A step failed after its clients had left.", exc_info=error)


app = create_app()
