"""`stream.batched`."""

import contextlib
from collections import UserDict

import numpy as np
import pytest
import trio

import millstream as ms
from support import Blocker, Hold, background, checkpoint, conformance, eventually, on_each_loop


class Doubler:
    def __init__(self):
        self.batches = []

    def __call__(self, items):
        self.batches.append(items)
        return [2 * item for item in items]


@contextlib.asynccontextmanager
async def calls(batcher, items):
    """A job for each item, whose result is what its call returns or raises."""

    async def call(item):
        try:
            return await batcher(item)
        except Exception as error:
            return error

    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(background(call, item)) for item in items]


@conformance
async def test_items_gather_while_the_stream_is_full_and_keep_their_place_in_it(device):
    stream, double = device.stream(), Doubler()
    hold = Hold(stream)
    async with calls(stream.batched(double, max_size=3), range(7)) as jobs:
        stream.submit(double.batches.append, "later")
        hold.release()
    await stream.synchronize()
    assert double.batches == [[0, 1, 2], [3, 4, 5], [6], "later"]
    assert [job.result for job in jobs] == [0, 2, 4, 6, 8, 10, 12]


async def test_items_gather_until_max_wait_or_max_size(mock_clock):
    async with ms.open_device() as device:
        double = Doubler()
        batcher = device.stream().batched(double, max_size=3, max_wait=10)
        async with calls(batcher, [1]):
            await trio.testing.wait_all_tasks_blocked()
            mock_clock.jump(9)
            async with calls(batcher, [2]):
                await device.synchronize()
                assert double.batches == []
                mock_clock.jump(1)
        async with calls(batcher, [3, 4, 5]):
            pass
        assert double.batches == [[1, 2], [3, 4, 5]]


@on_each_loop
async def test_closing_does_not_wait_out_max_wait():
    device = await ms.open_device()
    batcher = device.stream().batched(Doubler(), max_size=9, max_wait=3600)
    async with calls(batcher, [1, 2]) as jobs:
        await device.aclose()
    assert [job.result for job in jobs] == [2, 4]
    with pytest.raises(ms.ClosedError):
        await batcher(1)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda items: [KeyError(), 5], [KeyError, int]),
        (lambda items: np.zeros(2), [np.float64] * 2),
        (lambda items: 1 // 0, [ZeroDivisionError] * 2),
        (lambda items: [1], [ms.ShapeError] * 2),
        (lambda items: None, [ms.DTypeError] * 2),
        (lambda items: np.zeros(()), [ms.DTypeError] * 2),
        (lambda items: UserDict(dict.fromkeys(items)), [ms.DTypeError] * 2),
    ],
)
@conformance
async def test_what_each_caller_gets(device, function, expected):
    async with calls(device.stream().batched(function, max_size=2, max_wait=99), "ab") as jobs:
        pass
    assert [type(job.result) for job in jobs] == expected


@conformance
async def test_a_cancelled_item_is_left_out_and_frees_its_place(device):
    stream, double = device.stream(), Doubler()
    batcher, hold = stream.batched(double, max_size=2, max_pending=3), Hold(stream)
    async with calls(batcher, [1, 2, 3]) as jobs:
        with pytest.raises(ms.QueueFullError, match="max_pending"):
            await batcher(4)
        for job in jobs[:2]:
            job.cancel()
        await eventually(lambda: jobs[0].finished and jobs[1].finished)
        async with calls(batcher, [5]):
            hold.release()
    assert double.batches == [[3, 5]]


@conformance(threads=True)
async def test_a_running_batch_is_cancelled_only_with_its_last_caller(device, caplog):
    blocker = Blocker()
    batcher = device.stream().batched(lambda items: blocker() or 1 // 0, max_size=2, max_wait=99)
    async with calls(batcher, "ab") as jobs:
        await blocker.started()
        [node] = device.engine.unfinished()
        for job in jobs:
            assert not node.cancel_requested
            job.cancel()
            await eventually(lambda: job.finished)  # noqa: B023
    blocker.release()
    await device.synchronize()
    assert blocker.was_told and "ZeroDivisionError" in caplog.text


@conformance
async def test_a_batch_is_in_no_callers_scope(device):
    stream = device.stream()
    batcher, hold = stream.batched(Doubler(), max_size=2), Hold(stream)

    async def in_a_scope(item):
        async with ms.scope():
            return await batcher(item)

    async with calls(in_a_scope, [1, 2]) as jobs:
        jobs[0].cancel()
        await eventually(lambda: jobs[0].finished)
        hold.release()
    assert jobs[1].result == 4


@on_each_loop
async def test_a_device_that_is_left_by_an_exception_tells_the_callers():
    with contextlib.suppress(KeyError):
        async with contextlib.AsyncExitStack() as stack:
            with contextlib.suppress(KeyError):
                async with ms.open_device() as device:
                    Hold(stream := device.stream())
                    batcher = stream.batched(Doubler(), max_size=2)
                    jobs = await stack.enter_async_context(calls(batcher, range(3)))
                    raise KeyError
    assert [type(job.result) for job in jobs] == [ms.TaskCancelled] * 3


@conformance
async def test_items_may_be_tasks_and_buffers_and_the_function_async(device):
    async def total(items):
        return [np.sum(item) for item in items]

    stream = device.stream()
    batcher, x = stream.batched(total, max_size=4), stream.upload(np.arange(4))
    assert [await batcher(each) for each in (x * 2, [stream.submit(int, "3")], ms.opaque([1]))] == [
        12,
        3,
        1,
    ]
    with pytest.raises(ms.DTypeError, match="Return the new values"):
        await batcher(ms.writes(x))
    with pytest.raises(ms.DeadlockError):
        await stream.run(batcher, 1)


async def test_it_works_on_processes():
    async with ms.open_device() as device:
        queue = device.queue(concurrency=1, executor="process")
        batcher = queue.batched(lambda items: [len(items)] * len(items), max_size=3, max_wait=99)
        async with calls(batcher, "abc") as jobs:
            pass
    assert [job.result for job in jobs] == [3, 3, 3]


@on_each_loop
async def test_a_task_may_use_a_batcher_late_in_a_close():
    async def late():
        answers.append(await batcher(1))

    async with ms.open_device() as device:
        batcher, answers = device.stream().batched(Doubler(), max_size=2, max_wait=0.001), []
        stream = device.stream()
        stream.submit(checkpoint).add_done_callback(lambda _: stream.submit(late))
    assert answers == [2]


@conformance
async def test_bad_options_are_refused(device):
    stream = device.stream()
    for options in ({"max_size": 0}, {"max_wait": -1}, {"max_wait": "1"}, {"max_pending": 0}):
        with pytest.raises(ms.UsageError, match=next(iter(options))):
            stream.batched(len, **{"max_size": 1, **options})
    with pytest.raises(ms.DTypeError, match="from an async function"):
        stream.batched(ms.ops.exp, max_size=1)


def test_each_item_is_answered_once_in_every_order():
    async def program():
        async def call(item):
            with trio.move_on_after(0.5 if item % 3 == 0 else 99):
                answers[item] = await batcher(item)

        async with ms.open_device() as device, trio.open_nursery() as nursery:
            double, answers = Doubler(), {}
            batcher = device.queue(concurrency=2).batched(double, max_size=2, max_wait=0.5)
            for item in range(7):
                nursery.start_soon(call, item)
        seen = [item for batch in double.batches for item in batch]
        assert all(double.batches) and len(seen) == len(set(seen))
        assert {(1, 2), (2, 4), (4, 8), (5, 10)} <= answers.items()

    ms.testing.explore(program, runs=100)


@conformance
async def test_a_task_that_holds_up_its_own_batch_is_told_even_if_that_waits_to_fill(device):
    stream = device.stream()
    batcher = stream.batched(list, max_size=8, max_wait=0.001)
    with pytest.raises(ms.DeadlockError):
        await stream.run(batcher, 1)
    assert await device.stream().run(batcher, 2) == 2
