"""A finalizer or a signal handler may call in, whatever its thread was doing in the library."""

import functools
import gc
import random
import threading

import numpy as np
import pytest

import millstream as ms
from millstream.base import native
from support import Hold, eventually, on_each_loop
from support.calls import CALLS, NATIVE, assert_works, settled, values
from support.control import PATIENCE
from support.injection import RUNNERS, Injection, instruction_tracer, sweep
from support.invariants import validate


class Visit:
    """Calling it makes every call that a finalizer may, and `check` sees that each took effect."""

    def __init__(self, device):
        self.device = device
        self.ran = []
        self.made = False
        self.held = Hold(device.stream())
        self.victim = device.stream().submit(self.ran.append, self.held.task)
        self.spare = device.zeros(2)
        self.counter = device.zeros(2)

    def __call__(self):
        self.made = True
        assert self.device.statistics().memory.reserved >= 0
        assert self.device.describe()
        assert not self.held.task.done()
        self.victim.cancel()
        self.spare.free()
        self.task = self.device.default_stream.submit(self.ran.append, "submitted")
        self.sum = self.counter + 5
        self.held.release("released")

    async def check(self):
        await eventually(lambda: self.task.done() and self.victim.done() and self.held.task.done())
        assert self.victim.cancelled()
        assert (self.held.task.result(), self.ran) == ("released", ["submitted"])
        assert await values(self.sum) == [5, 5]


class CallingIn(Injection):
    error = None

    def act(self):
        try:
            self.visit()
        except Exception as error:
            self.error = error

    def __exit__(self, *exc_info):
        super().__exit__(*exc_info)
        if not self.visit.made:
            self.act()


async def trial(program, warm, injection):
    async with ms.open_device(workers=2, blas_threads=None) as device:
        if warm:
            await program(device, Injection())
        injection.visit = Visit(device)
        await injection.visit.held.started()
        await program(device, injection)
        assert injection.error is None
        await injection.visit.check()
        await assert_works(device)
    validate(device)


# The last waits for the whole device before its call, and a visit keeps that busy until then.
PROGRAMS = {
    name: program for name, program in CALLS.items() if name not in (*NATIVE, "await_the_device")
}


@pytest.mark.parametrize("loop", RUNNERS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_calls_made_in_the_middle_of_another_all_take_effect(name, loop):
    # While a graph is being recorded, any call on its thread counts as the graph's own.
    warm = loop == "trio" or name == "call_a_graph"
    each = functools.partial(trial, PROGRAMS[name], warm)
    RUNNERS[loop](functools.partial(sweep, each, CallingIn, 8, f"{name} {loop}"))


@on_each_loop
async def test_a_worker_may_call_in_while_it_holds_a_lock():
    chance, spare, futures = random.Random(0), [], []

    def step(frame):
        if spare and native.inside() and chance.random() < 0.03:
            hold = spare.pop()
            device.statistics()
            device.describe()
            futures.append(device.default_stream.submit_threadsafe(abs, -1))
            hold.release("released")

    find = ms.kernel(np.flatnonzero)  # Its worker allocates the output.
    usual = threading.gettrace()
    threading.settrace(instruction_tracer(step))
    try:
        async with ms.open_device(workers=1) as device:
            queue = device.queue(concurrency=2)
            x, holds = queue.upload([0, 3, 0]), [Hold(device.stream()) for _ in range(40)]
            await holds[-1].started()
            spare += holds
            for _ in range(100):
                assert await queue.run(len, find(x, stream=queue)) == 1
                if not spare:
                    break
            assert not spare
            await eventually(lambda: all(hold.task.done() for hold in holds))
            await eventually(lambda: all(future.done() for future in futures))
            assert {hold.task.result() for hold in holds} == {"released"}
            assert all(future.result() == 1 for future in futures)
            await assert_works(device)
    finally:
        threading.settrace(usual)


@on_each_loop
async def test_finalizers_that_the_collector_runs_may_end_tasks():
    """Unlike tracing, this reaches into compiled code, up to Python 3.11."""

    class Garbage:
        def __init__(self, done, number):
            self.done, self.number, self.itself = done, number, self

        def __del__(self):
            device.statistics()
            device.describe()
            self.done(self.number)

    usual = gc.get_threshold()
    async with ms.open_device(workers=2) as device:
        queue, x, tasks = device.queue(concurrency=1000), device.zeros(2), []
        try:
            for number in range(300):
                gc.set_threshold(1 + number % 23, 1, 1 << 30)
                tasks.append(queue.submit(ms.deferred(Garbage), number))
                x = x + 1
                await device.default_stream.run(int)
        finally:
            gc.set_threshold(*usual)
        await eventually(lambda: gc.collect() >= 0 and all(task.done() for task in tasks))
        await settled(device)
        assert [task.result() for task in tasks] == list(range(300))
        assert await values(x) == [300, 300]
        await assert_works(device)


def test_postponed_calls_are_made_in_order_however_many_there_are():
    def note(number):
        lock.call(int)
        log.append(number)

    def as_finalizers():
        for number in range(3000):
            native.later(note, number)
        assert not log

    lock, log = native.Lock(), []
    lock.call(as_finalizers)
    assert log == list(range(3000))


@pytest.mark.parametrize("count", [2, 3])
def test_threads_inside_locks_may_each_read_under_the_next_one(count):
    def as_a_finalizer(number):
        all_inside.wait(PATIENCE)
        ring[(number + 1) % count].call(read.append, number)

    ring, read, all_inside = [native.Lock() for _ in range(count)], [], threading.Barrier(count)
    threads = [
        threading.Thread(target=lock.call, args=(as_a_finalizer, number), daemon=True)
        for number, lock in enumerate(ring)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert sorted(read) == list(range(count))
    assert [lock.call(int) for lock in ring] == [0] * count
