"""Tasks that are queued for a worker, and many clients that await them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import trio
from harness import speedup
from small_adds import CALLS, Ours, Peers

import millstream as ms

CLIENTS = 64
CALLS_EACH = 50


async def rows():
    async with ms.open_device() as device:
        ours = Ours(device)
        with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
            peers = Peers(one, other)
            functions = peers.executor_of_functions
            for work, mine, peer, least in [
                ("`ops.add(x, y, out=x)`", ours.in_place, peers.executor, 6),
                ("the same through `stream.submit`", ours.submitted, peers.executor, 6),
                ("`x + y`, allocating", ours.allocating, peers.executor_allocating, 5),
                ("`x[2:6] += y[:4]`", ours.on_views, peers.executor_on_views, 4),
                ("a plain function", ours.functions, functions, 6),
                ("a function that takes a buffer", ours.functions_of_a_buffer, functions, 1),
                ("adds alternating between two streams", ours.alternating, peers.executors, 10),
            ]:
                name = "two executors" if peer == peers.executors else "ThreadPoolExecutor(1)"
                queued = ours.queued(mine)
                yield await speedup(
                    work, queued, peer, peer_name=name, floor=least, per=CALLS, rounds=41
                )
    yield await trio.to_thread.run_sync(asyncio.run, clients("asyncio", asyncio.to_thread, gather))
    yield await trio.to_thread.run_sync(asyncio.run, one_client())
    yield await clients("trio", trio.to_thread.run_sync, in_a_nursery)


async def client(call, calls=CALLS_EACH):
    for number in range(calls):
        await call(abs, number)


async def gather(call):
    await asyncio.gather(*[client(call) for _ in range(CLIENTS)])


async def in_a_nursery(call):
    async with trio.open_nursery() as nursery:
        for _ in range(CLIENTS):
            nursery.start_soon(client, call)


async def clients(loop, to_thread, together):
    async with ms.open_device() as device:
        queue = device.queue(concurrency=4)
        return await speedup(
            f"{CLIENTS} {loop} clients, each awaiting `queue.run` in a loop",
            lambda: together(queue.run),
            lambda: together(to_thread),
            peer_name=f"{loop}.to_thread",
            floor=6,
            per=CLIENTS * CALLS_EACH,
        )


async def one_client():
    async with ms.open_device() as device:
        queue = device.queue(concurrency=4)
        return await speedup(
            "one asyncio client, awaiting `queue.run` in a loop",
            lambda: client(queue.run, CALLS),
            lambda: client(asyncio.to_thread, CALLS),
            peer_name="asyncio.to_thread",
            floor=2.5,
            per=CALLS,
        )
