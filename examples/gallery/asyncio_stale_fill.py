"""A slow read fills a cache after a write has emptied it, and the old value stays for good."""

import asyncio

import millstream as ms


class Store:
    def __init__(self, checks_version):
        self.rows, self.cache, self.version = {"price": 1}, {}, 0
        self.checks_version = checks_version

    async def read(self, key):
        if key in self.cache:
            return self.cache[key]
        version, value = self.version, self.rows[key]
        await ms.testing.pause()  # The answer is on its way from the database.
        if version == self.version or not self.checks_version:
            self.cache[key] = value
        return value

    async def write(self, key, value):
        await ms.testing.pause()
        self.rows[key] = value
        self.version += 1
        self.cache.pop(key, None)


async def read_beside_a_write(store):
    await asyncio.gather(store.read("price"), store.write("price", 2))
    assert await store.read("price") == 2


async def buggy():
    await read_beside_a_write(Store(checks_version=False))


async def mended():
    await read_beside_a_write(Store(checks_version=True))


OPTIONS = {"loop": "asyncio"}
SYMPTOM = AssertionError
