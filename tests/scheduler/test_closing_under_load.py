"""Closing ends, however busily others go on submitting."""

import threading

import pytest

import millstream as ms
from support import Hold, background, checkpoint, eventually, on_each_loop
from support.control import PATIENCE
from support.invariants import validate

ENDLESS = 2000  # A client that gets this far is keeping the device open.


def outcome_of(future):
    error = future.exception(PATIENCE)
    return "cancelled" if future.cancelled() else type(error) if error else future.result()


@pytest.mark.parametrize("clients", [1, 4])
@on_each_loop
async def test_threads_that_always_have_a_call_under_way_are_refused(clients):
    """Each ends its last task only when it has submitted the next, so the device is never idle."""

    def client(stream):
        last = threading.Event()
        try:
            for _ in range(ENDLESS):
                gate = threading.Event()
                futures.append(future := stream.submit_threadsafe(gate.wait, PATIENCE))
                last.set()
                last = gate
                if mine := earlier.get(stream):
                    mine.exception(PATIENCE)
                earlier[stream] = future
        except ms.ClosedError:
            refused.append(stream)
        finally:
            last.set()

    futures, earlier, refused = [], {}, []
    async with ms.open_device(workers=clients) as device:
        threads = [threading.Thread(target=client, args=[device.stream()]) for _ in range(clients)]
        for thread in threads:
            thread.start()
        await eventually(lambda: len(earlier) == clients and len(futures) > 5 * clients)
    for thread in threads:
        thread.join()
    assert len(refused) == clients
    assert all(future.done() for future in futures)
    assert {outcome_of(future) for future in futures} <= {True, ms.ClosedError}
    validate(device)


@pytest.mark.parametrize("on_a_queue", [False, True], ids=["stream", "queue"])
@on_each_loop
async def test_a_coroutine_that_always_has_a_task_under_way_is_refused(on_a_queue):
    async def client():
        holds = [Hold(stream)]
        try:
            for _ in range(ENDLESS):
                holds.append(Hold(stream))
                holds[-2].release()
                await holds[-2].task
        except ms.ClosedError:
            return holds
        finally:
            holds[-1].release()

    device = await ms.open_device()
    stream = device.queue(concurrency=2) if on_a_queue else device.stream()
    async with background(client) as job:
        await checkpoint()
        await device.aclose()
    assert job.result is not None
    assert device.statistics().tasks.succeeded == len(job.result)


@on_each_loop
async def test_the_tasks_that_closing_waits_for_may_still_submit():
    def from_a_worker():
        futures.append(device.default_stream.submit_threadsafe(log.append, "worker"))
        futures[0].result(PATIENCE)

    async def from_the_loop():
        await device.default_stream.run(log.append, "loop")

    device, log, futures = await ms.open_device(workers=2), [], []
    stream = device.stream()
    hold = Hold(stream)
    stream.submit(from_a_worker)
    stream.submit(from_the_loop).add_done_callback(lambda _: stream.submit(log.append, "callback"))
    async with background(device.aclose):
        hold.release()
    assert log == ["worker", "loop", "callback"]
