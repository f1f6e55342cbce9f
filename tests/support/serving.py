"""An ASGI app behind uvicorn, on the loop that is running."""

import asyncio
import contextlib
import socket

import httpx
import uvicorn


@contextlib.asynccontextmanager
async def client_of(app, **options):
    """Both ends keep their default timeouts."""
    listener = socket.create_server(("127.0.0.1", 0))
    url = "http://{}:{}".format(*listener.getsockname())
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, **options))
    serving = asyncio.create_task(server.serve([listener]))
    try:
        # Without `verify`, each client would spend milliseconds on loading certificates.
        async with httpx.AsyncClient(base_url=url, verify=False, trust_env=False) as client:
            while not server.started:
                if (await asyncio.wait([serving], timeout=0.1))[0]:
                    await serving
            yield client
    finally:
        server.should_exit = True
        await serving
