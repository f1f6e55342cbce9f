"""Real clients and servers on the network in memory, with their default timeouts."""

import asyncio
import contextlib

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from support.exploring import outcomes_of

aiohttp = pytest.importorskip("aiohttp")
web = pytest.importorskip("aiohttp.web")
websockets = pytest.importorskip("websockets")
client_of = pytest.importorskip("support.serving").client_of

WORDS = ("mill", "stream")
SHOUTED = ("MILL", "STREAM")


async def aiohttp_to_aiohttp():
    async def shout(request):
        return web.Response(text=(await request.text()).upper())

    async def ask(word):
        async with session.post(
            f"http://localhost:{runner.addresses[0][1]}", data=word
        ) as response:
            return await response.text()

    app = web.Application()
    app.router.add_post("/", shout)
    runner = web.AppRunner(app, handle_signals=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async with aiohttp.ClientSession() as session:
            return tuple(await asyncio.gather(*map(ask, WORDS)))
    finally:
        await runner.cleanup()


async def shout(request):
    return PlainTextResponse(
        (await request.body()).upper(), headers={"port": str(request.client[1])}
    )


def starlette():
    return Starlette(routes=[Route("/", shout, methods=["POST"])])


async def httpx_to_uvicorn():
    async with client_of(starlette()) as client:
        responses = await asyncio.gather(*(client.post("/", content=word) for word in WORDS))
        return tuple(response.text for response in responses)


async def websockets_to_websockets():
    async def serve(connection):
        with contextlib.suppress(websockets.ConnectionClosed):
            async for message in connection:
                await connection.send(message.upper())

    async with websockets.serve(serve, "127.0.0.1", 0) as server:
        url = "ws://{}:{}".format(*server.sockets[0].getsockname())
        async with websockets.connect(url, proxy=None) as connection:
            await connection.send(WORDS[0])
            await asyncio.sleep(50)  # Each side pings the other twice, and times the answer.
            await connection.send(WORDS[1])
            return await connection.recv(), await connection.recv()


each_pair = pytest.mark.parametrize(
    "program", [aiohttp_to_aiohttp, httpx_to_uvicorn, websockets_to_websockets]
)


@each_pair
def test_a_client_gets_its_answers(program):
    report, outcomes = outcomes_of(program, loop="asyncio", runs=10)
    assert outcomes == {SHOUTED} and report.distinct > 4


@each_pair
def test_a_client_may_pass_on_what_its_library_makes_of_a_reset(program):
    assert outcomes_of(program, loop="asyncio", faults=["disconnect"], runs=10)[1] <= {SHOUTED}


def test_a_client_may_pass_on_a_reset_in_the_middle_of_a_body():
    async def program():
        async def serve(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(ConnectionError):
                await reader.readuntil(b"\r\n\r\n")
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n")
                for _ in range(9):
                    await asyncio.sleep(1)
                    writer.write(b"x")

        await asyncio.start_server(serve, "localhost", 80)
        async with aiohttp.request("GET", "http://localhost") as response:
            return await response.read()

    assert outcomes_of(program, loop="asyncio", faults=["disconnect"], runs=10)[1] == {b"x" * 9}


def test_httpx_reuses_a_connection_until_uvicorn_has_closed_it():
    async def program():
        async def port():
            return (await client.post("/")).headers["port"]

        async with client_of(starlette(), timeout_keep_alive=1) as client:
            first, second = await port(), await port()
            await asyncio.sleep(2)  # The client would keep it for 5 s.
            return first == second, second == await port()

    assert outcomes_of(program, loop="asyncio", runs=4)[1] == {(True, False)}
