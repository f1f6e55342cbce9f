"""Two transfers lock their accounts in opposite orders, which matters only if a sleep overruns."""

import asyncio

import millstream as ms


async def transfer(locks, accounts, delay):
    await asyncio.sleep(delay)
    first, second = accounts
    async with locks[first]:
        await asyncio.sleep(0.01)  # In place of a query for the balance.
        async with locks[second]:
            await asyncio.sleep(0.01)


async def both_ways(order):
    locks = {"a": asyncio.Lock(), "b": asyncio.Lock()}
    async with asyncio.TaskGroup() as group:
        group.create_task(transfer(locks, order("ab"), delay=0))
        group.create_task(transfer(locks, order("ba"), delay=1))


async def buggy():
    await both_ways(list)


async def mended():
    await both_ways(sorted)


OPTIONS = {"loop": "asyncio", "jitter": True}
SYMPTOM = ms.DeadlockError
