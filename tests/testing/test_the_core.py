"""The explorer, turned on millstream itself.

Generated programs mix everything that a device offers, and must give what running their tasks one
by one in submit order would, under any schedule.
"""

import contextlib
import functools
import os
import random

import numpy as np
import pytest
import trio

import millstream as ms
from millstream import ops

PROGRAMS = int(os.environ.get("MILLSTREAM_EXPLORED_PROGRAMS", 12))
SIZE = 64  # Of float64, which is one block of the pool.
KEYS = [np.s_[:], np.s_[:], np.s_[:32], np.s_[16:48], np.s_[::2], np.s_[1::2]]
EXPECTED = (ArithmeticError, ms.TaskCancelled)


def shift(x, amount):
    x += amount


async def shift_on_the_loop(x, amount):
    await trio.sleep(0)
    x += amount


def shift_and_report(done, x, amount):
    x += amount
    done()


def fail(x):
    raise ArithmeticError


@ms.kernel(infer=lambda x: x)
def broken(x, *, out):
    raise ArithmeticError


class Program:
    """Mirrors each submit on NumPy arrays, in which NaN stands for a failure's mark."""

    def __init__(self, device, seed):
        self.device = device
        self.random = random.Random(seed)
        self.streams = [device.stream(), device.stream(), device.queue(concurrency=2)]
        self.buffers = [device.zeros(SIZE) for _ in range(3)]
        self.mirrors = [np.zeros(SIZE) for _ in range(3)]
        self.tasks, self.calls = [], []

    async def run(self):
        steps = [self.change] * 3 + [self.combine] * 2 + [self.replace] * 2
        steps += [self.refill, self.spoil, self.wait, self.read, self.pause, self.abort]
        for step in self.random.choices(steps, k=18):
            await step(self.random.choice(self.streams), self.random.randrange(3))
        for slot in range(3):
            await self.read(None, slot)
        for task in self.tasks:
            with contextlib.suppress(*EXPECTED):
                await task
        assert sorted(self.calls) == list(range(len(self.tasks)))

    def keep(self, task):
        number = len(self.tasks)
        task.add_done_callback(lambda task: self.calls.append(number))
        self.tasks.append(task)
        return task

    def view(self, slot):
        key = self.random.choice(KEYS)
        return self.buffers[slot][key], self.mirrors[slot][key]

    async def change(self, stream, slot):
        work = self.random.choice([shift, shift_on_the_loop, ms.deferred(shift_and_report)])
        x, mirror = self.view(slot)
        task = self.keep(stream.submit(work, ms.writes(x), 3))
        dropped = self.random.random() < 0.1 and task.cancel()
        mirror += np.nan if dropped or np.isnan(mirror).any() else 3

    async def combine(self, stream, slot):
        other = self.random.randrange(3)
        x, y = self.buffers[slot], self.buffers[other]
        self.keep(stream.submit(ops.add, x, y, out=x))
        self.mirrors[slot] = spread(self.mirrors[slot] + self.mirrors[other])

    async def replace(self, stream, slot):
        source = self.random.randrange(3)
        self.keep(task := stream.submit(ops.subtract, self.buffers[source], 1))
        self.buffers[slot].free()
        self.buffers[slot], self.mirrors[slot] = task.out, spread(self.mirrors[source] - 1)

    async def refill(self, stream, slot):
        x, mirror = self.view(slot)
        mirror[...] = self.random.randrange(100)
        stream.upload(mirror, out=x)

    async def spoil(self, stream, slot):
        x, mirror = self.view(slot)
        if self.random.random() < 0.5:
            self.keep(stream.submit(fail, ms.writes(x)))
        else:
            self.keep(stream.submit(broken, x, out=x))
        mirror[...] = np.nan

    async def wait(self, stream, slot):
        stream.wait_stream(self.streams[slot])

    async def read(self, stream, slot):
        x, mirror = self.view(slot)
        if np.isnan(mirror).any():
            with pytest.raises(EXPECTED):
                await x.numpy()
        else:
            assert np.array_equal(await x.numpy(), mirror)

    async def pause(self, stream, slot):
        await (stream.throttle(slot) if slot else trio.sleep(0))

    async def abort(self, stream, slot):
        """Readers that a scope cancels, at whatever point they have reached, change nothing."""
        x = self.buffers[slot]
        with trio.CancelScope() as cancellation:
            async with ms.scope():
                for work in (np.sum, ms.deferred(lambda done, x: done())):
                    self.keep(stream.submit(work, x))
                self.keep(stream.submit(trio.sleep_forever))
                await trio.sleep(0)
                cancellation.cancel()


def spread(values):
    return np.full_like(values, np.nan) if np.isnan(values).any() else values


async def generated(seed):
    # At the smaller limit the pool must hand on blocks that are still in use.
    async with ms.open_device(memory_limit=(5 * 512, None)[seed % 2]) as device:
        program = Program(device, seed)
        await program.run()
        for buffer in program.buffers:
            buffer.free()
    statistics = device.statistics()
    assert statistics.tasks.unfinished == statistics.busy_streams == 0


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_any_schedule_gives_the_results_of_submit_order(seed):
    ms.testing.explore(functools.partial(generated, seed), runs=12, seed=seed)


async def mixed_collectives(comm):
    device = comm.device
    first, second = device.stream(), device.stream()
    x = first.upload(np.full(3, comm.rank + 1.0))
    total = comm.all_reduce(x, stream=first)
    passed = comm.send_recv(x, dst=(comm.rank + 1) % 3, src=(comm.rank - 1) % 3, stream=second)
    gathered = comm.all_gather(ops.unique(passed, stream=second), stream=second)
    x.free()
    assert (await total.numpy()).tolist() == [6, 6, 6]
    assert (await gathered.numpy()).tolist() == [3, 1, 2]


@ms.graph
def branches(x, y):
    return ops.sum(x @ y) + ops.sum(y @ x)


async def graph_replays():
    async with ms.open_device() as device:
        x = device.default_stream.upload(np.ones((2, 2)))
        results = []
        for _ in range(2):
            with device.stream():
                results.append(branches(x, x))
                x += 1
        assert [await result.numpy() for result in results] == [16, 64]


async def borrowed_and_copied():
    async with ms.open_device() as first, ms.open_device() as second:
        x = first.zeros(4)
        async with x.borrow(write=True) as values:
            y = x.to(second)
            values += 2
        x += 1
        assert (await y.numpy()).sum() == 8 and (await x.numpy()).sum() == 12


@pytest.mark.parametrize(
    "program",
    [lambda: ms.run_ranks(mixed_collectives, size=3), graph_replays, borrowed_and_copied],
    ids=["collectives", "graphs", "devices"],
)
def test_no_schedule_and_no_fault_hangs_it_or_loses_a_failure(program):
    ms.testing.explore(program, runs=10 * PROGRAMS, faults=True)
