"""A thousand dependent adds of 16 elements, in each way that we and thread pools can do them."""

import threading

import numpy as np

from millstream import ops

CALLS = 1000


def add_into(a, b):
    np.add(a, b, a)


def hold(stream):
    """Keep the stream busy, so that what follows is queued for a worker. Returns the release."""
    gate = threading.Event()
    stream.submit(gate.wait)
    return gate.set


class Ours:
    def __init__(self, device):
        self.first, self.second = device.stream(), device.stream()
        self.x = self.first.upload(np.zeros(16, "float32"))
        self.y = self.first.upload(np.ones(16, "float32"))
        self.arrays = np.zeros(16, "float32"), np.ones(16, "float32")

    async def in_place(self, release=None):
        x, y = self.x, self.y
        with self.first:
            for _ in range(CALLS):
                ops.add(x, y, out=x)
        await self.finish(release)

    async def allocating(self, release=None):
        total, y = self.x, self.y
        with self.first:
            for _ in range(CALLS):
                total = total + y
        await self.finish(release)

    async def submitted(self, release=None):
        stream, x, y = self.first, self.x, self.y
        for _ in range(CALLS):
            stream.submit(ops.add, x, y, out=x)
        await self.finish(release)

    async def on_views(self, release=None):
        x, y = self.x, self.y
        with self.first:
            for _ in range(CALLS):
                x[2:6] += y[:4]
        await self.finish(release)

    async def functions(self, release=None):
        stream, a, b = self.first, *self.arrays
        for _ in range(CALLS):
            stream.submit(add_into, a, b)
        await self.finish(release)

    async def functions_of_a_buffer(self, release=None):
        stream, a, y = self.first, self.arrays[0], self.y
        for _ in range(CALLS):
            stream.submit(add_into, a, y)
        await self.finish(release)

    async def alternating(self, release=None):
        x, y = self.x, self.y
        for _ in range(CALLS // 2):
            ops.add(x, y, out=x, stream=self.first)
            ops.add(x, y, out=x, stream=self.second)
        await self.finish(release)

    async def finish(self, release):
        if release:
            release()
        await self.first.device.synchronize()

    def queued(self, method):
        return lambda: method(hold(self.first))


class Peers:
    def __init__(self, one, other):
        self.one, self.other = one, other
        self.a, self.b = np.zeros(16, "float32"), np.ones(16, "float32")

    def executor(self):
        a, b = self.a, self.b
        for _ in range(CALLS):
            future = self.one.submit(np.add, a, b, out=a)
        future.result()

    def executor_allocating(self):
        total, b = [self.a], self.b
        for _ in range(CALLS):
            future = self.one.submit(lambda: total.append(total.pop() + b))
        future.result()

    def executor_on_views(self):
        a, b = self.a, self.b

        def add():
            a[2:6] += b[:4]

        for _ in range(CALLS):
            future = self.one.submit(add)
        future.result()

    def executor_of_functions(self):
        a, b = self.a, self.b
        for _ in range(CALLS):
            future = self.one.submit(add_into, a, b)
        future.result()

    def executors(self):
        def add_after(earlier):
            earlier.result()
            np.add(self.a, self.b, out=self.a)

        future = self.one.submit(int)
        for _ in range(CALLS // 2):
            future = self.one.submit(add_after, self.other.submit(add_after, future))
        future.result()
