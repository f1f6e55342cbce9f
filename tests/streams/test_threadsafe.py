import concurrent.futures
import contextvars
import operator
import threading

import pytest

import millstream as ms
from support import Blocker, Hold, conformance, eventually, on_each_loop


async def in_thread(function, *args):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(function, *args)
        await eventually(future.done)
        return future.result()


@conformance(threads=True)
async def test_each_threads_tasks_run_once_and_in_its_order(device):
    stream, log = device.stream(), []

    def produce(name):
        futures = [stream.submit_threadsafe(log.append, (name, n)) for n in range(100)]
        return [future.result() for future in futures]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        producers = [pool.submit(produce, name) for name in range(4)]
        await eventually(lambda: all(each.done() for each in producers))
    for name, producer in enumerate(producers):
        assert producer.result() == [None] * 100
        assert [n for each, n in log if each == name] == list(range(100))


@conformance(threads=True)
async def test_the_future_gets_errors_from_the_submit_and_from_the_task(device):
    stream = device.stream()
    with pytest.raises(ZeroDivisionError) as caught:
        await in_thread(lambda: stream.submit_threadsafe(operator.truediv, 1, 0).result())
    assert __file__ in caught.value.__notes__[0]
    with pytest.raises(ms.DTypeError, match="not callable"):
        await in_thread(lambda: stream.submit_threadsafe(3).result())


@conformance(threads=True)
async def test_the_task_has_the_submitting_threads_context(device):
    stream, variable = device.stream(), contextvars.ContextVar("variable")

    def produce():
        variable.set("thread")
        return stream.submit_threadsafe(variable.get).result()

    assert await in_thread(produce) == "thread"


@conformance(threads=True)
async def test_a_task_can_submit_from_its_worker(device):
    other = device.stream()
    assert await device.stream().run(lambda: other.submit_threadsafe(abs, -1).result()) == 1


@pytest.mark.parametrize("submitted", [False, True])
@conformance
async def test_cancelling_the_future_drops_the_task(device, submitted):
    stream, log = device.stream(), []
    hold = Hold(stream)
    future = stream.submit_threadsafe(log.append, "ran")
    if submitted:
        await eventually(lambda: device.statistics().tasks.submitted == 2)
    assert future.cancel()
    assert concurrent.futures.wait([future], timeout=0).done == {future}
    await device.stream().synchronize()
    hold.release()
    await stream.synchronize()
    assert log == []


@conformance(threads=True)
async def test_cancelling_the_future_tells_a_running_function(device):
    blocker = Blocker()
    future = device.stream().submit_threadsafe(blocker)
    await blocker.started()
    future.cancel()
    await device.stream().synchronize()
    blocker.release()
    await device.synchronize()
    assert blocker.was_told


@conformance
async def test_blocking_the_loop_on_the_future_is_a_deadlock(device):
    future = device.stream().submit_threadsafe(abs, -1)
    with pytest.raises(ms.DeadlockError, match="await"):
        future.result()
    await eventually(future.done)
    assert future.result() == 1


@conformance(threads=True)
async def test_other_calls_from_another_thread_name_the_one_that_works(device):
    stream = device.stream()
    task = stream.submit(int)
    for call in (device.stream, stream.record, task.cancel, lambda: stream.submit(int)):
        with pytest.raises(ms.UsageError, match="submit_threadsafe"):
            await in_thread(call)
    assert (await in_thread(device.statistics)).tasks.submitted == 1


@on_each_loop
async def test_a_failure_in_a_dropped_future_goes_to_on_error():
    errors = []
    async with ms.open_device(on_error=errors.append) as device:
        device.stream().submit_threadsafe(operator.truediv, 1, 0)
        await eventually(lambda: errors)
    assert [type(error) for error in errors] == [ZeroDivisionError]


@on_each_loop
async def test_without_on_error_a_failure_in_a_dropped_future_is_logged(caplog):
    async with ms.open_device() as device:
        read, unread = (device.stream().submit_threadsafe(int, text) for text in "xy")
    assert isinstance(read.exception(), ValueError)
    del read, unread
    assert ["'y'" in str(record.exc_info[1]) for record in caplog.records] == [True]


@on_each_loop
async def test_no_thread_is_left_waiting_when_the_device_closes():
    futures = []

    def produce(stream):
        with pytest.raises(ms.ClosedError):
            while True:
                futures.append(stream.submit_threadsafe(int))
                concurrent.futures.wait(futures[-1:])

    with pytest.raises(KeyError):
        async with ms.open_device() as device:
            thread = threading.Thread(target=produce, args=[device.stream()])
            thread.start()
            await eventually(lambda: len(futures) > 5)
            raise KeyError
    thread.join()
    assert all(future.done() for future in futures)
