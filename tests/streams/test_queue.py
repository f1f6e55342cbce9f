import operator
import threading

import numpy as np
import pytest

import millstream as ms
from support import Blocker, Hold, checkpoint, conformance, eventually


@conformance
async def test_a_queue_runs_as_many_at_once_as_it_may_and_no_more(device):
    queue = device.queue(concurrency=3)
    holds = [Hold(queue) for _ in range(5)]
    for hold in holds[:3]:
        await hold.started()
    await device.stream().submit(int)
    assert device.describe().count("waits its turn") == 2

    holds[1].release()
    await holds[3].started()
    assert device.describe().count("waits its turn") == 1
    for hold in holds:
        hold.release()


@conformance(threads=True, workers=4)
async def test_a_queues_functions_run_on_several_threads(device):
    queue, barrier = device.queue(concurrency=4), threading.Barrier(4)
    tasks = [queue.submit(barrier.wait, 30) for _ in range(12)]
    assert sorted([await task for task in tasks]) == sorted([0, 1, 2, 3] * 3)


@conformance
async def test_the_limit_holds_through_failures_and_cancellations(device):
    queue, inside, counts = device.queue(concurrency=3), set(), []

    async def work(number):
        inside.add(number)
        counts.append(len(inside))
        try:
            await checkpoint()
        finally:
            inside.remove(number)
        return 1 // (number % 7)

    tasks = [queue.submit(work, number) for number in range(200)]
    for task in tasks[::5]:
        task.cancel()
    for number, task in enumerate(tasks):
        if number % 5 and number % 7:
            await task
        else:
            with pytest.raises(ZeroDivisionError if number % 5 else ms.TaskCancelled):
                await task
    assert max(counts) <= 3
    assert await queue.run(abs, -1) == 1


@conformance
async def test_a_task_that_is_not_ready_takes_no_place(device):
    queue = device.queue(concurrency=1)
    hold = Hold(device.stream())
    waiting = queue.submit(abs, hold.task)
    assert await queue.submit(abs, -2) == 2
    hold.release(-1)
    assert await waiting == 1


@conformance
async def test_data_still_orders_a_queues_tasks(device):
    queue = device.queue(concurrency=4)
    x = queue.upload(np.zeros(20_000))
    for _ in range(30):
        queue.submit(ms.ops.add, x, 1, out=x)
        queue.submit(ms.ops.multiply, x, 2, out=x)
    assert (await x.numpy() == 2**31 - 2).all()


@conformance
async def test_a_queues_event_covers_all_before_it_and_holds_up_nothing(device):
    queue = device.queue(concurrency=3)
    first = Hold(queue)
    early = queue.record()
    second = Hold(queue)
    late = queue.record()
    await queue.submit(int)

    second.release()
    await second.task
    assert not early.done() and not late.done()
    first.release()
    await late
    assert early.done()


@conformance
async def test_a_wait_orders_all_of_a_queues_later_tasks(device):
    queue, log = device.queue(concurrency=2), []
    holds = [Hold(device.stream()) for _ in range(2)]
    for hold in holds:
        queue.wait_event(hold.task)
    tasks = [queue.submit(log.append, number) for number in range(2)]
    holds[1].release()
    await holds[1].task
    await device.stream().submit(int)
    assert log == []

    holds[0].release()
    await queue.synchronize()
    assert all(task.done() for task in tasks)


@conformance
async def test_synchronizing_a_queue_raises_its_failure_alone(device):
    queue = device.queue(concurrency=2)
    other = device.stream().submit(int, "x")
    queue.submit(operator.truediv, 1, 0)
    with pytest.raises(ZeroDivisionError):
        await queue.synchronize()
    await queue.synchronize()
    with pytest.raises(ValueError):
        await other


@conformance(ordering="explicit")
async def test_under_explicit_ordering_a_queue_orders_nothing_by_itself(device):
    queue = device.queue(concurrency=1)
    x = queue.upload(np.ones(4))
    with pytest.raises(ms.RaceError):
        queue.submit(np.sum, x)
    await queue.synchronize()
    queue.submit(np.sum, x)
    with pytest.raises(ms.RaceError):
        queue.submit(np.copyto, ms.writes(x), 2)
    queue.wait_stream(queue)
    await queue.submit(np.copyto, ms.writes(x), 2)


@conformance
async def test_a_task_that_synchronizes_its_own_queue_is_a_deadlock(device):
    queue = device.queue(concurrency=2)
    with pytest.raises(ms.DeadlockError):
        await queue.submit(queue.synchronize)


@pytest.mark.parametrize("concurrency", [1, 3])
@conformance
async def test_tasks_that_fill_a_queue_and_await_more_of_it_are_a_deadlock(device, concurrency):
    queue, arrived = device.queue(concurrency=concurrency), []

    async def outer():
        arrived.append(None)
        await eventually(lambda: len(arrived) == concurrency)
        try:
            return await queue.submit(str, "ran")
        except ms.DeadlockError:
            return "deadlock"

    tasks = [queue.submit(outer) for _ in range(concurrency)]
    assert sorted([await task for task in tasks]) == ["deadlock"] + ["ran"] * (concurrency - 1)


@conformance(threads=True, workers=1)
async def test_the_most_urgent_gets_the_only_worker_first(device):
    blocker, log = Blocker(), []
    device.stream().submit(blocker)
    await blocker.started()
    for priority in (3, 0, 5, -1):
        if priority % 5:
            target = device.stream(priority=priority)
        else:
            target = device.queue(concurrency=2, priority=priority)
        for _ in range(3):
            target.submit(log.append, priority)
    blocker.release()
    await device.synchronize()
    assert log == sorted(log)


@conformance(threads=True, workers=1)
async def test_urgent_work_overtakes_a_stream_that_has_the_worker(device):
    bulk, blocker, log = device.stream(priority=1), Blocker(), []
    bulk.submit(blocker)
    for _ in range(50):
        bulk.submit(log.append, "bulk")
    await blocker.started()
    device.stream(priority=0).submit(log.append, "urgent")
    blocker.release()
    await device.synchronize()
    assert log[0] == "urgent"


@pytest.mark.parametrize("concurrency", [0, -1, 1.5, None, True])
@conformance
async def test_concurrency_must_be_a_positive_whole_number(device, concurrency):
    with pytest.raises(ms.UsageError, match="concurrency"):
        device.queue(concurrency=concurrency)


@conformance(threads=True)
async def test_the_device_has_workers_enough_for_its_queues(device):
    barrier, usual = threading.Barrier(80, timeout=30), device.statistics().workers.limit
    queues = [device.queue(concurrency=40) for _ in range(2)]
    for task in [queue.submit(barrier.wait) for queue in queues for _ in range(40)]:
        await task
    del queues
    await eventually(lambda: device.statistics().workers.limit == usual)


@conformance(threads=True, workers=3)
async def test_a_number_of_workers_that_was_given_stands(device):
    await (queue := device.queue(concurrency=40)).ready()
    assert (queue.concurrency, device.statistics().workers.limit) == (40, 3)


@conformance
async def test_with_max_pending_tasks_waiting_a_submit_is_refused(device):
    queue = device.queue(concurrency=1, max_pending=2)
    await (hold := Hold(queue)).started()
    tasks = [queue.submit(int) for _ in range(2)]
    with pytest.raises(ms.QueueFullError, match="max_pending of 2"):
        queue.submit(int)
    tasks[0].cancel()
    queue.submit(int)
    hold.release()


@conformance
async def test_a_streams_statistics_count_its_own_tasks(device):
    for stream in (device.stream(), device.queue(concurrency=1)):
        await (hold := Hold(stream)).started()
        failed, dropped = stream.submit(divmod, 1, 0), stream.submit(int)
        skipped = [stream.submit(abs, each) for each in (failed, dropped)]
        dropped.cancel()
        now = stream.statistics()
        assert (now.running, now.waiting + now.cancelled, now.succeeded) == (1, 4, 0)
        hold.release()
        await stream.record()
        assert skipped[0].exception() and skipped[1].cancelled()
        *counts, waited, ran, restarts = stream.statistics().as_dict().values()
        assert (counts, restarts) == ([0, 0, 1, 2, 2], 0)
        assert (waited > 0 and ran > 0) or device.kind == "sim"
