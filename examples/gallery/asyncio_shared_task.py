"""Two requests await one load. When the first times out, it cancels the load for both."""

import asyncio
import contextlib

import millstream as ms


async def serve(wait_for):
    async with ms.open_device() as dev:
        loading = asyncio.ensure_future(dev.stream("load").run(lambda: "model"))

        async def impatient():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.05):
                    await wait_for(loading)

        async def patient():
            return await wait_for(loading)

        _, model = await asyncio.gather(impatient(), patient(), return_exceptions=True)
    assert model == "model", repr(model)


async def buggy():
    await serve(lambda task: task)


async def mended():
    await serve(asyncio.shield)


OPTIONS = {"loop": "asyncio"}
SYMPTOM = AssertionError
