"""Programs for libraries' current releases, in each of which one caller may give up.

Each takes `impatiently`, which awaits a coroutine and may cancel it. All else is plain use.
"""

import asyncio
import contextlib

IO = 0.001
PATIENCE = 2  # Seconds. No call that is going to end takes anything like as long.


@contextlib.asynccontextmanager
async def http_server():
    """The URL of one that thinks for a moment, and says "ok"."""

    async def serve(reader, writer):
        ends = ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError
        with contextlib.closing(writer), contextlib.suppress(*ends):
            while await reader.readuntil(b"\r\n\r\n"):
                await asyncio.sleep(3 * IO)
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")

    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as server:
        yield "http://{}:{}".format(*server.sockets[0].getsockname())


async def three_callers(get, impatiently):
    async with asyncio.timeout(PATIENCE), asyncio.TaskGroup() as callers:
        for call in (get, lambda: impatiently(get()), get):
            callers.create_task(call())
            await asyncio.sleep(IO)


async def httpcore_pool(httpcore, impatiently):
    async with http_server() as url, httpcore.AsyncConnectionPool(max_connections=1) as pool:
        await three_callers(lambda: pool.request("GET", url), impatiently)


async def aiohttp_pool(aiohttp, impatiently):
    async def get():
        async with session.get(url) as response:
            await response.read()

    connector = aiohttp.TCPConnector(limit=1)
    async with http_server() as url, aiohttp.ClientSession(connector=connector) as session:
        await three_callers(get, impatiently)


async def janus_workers(janus, impatiently):
    async def work():
        while True:
            await queue.async_q.get()
            queue.async_q.task_done()

    queue = janus.Queue()
    workers = [asyncio.create_task(each) for each in (impatiently(work()), work())]
    async with asyncio.timeout(PATIENCE):
        for job in range(3):
            await asyncio.sleep(IO)
            await queue.async_q.put(job)
            await queue.async_q.join()
    for worker in workers:
        worker.cancel()


async def anyio_consumers(anyio, impatiently):
    async def take():
        async with changed:
            await changed.wait_for(lambda: items)
            return items.pop()

    async def produce():
        for item in range(2):
            await asyncio.sleep(IO)
            async with changed:
                items.append(item)
                changed.notify_all()

    changed, items = anyio.Condition(), []
    async with asyncio.timeout(PATIENCE):
        await asyncio.gather(impatiently(take()), take(), produce())
