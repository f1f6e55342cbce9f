"""Two requests both find the cache empty, as an `await` lies between the check and the fill."""

import trio

import millstream as ms


async def cache_the_result(cache, stream, load):
    if "model" not in cache:
        cache["model"] = await stream.submit(load)


async def cache_the_task(cache, stream, load):
    if "model" not in cache:
        cache["model"] = stream.submit(load)
    await cache["model"]


async def serve(request):
    cache, loads = {}, []
    async with ms.open_device() as dev, trio.open_nursery() as nursery:
        stream = dev.stream("load")
        for _ in range(2):
            nursery.start_soon(request, cache, stream, lambda: loads.append("model"))
            await trio.sleep(0.05)
    assert loads == ["model"]


async def buggy():
    await serve(cache_the_result)


async def mended():
    await serve(cache_the_task)


SYMPTOM = AssertionError
