"""`stream.iterate` and `stream.map`."""

import itertools
import threading
import weakref

import numpy as np
import pytest

import millstream as ms
from support import Blocker, Hold, background, checkpoint, conformance, eventually, on_each_loop


class Source:
    """Counts for ever, and notes how far it has come and how it ended."""

    def __init__(self):
        self.made = 0
        self.threads = set()
        self.closed = False

    def plain(self):
        try:
            while True:
                self.threads.add(threading.get_ident())
                self.made += 1
                yield self.made
        finally:
            self.threads.add(threading.get_ident())
            self.closed = True

    async def asynchronous(self):
        for number in self.plain():
            yield number


@pytest.mark.parametrize("ahead", [0, 1, 5])
@conformance
async def test_iterate_stays_just_so_far_ahead_and_closes_its_generator(device, ahead):
    source, stream = Source(), device.stream()
    generator = source.plain()
    async with stream.iterate(generator, ahead=ahead) as numbers:
        for expected in range(1, 8):
            assert await anext(numbers) == expected
            await stream.synchronize()
            assert source.made == expected + ahead
    assert source.closed
    assert (threading.get_ident() in source.threads) == (device.kind == "sim")


@pytest.mark.parametrize("kind", ["stream", "queue", "pinned"])
@conformance(threads=True)
async def test_an_iteration_and_its_closing_have_a_thread_to_themselves(device, kind):
    stream = (
        device.queue(concurrency=3) if kind == "queue" else device.stream(pinned=kind == "pinned")
    )
    source, others = Source(), set()
    async with stream.iterate(source.plain()) as numbers:
        for _ in range(30):
            tasks = [each.submit(threading.get_ident) for each in (stream, device.stream())]
            await anext(numbers)
            others.update([await task for task in tasks])
    assert source.closed
    (own,) = source.threads
    assert (own in others) == (kind == "pinned")


@conformance
async def test_steps_go_in_order_and_share_a_context_even_on_a_queue(device):
    def strict():
        with np.errstate(divide="raise"):
            for number in range(40):
                yield number, np.geterr()["divide"]

    async with device.queue(concurrency=4).iterate(strict(), ahead=8) as items:
        assert [item async for item in items] == [(number, "raise") for number in range(40)]
        assert [item async for item in items] == []


@on_each_loop
async def test_a_failed_step_waits_for_its_turn_and_ends_the_iteration():
    lost = []
    async with ms.open_device(on_error=lost.append) as device:
        stream = device.stream()
        async with stream.iterate((1 // n for n in (1, 0, 1)), ahead=4) as items:
            await stream.synchronize()
            assert await anext(items) == 1
            with pytest.raises(ZeroDivisionError):
                await anext(items)
            assert await anext(items, "end") == "end"
    assert lost == []


@conformance
async def test_a_failure_that_was_never_reached_is_logged(device, caplog):
    stream = device.stream()
    for block in (
        stream.iterate((1 // n for n in (1, 0)), ahead=2),
        stream.map(lambda n: 1 // n, (1, 0)),
    ):
        caplog.clear()
        async with block:
            await stream.synchronize()
        assert "before its result was read" in caplog.text and "ZeroDivision" in caplog.text


@conformance(threads=True)
async def test_cancelling_waits_for_the_step_and_then_closes(device):
    blocker, closed = Blocker(), []

    def steps():
        try:
            yield 1
            yield blocker()
        finally:
            closed.append(True)

    async def consume(generator):
        async with device.stream().iterate(generator, ahead=3) as items:
            async for _ in items:
                pass

    async with background(consume, generator := steps()) as job:
        await blocker.started()
        job.cancel()
        await eventually(lambda: any(each.cancel_requested for each in device.engine.unfinished()))
        assert not job.finished
        blocker.release()
    assert closed and blocker.was_told
    del generator


@conformance(threads=True)
async def test_a_block_inside_an_async_generator_closes_on_the_stream_too(device):
    async def relay():
        async with stream.iterate(source.plain()) as numbers:
            async for number in numbers:
                yield number

    source, stream = Source(), device.stream(pinned=True)
    await anext(relayed := relay())
    await relayed.aclose()
    await stream.synchronize()
    assert source.closed and len(source.threads) == 1


@conformance
async def test_odd_items_and_errors_are_not_mistaken(device, caplog):
    def stop(item):
        raise StopAsyncIteration

    stream, coroutine = device.stream(), checkpoint()
    async with stream.iterate([coroutine, ()]) as items:
        assert [item async for item in items] == [coroutine, ()]
    await coroutine
    async with stream.map(stop, (1 // n for n in (1, 0))) as results:
        with pytest.raises(RuntimeError, match="raised StopAsyncIteration"):
            await anext(results)
    assert "Reading the items of map() failed" in caplog.text


@conformance
async def test_what_the_work_of_a_map_submits_outlasts_the_block(device):
    async def begin(item):
        return [Hold(device.stream())]

    async with device.stream().map(begin, "a") as results:
        [hold] = await anext(results)
    hold.release("still there")
    assert await hold.task == "still there"


@conformance
async def test_an_error_in_closing_is_raised(device):
    def stubborn():
        try:
            yield from range(9)
        finally:
            raise KeyError

    with pytest.raises(KeyError):
        async with device.stream().iterate(stubborn()) as items:
            await anext(items)


@conformance
async def test_a_cancelled_wait_loses_no_item(device):
    stream = device.stream()
    hold = Hold(stream)
    async with stream.iterate("ab") as steps, stream.map(str.upper, "ab") as results:
        for each in (steps, results):
            async with background(each.__anext__) as job:
                job.cancel()
        hold.release()
        assert [item for each in (steps, results) async for item in each] == list("abAB")


@conformance
async def test_a_block_inside_a_task_of_its_own_stream_is_a_deadlock(device):
    stream = device.stream()

    async def consume(block):
        async with block as items:
            await anext(items)

    for block in (stream.iterate(Source().plain()), stream.map(abs, [1], ordered=False)):
        with pytest.raises(ms.DeadlockError):
            await stream.run(consume, block)


@pytest.mark.parametrize("form", ["plain", "asynchronous"])
@conformance
async def test_map_reads_twice_the_concurrency_ahead(device, form):
    source, queue = Source(), device.queue(concurrency=3)
    items = getattr(source, form)()
    async with queue.map(lambda number: -number, items) as results:
        for expected in range(1, 20):
            assert await anext(results) == -expected
            await eventually(lambda: source.made >= expected + 6)  # noqa: B023
            await queue.synchronize()
            assert source.made == expected + 6
    if form == "asynchronous":
        await items.aclose()


@conformance
async def test_unordered_results_come_as_they_are_ready_and_leaving_cancels_the_rest(device):
    holds = [Hold(device.stream()) for _ in range(3)]
    items = [hold.task for hold in holds]
    async with device.queue(concurrency=2).map(str, items, ordered=False) as results:
        for position in (2, 0):
            holds[position].release(position)
            assert await anext(results) == str(position)
    holds[1].release()
    await device.synchronize()
    assert device.statistics().tasks.cancelled == 1


@conformance
async def test_results_are_delivered_while_an_async_source_waits(device):
    hold, left = Hold(device.stream()), []

    async def slow():
        try:
            yield -1
            await hold.task
        finally:
            left.append(True)

    async with device.stream().map(abs, slow()) as results:
        assert await anext(results) == 1
    assert left
    hold.release()


@pytest.mark.parametrize("is_async", [False, True])
@conformance
async def test_errors_of_the_work_and_of_the_source_come_in_their_places(device, is_async):
    def source():
        yield from (1, 0, 2)
        raise KeyError

    async def async_source():
        for number in source():
            yield number

    seen = []
    items = async_source() if is_async else source()
    async with device.queue(concurrency=4).map(lambda n: 2 // n, items) as results:
        for _ in range(5):
            try:
                seen.append(await anext(results))
            except Exception as error:
                seen.append(type(error))
    assert seen == [2, ZeroDivisionError, 1, KeyError, StopAsyncIteration]


@conformance
async def test_map_takes_any_work_and_chains_onto_iterate(device):
    async def halve(buffer):
        await checkpoint()
        return buffer / 2

    stream = device.stream()
    async with (
        stream.iterate(np.full(2, n) for n in range(5)) as arrays,
        stream.map(ms.ops.square, arrays) as squares,
        device.queue(concurrency=2).map(halve, squares) as halves,
    ):
        assert [array[0] async for array in halves] == [0, 0.5, 2, 4.5, 8]


@conformance
async def test_map_keeps_nothing_that_it_has_delivered(device):
    class Item:
        pass

    live, most = weakref.WeakSet(), 0

    def items():
        while True:
            live.add(item := Item())
            yield item

    stream = device.stream()
    async with stream.map(lambda item: item, itertools.islice(items(), 300)) as results:
        async for _ in results:
            most = max(most, len(live), len(results._scope.nodes) // 20)
    assert most <= 6


@conformance
async def test_misuse_says_what_to_do(device):
    stream = device.stream()
    with pytest.raises(ms.DTypeError, match="or a plain function that returns one"):
        stream.iterate(3)
    with pytest.raises(ms.DTypeError, match=r"can't be ms\.writes"):
        stream.iterate(iter, ms.writes(device.zeros(2)))
    with pytest.raises(ms.DTypeError, match="iterable of items"):
        stream.map(abs, 3)
    with pytest.raises(ms.UsageError, match="ahead must be"):
        stream.map(abs, [], ahead=0)
    with pytest.raises(ms.UsageError, match="only inside their block"):
        await anext(stream.iterate([]))
    async with (block := stream.map(abs, [])):
        pass
    with pytest.raises(ms.UsageError, match="only once"):
        await block.__aenter__()


@conformance
async def test_a_function_is_called_on_the_stream_with_its_arguments_as_they_then_are(device):
    def rows(array, scale):
        for row in array:
            yield row * scale

    for stream in (device.stream(), device.queue(concurrency=2)):
        x, seen = stream.upload([1, 2, 3]), []
        async with stream.iterate(rows, x, stream.submit(abs, -10), ahead=0) as items:
            async for item in items:
                x += 100
                await stream.synchronize()
                seen.append(item)
        assert seen == [10, 20, 30]
        async with stream.iterate(rows, [1], stream.submit(divmod, 1, 0), ahead=2) as items:
            with pytest.raises(ZeroDivisionError):
                await anext(items)


def test_they_are_right_in_every_order():
    async def program():
        async with ms.open_device() as device:
            source, queue = Source(), device.queue(concurrency=2)
            async with (
                queue.iterate(source.plain(), ahead=2) as numbers,
                queue.map(str, numbers) as words,
            ):
                assert [await anext(words) for _ in range(3)] == ["1", "2", "3"]
            assert source.closed

    ms.testing.explore(program, runs=60)


@conformance
async def test_a_consumer_of_map_that_is_cancelled_as_it_is_woken_strands_no_other(device):
    async def items():
        await hold.task
        yield 7
        first.cancel()  # The item has just been submitted, which woke it.
        await eventually(lambda: second.finished)

    hold = Hold(device.stream())
    async with (
        device.stream().map(abs, items(), ahead=2) as results,
        background(anext, results) as first,
        background(anext, results) as second,
    ):
        hold.release()
    assert (first.result, second.result) == (None, 7)
