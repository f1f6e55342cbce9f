import json
import threading

import attrs
import pytest

import millstream as ms
from millstream.scheduler.options import MAX_TASKS
from support import Blocker, Hold, conformance


@conformance
async def test_every_task_is_counted_once(device):
    stream = device.stream()
    hold = Hold(stream)
    broken = stream.submit(int, "x")
    reader = stream.submit(abs, broken)
    stream.submit(int).cancel()
    stream.record()
    Hold(device.queue(concurrency=2)).release()
    x = device.zeros(4) + 1
    await x.numpy()
    assert device.statistics().tasks.unfinished >= 4

    hold.release()
    with pytest.raises(ValueError):
        await reader
    await device.synchronize()
    statistics = device.statistics()
    assert attrs.asdict(statistics.tasks) == {
        "submitted": 8,
        "unfinished": 0,
        "succeeded": 5,
        "failed": 1,
        "skipped": 1,
        "cancelled": 1,
    }
    assert statistics.busy_streams == 0


@conformance
async def test_statistics_are_frozen_and_fit_json(device):
    statistics = device.statistics()
    with pytest.raises(AttributeError):
        statistics.tasks.failed = 1
    assert json.loads(json.dumps(statistics.as_dict()))["memory"]["in_use"] == 0


@conformance(threads=True, workers=2)
async def test_statistics_show_that_workers_are_scarce(device):
    blockers = [Blocker() for _ in range(3)]
    for blocker in blockers:
        device.stream().submit(blocker)
    for blocker in blockers[:2]:
        await blocker.started()
    statistics = device.statistics()
    assert attrs.asdict(statistics.workers) == {"limit": 2, "started": 2, "busy": 2, "wanted": 1}
    assert statistics.busy_streams == 3
    for blocker in blockers:
        blocker.release()


@conformance(threads=True)
async def test_counters_never_go_backwards_when_read_from_another_thread(device):
    samples, stop = [], threading.Event()

    def scrape():
        while not stop.wait(0.0001):
            samples.append(device.statistics().tasks)

    scraper = threading.Thread(target=scrape)
    scraper.start()
    try:
        queue = device.queue(concurrency=4)
        for number in range(1500):
            await queue.throttle(50)
            queue.submit(divmod, 1, number % 3).add_done_callback(ms.Task.exception)
    finally:
        stop.set()
        scraper.join()
    for name in ("submitted", "succeeded", "failed"):
        counts = [getattr(sample, name) for sample in samples]
        assert counts == sorted(counts)


@conformance(max_tasks=3)
async def test_past_the_limit_of_tasks_a_submit_raises_and_enqueues_nothing(device):
    stream = device.stream()
    holds = [Hold(stream) for _ in range(3)]
    with pytest.raises(ms.QueueFullError, match=r"3 unfinished.*throttle.*max_tasks"):
        device.queue(concurrency=1).submit(int)
    assert device.statistics().tasks.submitted == 3

    event = stream.record()
    for hold in holds:
        hold.release()
    await event
    assert await stream.submit(int) == 0


def test_the_default_limit_is_above_a_million():
    assert MAX_TASKS > 1_000_000
