import numpy as np
import pytest

import millstream as ms
from support import Hold, background, checkpoint, conformance, eventually


@conformance
async def test_an_event_covers_what_came_before_it_and_nothing_after(device):
    stream = device.stream()
    before = Hold(stream)
    event = stream.record()
    after = Hold(stream)
    await before.started()
    assert not event.done()

    before.release()
    assert await event is None
    assert event.done()
    assert not after.task.done()
    after.release()


@pytest.mark.parametrize("how", ["event", "task", "stream"])
@conformance
async def test_a_wait_orders_later_tasks_without_blocking(device, how):
    first, second = device.stream(), device.stream()
    log = []
    hold = Hold(first)
    task = first.submit(log.append, "first")
    if how == "stream":
        second.wait_stream(first)
    else:
        second.wait_event(task if how == "task" else first.record())
    waiting = second.submit(log.append, "second")
    await hold.started()
    await device.stream().submit(log.append, "unrelated")

    hold.release()
    await waiting
    assert log == ["unrelated", "first", "second"]


@conformance
async def test_waits_work_across_devices(device):
    async with ms.open_device(device.kind) as other:
        log = []
        hold = Hold(device.default_stream)
        device.default_stream.submit(log.append, "here")
        other.default_stream.wait_stream(device.default_stream)
        there = other.default_stream.submit(log.append, "there")
        await hold.started()
        hold.release()
        await there
    assert log == ["here", "there"]


@conformance
async def test_waits_and_events_carry_no_failure(device):
    first, second = device.stream(), device.stream()
    broken = first.submit(int, "x")
    second.wait_event(broken)
    await first.record()
    assert await second.submit(abs, -1) == 1
    assert isinstance(broken.exception(), ValueError)


@conformance
async def test_elapsed_time_needs_both_events_done(device):
    stream = device.stream()
    start = stream.record()
    hold = Hold(stream)
    stream.upload(np.ones(3))
    end = stream.record()
    with pytest.raises(ms.InvalidStateError):
        start.elapsed_time(end)
    hold.release()
    await end
    assert start.elapsed_time(end) >= start.elapsed_time(hold.task) > 0


@conformance
async def test_an_event_calls_back_once(device):
    stream = device.stream()
    hold = Hold(stream)
    event = stream.record()
    calls = []
    event.add_done_callback(calls.append)
    await checkpoint()
    assert calls == []
    hold.release()
    await event
    await stream.synchronize()
    assert calls == [event]


@conformance
async def test_the_wrong_thing_to_wait_for_names_the_right_call(device):
    stream = device.stream()
    with pytest.raises(TypeError, match="wait_stream"):
        stream.wait_event(stream)
    with pytest.raises(TypeError, match="wait_event"):
        stream.wait_stream(stream.record())


async def test_a_long_lived_scope_forgets_the_callbacks_that_have_run():
    async with ms.open_device() as device, ms.scope() as scope:
        for _ in range(500):
            device.default_stream.record().add_done_callback(id)
            await device.synchronize()
        assert len(scope.nodes) < 100


@conformance
async def test_a_misused_event_says_what_it_takes(device):
    async def callback(event):
        pass

    event = device.stream().record()
    await event
    with pytest.raises(ms.DTypeError, match="record"):
        event.elapsed_time(device.default_stream)
    with pytest.raises(ms.DTypeError, match="async"):
        event.add_done_callback(callback)


@conformance
async def test_waiters_are_woken_after_the_first_of_them_has_given_up(device):
    holds = [Hold(device.stream()), Hold(device.stream())]

    async def wait(hold):
        return await hold.task

    async with background(wait, holds[0]) as first, background(wait, holds[1]) as second:
        await holds[1].started()
        holds[1].release("woken")
        first.cancel()
        await eventually(lambda: second.finished)
    assert second.result == "woken"
    holds[0].release()


@pytest.mark.parametrize("kind", [ms.Event, ms.Task])
def test_making_one_by_hand_says_where_they_come_from(kind):
    with pytest.raises(TypeError, match=r"stream\.record"):
        kind()
