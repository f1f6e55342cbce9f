"""`run` takes whatever `to_thread` would, and gives what that would."""

import asyncio
import functools
import gc
import logging
import threading

import anyio
import numpy as np
import pytest

import millstream as ms
from support import Blocker, Hold, background, conformance, eventually, on_each_loop
from support.settings import SETTINGS

# On a GPU, a function gets copies.
SHARING = [each for each in SETTINGS if not (each.fake_gpu or "cuda" in each.kind)]


def nested(value, depth):
    for level in range(depth):
        value = [value] if level % 2 else {"in": value}
    return value


def innermost(value):
    while isinstance(value, list | dict):
        value = value[0] if isinstance(value, list) else value["in"]
    return value


@conformance
async def test_any_depth_of_nesting_goes_in_and_comes_out(device):
    stream, x, plain = device.stream(), device.zeros(2), nested(1, 5000)
    assert await stream.run(lambda value: value is plain, plain)
    result = await stream.run(lambda value: value, nested(x, 5000))
    x += 1
    await stream.synchronize()
    await x.numpy()
    assert innermost(result).tolist() == [0, 0]


@conformance
async def test_cycles_and_shared_parts_are_searched_once(device):
    stream, ring = device.stream(), []
    ring.append(ring)
    for leaf in (1, stream.submit(int, "1")):
        shared = [leaf]
        for _ in range(200):
            shared = [shared, shared]
        first, second = await stream.run(lambda a, b, c: (a, b), shared, shared, ring)
        assert first is second and first[0] is first[1] and innermost(first) == 1
        assert (first is shared) == (leaf == 1)


@conformance
async def test_an_opaque_argument_arrives_as_itself(device):
    class Unsearchable(list):
        def __iter__(self):
            raise AssertionError

    stream, x = device.stream(), device.zeros(1)
    value = Unsearchable([x])
    got = await stream.run(
        lambda a, b, *, c: (a, b[0], c), ms.opaque(value), [ms.opaque(x)], c=ms.opaque(ms.opaque(x))
    )
    assert [each is given for each, given in zip(got, (value, x, x), strict=True)] == [True] * 3


@conformance
async def test_a_plain_decorator_around_an_async_function_is_awaited(device):
    def bare(function):
        def wrapper(*args):
            return function(*args)

        return wrapper

    async def total(x, hold=None):
        if hold is not None:
            entered.append(True)
            await hold.task
        return x[:1]

    stream, x, entered = device.stream(), device.zeros(2), []
    for wrapper in (bare(total), functools.wraps(total)(bare(total)), lambda x: total(x)):
        assert (await stream.run(wrapper, x)).tolist() == [0]
    assert await stream.run(lambda: total("word")) == "w"
    hold = Hold(device.stream())
    task = stream.submit(bare(total), x, hold)
    await eventually(lambda: entered)
    assert task.cancel()
    await stream.synchronize()
    assert task.cancelled()
    hold.release()


HIDING_PLACES = {
    "closure": lambda x: lambda: x,
    "view of a view": lambda x: x[::-1].reshape(2, 2).T.copy,
    "generator": lambda x: (x for _ in range(9)).__next__,
    "memoryview": lambda x: memoryview(x).tolist,
    "base": lambda x: x.base.tolist,
}


@pytest.mark.parametrize("place", HIDING_PLACES)
@pytest.mark.parametrize("freed", ["before the call", "after it"])
@conformance(memory_limit=512)
async def test_memory_is_not_reused_under_an_array_that_was_hidden(device, place, freed):
    stream = device.stream()
    x = stream.upload(np.ones(4))
    hold = Hold(stream)
    task = stream.submit(HIDING_PLACES[place], x)
    if freed == "after it":
        hold.release()
        await task
    x.free()
    other = stream.upload(np.zeros(4))
    hold.release()
    await other.numpy()
    other.free()
    device.trim()
    assert np.all(np.asarray((await task)()) == 1)


@conformance(threads=True, settings=SHARING)
async def test_the_memory_comes_back_with_the_last_array(device):
    stream, kept, blocker = device.stream(), [], Blocker()
    x = device.zeros(4 << 20, "uint8")
    stream.submit(lambda x: blocker() or kept.append(x), x)
    await blocker.started()
    x.free()
    y = stream.submit(ms.ops.ones, 4 << 20, "uint8").out
    blocker.release()
    await stream.synchronize()
    assert not kept.pop().any()
    # Without the GIL, what a worker made is freed when that worker next runs, or by a collection,
    # and the array's base only after the array.
    gc.collect()
    gc.collect()
    before, z = device.statistics().memory.reserved, device.zeros(4 << 20, "uint8")
    assert device.statistics().memory.reserved == before
    del y, z


@conformance(settings=SHARING)
async def test_writes_to_a_freed_buffer_still_reach_its_queued_readers(device):
    def through_both(target, source):
        target += 1
        return source[0]

    stream = device.stream()
    x, hold = stream.upload(np.zeros(4)), Hold(stream)
    stream.submit(lambda x: x.fill(5), ms.writes(x))
    seen, copy = stream.submit(through_both, ms.writes(x), x), stream.download(x)
    x.free()
    stream.upload(np.zeros(4))
    hold.release()
    assert (await seen, (await copy).tolist()) == (6, [6] * 4)


@pytest.mark.parametrize("has_hook", [False, True])
@on_each_loop
async def test_a_call_that_fails_after_it_was_given_up_stops_nothing(caplog, has_hook):
    blocker, hooked = Blocker(), []
    async with ms.open_device(on_error=hooked.append if has_hook else None) as device:
        stream = device.stream()
        async with background(stream.run, lambda: blocker() or 1 // 0) as job:
            await blocker.started()
            job.cancel()
        blocker.release()
        await stream.synchronize()
    logged = [each.exc_info[1] for each in caplog.records if each.levelno == logging.ERROR]
    assert [type(each) for each in (hooked if has_hook else logged)] == [ZeroDivisionError]
    assert len(hooked + logged) == 1


@conformance(threads=True)
async def test_a_scope_still_answers_for_a_call_that_was_given_up(device):
    blocker = Blocker()
    with pytest.RaisesGroup(ZeroDivisionError):
        async with ms.scope():
            async with background(device.stream().run, lambda: blocker() or 1 // 0) as job:
                await blocker.started()
                job.cancel()
            blocker.release()


@pytest.mark.parametrize("outer", ["asyncio", "trio"])
@pytest.mark.parametrize("inner", ["asyncio", "trio"])
def test_a_function_may_run_a_loop_and_a_device_of_its_own(outer, inner):
    async def own():
        async with ms.open_device():
            return (await ms.ops.arange(2).numpy()).tolist()

    async def from_a_task(device):
        with device.stream() as stream:
            return await stream.run(lambda: anyio.run(own, backend=inner))

    async def main():
        async with ms.open_device() as device:
            return await device.stream().run(from_a_task, device)

    assert anyio.run(main, backend=outer) == [0, 1]


@conformance
async def test_another_thread_may_reuse_its_arguments_at_once(device):
    stream, futures, staging, tasks = device.stream(), [], np.zeros(1), []
    first = stream.submit(int, "7")

    def produce():
        for number in range(2):
            staging[0], tasks[:] = number, [number, first]
            futures.append(stream.submit_threadsafe(ms.ops.add, staging, 0))
            futures.append(stream.submit_threadsafe(sum, tasks))

    (thread := threading.Thread(target=produce)).start()
    thread.join()
    await eventually(lambda: all(future.done() for future in futures))
    assert [(await each.result().numpy())[0] for each in futures[::2]] == [0, 1]
    assert [each.result() for each in futures[1::2]] == [7, 8]


@conformance(threads=True, workers=2)
async def test_workers_that_wait_for_nested_tasks_go_on_or_are_told_why_not(device):
    def outer(stream, meet=int):
        meet()
        return stream.submit_threadsafe(abs, -1).result()

    first, second, inner = (device.stream() for _ in range(3))
    assert await first.run(outer, inner) == 1
    for stream in (first, device.stream(pinned=True), device.queue(concurrency=1)):
        with pytest.raises(ms.DeadlockError, match="Submit the inner work to another"):
            await stream.run(outer, stream)
    meet = threading.Barrier(2).wait
    tasks = [each.submit(outer, inner, meet) for each in (first, second)]
    await eventually(lambda: all(task.done() for task in tasks))
    [error] = [task.exception() for task in tasks if task.exception()]
    assert isinstance(error, ms.DeadlockError) and "so do all 2 tasks" in str(error)


def test_asyncio_wait_takes_tasks():
    async def main():
        async with ms.open_device() as device:
            hold, quick = Hold(device.stream()), device.stream().submit(int)
            both = [hold.task, quick]
            assert await asyncio.wait(both, return_when="FIRST_COMPLETED") == ({quick}, {hold.task})
            assert await asyncio.wait([hold.task], timeout=0) == (set(), {hold.task})
            assert not hold.task.node.callbacks
            hold.release()
            assert await asyncio.wait(both) == (set(both), set())

    asyncio.run(main())


@conformance
async def test_a_tuple_subclass_arrives_as_itself_whatever_its_constructor_takes(device):
    class Pair(tuple):
        def __new__(cls, first, second):
            return super().__new__(cls, (first, second))

    pair = Pair(device.zeros(1), 2)
    pair.name = "mine"
    found = await device.stream().run(lambda p: (type(p), p.name, p[0].tolist(), p[1]), pair)
    assert found == (Pair, "mine", [0], 2)


async def test_a_buffer_is_found_below_more_containers_than_python_could_recurse_through():
    def innermost(value):
        while isinstance(value, list):
            (value,) = value
        return value.tolist()

    async with ms.open_device() as device:
        nested = device.zeros(1)
        for _ in range(5000):
            nested = [nested]
        assert await device.default_stream.run(innermost, nested) == [0]
