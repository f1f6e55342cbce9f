"""Generated programs give the results of plain NumPy in submit order, failures included."""

import random
import sys

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support import Hold, checkpoint, conformance
from support.settings import SETTINGS, TORCH_SETTINGS

SIDE = 8
BUFFER_BYTES = SIDE * SIDE * 8
MOST_LIVE = 5


class Boom(Exception):
    pass


class Twin:
    """A buffer, the values that it should have, and which of them a failure should have spoilt."""

    def __init__(self, buffer, values, spoilt):
        self.buffer, self.values, self.spoilt = buffer, values, spoilt

    def view(self, function):
        return Twin(*map(function, (self.buffer, self.values, self.spoilt)))

    def set(self, values, *sources):
        self.spoilt[...] = failed = any(source.spoilt.any() for source in sources)
        if not failed:
            self.values[...] = values


class Program:
    def __init__(self, device, seed):
        self.device = device
        self.random = random.Random(seed)
        self.streams = [device.stream(priority=number % 2) for number in range(4)]
        self.twins = []
        self.holds = []
        self.checks = []  # Each an awaitable, and the values that it should give or else None.

    def stream(self):
        return self.random.choice(self.streams)

    def operands(self, count):
        """Views of one shape, which may overlap in any way."""
        lengths = [self.random.choice([1, 2, 4, SIDE]) for _ in range(2)]
        return [self.view(lengths) for _ in range(count)]

    def view(self, lengths):
        key = tuple(map(self.slice, lengths))
        turn = self.random.random() < 0.3
        return self.random.choice(self.twins).view(lambda a: (a.T if turn else a)[key])

    def slice(self, length):
        step = self.random.choice([1, 2] if length < SIDE else [1])
        first = self.random.randrange(SIDE - (length - 1) * step)
        last = first + (length - 1) * step
        if self.random.random() < 0.2:
            return slice(last, first - 1 if first else None, -step)
        return slice(first, last + 1, step)

    def adopt(self, buffer, values, *sources):
        twin = Twin(buffer, np.zeros((SIDE, SIDE), "int64"), np.zeros((SIDE, SIDE), bool))
        twin.set(values, *sources)
        self.twins.append(twin)
        if len(self.twins) > MOST_LIVE:
            dropped = self.twins.pop(self.random.randrange(len(self.twins)))
            if self.random.random() < 0.5:
                dropped.buffer.free()

    def upload(self):
        values = np.arange(SIDE * SIDE).reshape(SIDE, SIDE) + self.random.randrange(1000)
        self.adopt(self.stream().upload(values), values)

    def allocate_result(self):
        a, b = self.view([SIDE, SIDE]), self.view([SIDE, SIDE])
        result = ops.subtract(a.buffer, b.buffer, stream=self.stream())
        self.adopt(result, a.values - b.values, a, b)

    def add_into(self):
        a, b, out = self.operands(3)
        ops.add(a.buffer, b.buffer, out=out.buffer, stream=self.stream())
        out.set(a.values + b.values, a, b)

    def overwrite(self):
        (out,) = self.operands(1)
        with self.stream():
            ops.atomic_clean(out.buffer)
        out.set(0)

    def change_in_place(self):
        source, target = self.operands(2)

        def change(target, source):
            target += source.sum()

        async def change_later(target, source):
            await checkpoint()
            change(target, source)

        deferred = ms.deferred(lambda done, *arrays: done(change(*arrays)))
        work = self.random.choice([change, change_later, deferred])
        self.stream().submit(work, ms.writes(target.buffer), source.buffer)
        target.set(target.values + source.values.sum(), source, target)

    def fail(self):
        def boom(array):
            raise Boom

        (target,) = self.operands(1)
        self.checks.append((self.stream().submit(boom, ms.writes(target.buffer)), None))
        target.spoilt[...] = True

    def cancel(self):
        source, out = self.operands(2)
        stream = self.stream()
        self.holds.append(Hold(stream))
        assert stream.submit(ops.negative, source.buffer, out=out.buffer).cancel()
        out.spoilt[...] = True

    def read(self):
        (twin,) = self.operands(1)
        on_stream = self.random.random() < 0.5
        reading = self.stream().download(twin.buffer) if on_stream else twin.buffer.numpy()
        self.checks.append((reading, None if twin.spoilt.any() else twin.values.copy()))

    def wait(self):
        self.stream().wait_stream(self.stream())

    def hold(self):
        self.holds.append(Hold(self.stream()))

    def release(self):
        while self.holds:
            self.holds.pop(self.random.randrange(len(self.holds))).release()

    async def run(self, steps):
        usual = [self.upload, self.allocate_result, self.add_into, self.change_in_place, self.read]
        rare = [self.overwrite, self.fail, self.cancel, self.wait, self.hold, self.release]
        self.upload()
        for _ in range(steps):
            self.random.choice(usual * 3 + rare)()
            if self.random.random() < 0.05:
                await self.check()
            memory = self.device.statistics().memory
            assert memory.in_use <= memory.reserved <= memory.limit
        for _ in range(10):
            self.read()
        await self.check()

    async def check(self):
        self.release()
        while self.checks:
            reading, expected = self.checks.pop()
            if expected is None:
                with pytest.raises((Boom, ms.TaskCancelled)):
                    await reading
            else:
                np.testing.assert_array_equal(await reading, expected)


@pytest.fixture(params=[0.005, 1e-6], ids=["usual", "restless"])
def switch_interval(request):
    usual = sys.getswitchinterval()
    sys.setswitchinterval(request.param)
    yield
    sys.setswitchinterval(usual)


@conformance(
    settings=[each for each in SETTINGS if each not in TORCH_SETTINGS],
    memory_limit=(MOST_LIVE + 2) * BUFFER_BYTES,
    workers=3,
)
async def test_results_are_those_of_submit_order(device, switch_interval):
    await run_programs(device, 20)


@conformance(settings=TORCH_SETTINGS, memory_limit=(MOST_LIVE + 4) * BUFFER_BYTES, workers=3)
async def test_so_are_they_where_a_reversed_view_needs_room_for_a_copy(device, switch_interval):
    await run_programs(device, 4)


async def run_programs(device, count):
    for seed in range(count):
        async with ms.scope():
            program = Program(device, seed)
            await program.run(steps=80)
        for twin in program.twins:
            twin.buffer.free()
