import contextlib

import numpy as np
import pytest

import millstream as ms
from support import Hold, background, checkpoint, conformance, eventually

KINDS = {"stream": lambda device: device.stream(), "queue": lambda d: d.queue(concurrency=1)}
on_both = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


async def settle():
    for _ in range(10):
        await checkpoint()


@on_both
@conformance
async def test_throttle_waits_until_fewer_than_n_are_unfinished(device, make):
    stream = make(device)
    holds = [Hold(stream) for _ in range(3)]
    stream.record()
    await stream.throttle(4)
    async with background(stream.throttle, 2) as job:
        holds[0].release()
        await holds[0].task
        await settle()
        assert not job.finished
        holds[1].release()
    holds[2].release()


@pytest.mark.parametrize("kind", ["buffer", "array", "nested array", "bytes", "bytearray"])
@conformance
async def test_throttle_counts_the_bytes_of_arguments(device, kind):
    stream, array = device.stream(), np.zeros(1000, "uint8")
    argument = {
        "buffer": lambda: device.stream().upload(array),
        "array": lambda: array,
        "nested array": lambda: {"rows": [array]},
        "bytes": array.tobytes,
        "bytearray": lambda: bytearray(array),
    }[kind]()
    holds = [Hold(stream, argument) for _ in range(2)]
    await stream.throttle(nbytes=2001)
    async with background(lambda: stream.throttle(100, nbytes=2000)) as job:
        await settle()
        assert not job.finished
        holds[0].release()
    holds[1].release()


@conformance
async def test_throttle_counts_snapshots(device):
    stream = device.stream()
    hold = Hold(stream)
    stream.upload(np.zeros(1000, "uint8"))
    async with background(lambda: stream.throttle(nbytes=1000)) as job:
        await settle()
        assert not job.finished
        hold.release()


@on_both
@conformance
async def test_a_crowd_goes_in_order_and_never_overshoots(device, make):
    stream, order, backlogs = make(device), [], []
    hold = Hold(stream)
    stream.submit(int)

    async def produce(number):
        for _ in range(3):
            await stream.throttle(2)
            backlogs.append(device.statistics().tasks.unfinished)
            order.append(number)
            stream.submit(int)

    async with contextlib.AsyncExitStack() as stack:
        for number in range(8):
            await stack.enter_async_context(background(produce, number))
            await settle()
        hold.release()
    assert order == list(range(8)) * 3
    assert max(backlogs) < 2


@conformance
async def test_a_strict_waiter_is_not_starved_by_lenient_ones(device):
    stream = device.stream()
    hold = Hold(stream)
    async with background(stream.throttle, 1):
        await settle()
        async with background(stream.throttle, 100) as lenient:
            await settle()
            assert not lenient.finished
            hold.release()


@conformance
async def test_a_cancelled_waiter_passes_its_turn_on(device):
    stream = device.stream()
    hold = Hold(stream)
    async with background(stream.throttle, 1) as first:
        await settle()
        async with background(stream.throttle, 2) as second:
            first.cancel()
            await eventually(lambda: second.finished)
    hold.release()


@on_both
@conformance
async def test_a_task_is_not_held_behind_a_waiter_that_waits_for_it(device, make):
    stream, go = make(device), []

    async def inner():
        await eventually(lambda: go)
        await stream.throttle(5)

    stream.submit(inner)
    async with background(stream.throttle, 1):
        await settle()
        go.append(True)


@on_both
@conformance
async def test_a_task_that_throttles_on_itself_is_a_deadlock(device, make):
    stream = make(device)
    with pytest.raises(ms.DeadlockError):
        await stream.submit(stream.throttle, 1)


@on_both
@conformance(ordering="explicit")
async def test_throttle_orders_just_what_it_guarantees_to_have_ended(device, make):
    stream, other = make(device), device.stream()
    x = stream.upload(np.ones(4))
    await stream.throttle(2)
    with pytest.raises(ms.RaceError):
        other.submit(np.sum, x)
    await stream.throttle(1)
    assert await other.submit(np.sum, x) == 4


@pytest.mark.parametrize("limits", [{}, {"n": 0}, {"n": 1.5}, {"nbytes": 0}, {"nbytes": "1"}])
@conformance
async def test_a_limit_that_could_never_be_met_is_refused(device, limits):
    with pytest.raises(ms.UsageError):
        await device.stream().throttle(**limits)
