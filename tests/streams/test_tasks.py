import collections
import contextvars
import dataclasses
import functools
import operator
import threading

import numpy as np
import pytest

import millstream as ms
from support import Blocker, Hold, assert_linear, background, checkpoint, conformance, eventually


@conformance
async def test_a_stream_runs_every_kind_of_task_in_order(device):
    stream = device.stream()
    log = []

    async def asynchronous(name):
        await checkpoint()
        log.append(name)

    @ms.kernel(outputs=0)
    def kernel(x):
        log.append("kernel")

    stream.submit(asynchronous, "async")
    stream.submit(log.append, "plain")
    stream.submit(ms.deferred(lambda done: done(log.append("deferred"))))
    stream.submit(kernel, np.ones(1))
    await stream.submit(functools.partial(asynchronous, "partial"))
    assert log == ["async", "plain", "deferred", "kernel", "partial"]


@conformance(threads=True)
async def test_plain_functions_run_on_workers_and_async_ones_on_the_loop(device):
    async def thread_of_coroutine():
        return threading.get_ident()

    stream = device.stream()
    assert await stream.submit(threading.get_ident) != threading.get_ident()
    assert await stream.submit(thread_of_coroutine) == threading.get_ident()


@conformance
async def test_submit_never_runs_user_work(device):
    submitter, inside = threading.get_ident(), []
    submitting = True

    def note(*args):
        inside.append(submitting and threading.get_ident() == submitter)

    async def note_later():
        note()

    for work in (note, note_later, ms.deferred(lambda done: done(note()))):
        device.stream().submit(work)
    ms.kernel(note, outputs=0)(np.ones(1))
    submitting = False
    await device.synchronize()
    assert inside == [False] * 4


@conformance
async def test_tasks_and_buffers_are_replaced_inside_containers(device):
    stream = device.stream()
    Pair = collections.namedtuple("Pair", "number array")
    five = device.stream().submit(abs, -5)
    x = stream.upload(np.arange(3))

    def total(items, *, named):
        pair = named["pair"]
        return items[0] + items[1][0].sum() + pair.number + pair.array.sum()

    assert await stream.submit(total, [five, (x,)], named={"pair": Pair(five, x)}) == 16


@conformance
async def test_a_kernel_task_as_an_argument_gives_its_values(device):
    stream = device.stream()
    doubled = stream.submit(ms.ops.multiply, np.arange(3), 2)
    assert await device.stream().submit(np.ndarray.tolist, doubled) == [0, 2, 4]
    assert await doubled is doubled.out


@conformance
async def test_a_container_with_nothing_to_replace_is_passed_as_it_is(device):
    loop = [[]]
    loop.append(loop)
    assert await device.stream().submit(lambda given: given is loop, loop)


@conformance
async def test_buffers_arrive_read_only_unless_declared(device):
    stream = device.stream()
    x = stream.upload(np.zeros(2))
    with pytest.raises(ValueError, match="read-only"):
        await stream.submit(np.ndarray.fill, x, 1)
    stream.submit(np.ndarray.fill, ms.writes(x), 2)
    assert (await x.numpy()).tolist() == [2, 2]


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


class Plain:
    def __init__(self, content):
        self.content = content


class Slotted:
    __slots__ = ("content",)
    __init__ = Plain.__init__


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda view: view, lambda result: result),
        (lambda view: {"k": [view]}, lambda result: result["k"][0]),
        (Box, lambda result: result.content),
        (memoryview, np.asarray),
        (lambda view: Plain([Slotted(view)]), lambda result: result.content[0].content),
        (lambda view: collections.deque([view]), collections.deque.pop),
    ],
)
@conformance
async def test_a_result_that_shares_a_buffers_memory_is_copied(device, wrap, unwrap):
    stream = device.stream()
    x = stream.upload(np.arange(4))
    result = await stream.submit(lambda array: wrap(array[1:3]), x)
    stream.upload(np.zeros(4, int), out=x)
    await stream.synchronize()
    assert unwrap(result).tolist() == [1, 2]


@conformance
async def test_context_variables_are_the_submitters(device):
    variable = contextvars.ContextVar("variable")
    stream = device.stream()
    hold = Hold(stream)

    async def read_later():
        return variable.get()

    variable.set("at submit")
    tasks = [stream.submit(variable.get), stream.submit(read_later)]
    stream.submit(variable.set, "in a task")
    variable.set("afterwards")
    hold.release()
    assert [await task for task in tasks] == ["at submit"] * 2
    await stream.synchronize()
    assert variable.get() == "afterwards"


@conformance
async def test_the_ambient_stream_is_per_async_task(device):
    first, second = device.stream(), device.stream()
    hold = Hold(device.stream())

    async def elsewhere():
        with second:
            await hold.task
            return ms.current_stream()

    async with background(elsewhere) as job:
        with first:
            with second:
                assert ms.current_stream() is second
            hold.release()
            await eventually(lambda: job.finished)
            assert ms.current_stream() is first
    assert job.result is second
    assert ms.current_stream() is device.default_stream


@conformance
async def test_a_kernel_takes_the_ambient_stream_only_on_its_own_device(device):
    x = device.default_stream.upload(np.ones(2))
    async with ms.open_device(device.kind) as other:
        with other.stream() as foreign:
            hold = Hold(foreign)
            assert (await (x + x).numpy()).tolist() == [2, 2]
            with pytest.raises(ms.MillstreamError, match=r"buffer\.to"):
                ms.ops.add(x, x, stream=foreign)
        hold.release()


@conformance
async def test_a_task_is_like_a_future(device):
    hold = Hold(device.stream())
    task = hold.task
    assert not task.done()
    for ask in (task.result, task.exception):
        with pytest.raises(ms.InvalidStateError):
            ask()
    hold.release(7)
    assert await task == await task == task.result() == 7
    assert (task.done(), task.cancelled(), task.cancel()) == (True, False, False)
    assert task.exception() is None


@conformance
async def test_what_cannot_be_submitted_says_why(device):
    async def function():
        pass

    stream = device.stream()
    with pytest.raises(TypeError, match=r"not submit\(f\(x\)\)"):
        stream.submit(function())
    with pytest.raises(TypeError, match="takes a Buffer"):
        ms.writes(np.ones(2))


@conformance
async def test_a_deferred_task_ends_once_whenever_it_is_told(device):
    def twice_before_returning(done):
        done("first")
        done("second")
        done(error=RuntimeError("third"))

    stream = device.stream()
    assert await stream.submit(ms.deferred(twice_before_returning)) == "first"

    hold = Hold(stream)
    await hold.started()
    caller = threading.Thread(target=hold.release, args=["from a thread"])
    caller.start()
    caller.join()
    hold.release("again")
    assert await hold.task == "from a thread"


@conformance
async def test_a_deferred_task_fails_by_callback_or_by_raising(device):
    stream = device.stream()
    with pytest.raises(KeyError):
        await stream.submit(ms.deferred(lambda done: done(error=KeyError())))
    with pytest.raises(ZeroDivisionError):
        await stream.submit(ms.deferred(lambda done: 1 / 0))
    with pytest.raises(TypeError, match="takes an exception"):
        await stream.submit(ms.deferred(lambda done: done(error="no")))


@conformance
async def test_done_after_the_device_has_closed_is_harmless(device):
    with pytest.raises(KeyError):
        async with ms.open_device(device.kind) as doomed:
            hold = Hold(doomed.stream(), doomed.zeros(2))
            await hold.started()
            raise KeyError
    hold.release(1)
    assert hold.task.cancelled()


@conformance(workers=1)
async def test_waiting_tasks_hold_no_thread(device):
    holds = [Hold(device.stream()) for _ in range(50)]
    followers = [device.stream().submit(operator.neg, hold.task) for hold in holds]
    assert await device.stream().submit(abs, -1) == 1
    for number, hold in enumerate(holds):
        hold.release(number)
    assert [await task for task in followers] == [-number for number in range(50)]


@conformance(threads=True, workers=1)
async def test_an_async_function_needs_no_worker(device):
    blocker = Blocker()
    device.stream().submit(blocker)
    await blocker.started()

    async def release():
        blocker.release()

    stream = device.stream()
    stream.submit(checkpoint)
    await stream.submit(release)


@conformance
async def test_callbacks_run_once_on_the_loop_whatever_the_outcome(device):
    stream = device.stream()
    hold = Hold(stream)
    tasks = [stream.submit(abs, 1), stream.submit(int, "x"), stream.submit(abs, 2)]
    calls = []
    for task in tasks:
        task.add_done_callback(lambda task: calls.append((task, threading.get_ident())))
    tasks[2].cancel()
    hold.release()
    with pytest.raises(ValueError):
        await stream.synchronize()
    assert collections.Counter(calls) == {(task, threading.get_ident()): 1 for task in tasks}


@conformance
async def test_a_callback_on_a_finished_task_runs_soon_but_not_at_once(device):
    task = device.stream().submit(abs, 1)
    await task
    calls = []
    task.add_done_callback(calls.append)
    assert calls == []
    await task
    assert calls == [task]


@conformance
async def test_a_scope_waits_for_what_callbacks_submit(device):
    stream = device.stream()
    log = []

    def again(task):
        if len(log) < 20:
            stream.submit(log.append, len(log)).add_done_callback(again)

    async with ms.scope():
        again(None)
    assert log == list(range(20))


@conformance
async def test_a_callback_that_raises_is_its_scopes_failure_and_stops_nothing(device):
    stream = device.stream()
    calls = []
    with pytest.RaisesGroup(ZeroDivisionError):
        async with ms.scope():
            task = stream.submit(abs, 1)
            task.add_done_callback(lambda task: 1 / 0)
            task.add_done_callback(calls.append)
            assert await task == 1
    assert calls == [task]


@pytest.mark.parametrize("target", ["later task", "stream", "device", "reader", "scope"])
@conformance
async def test_awaiting_what_comes_after_oneself_is_a_deadlock(device, target):
    stream, other = device.stream("own"), device.stream()
    x = stream.upload(np.zeros(1))

    async def selfish(array):
        if target == "later task":
            await stream.submit(abs, 1)
        elif target == "stream":
            await stream.synchronize()
        elif target == "device":
            await device.synchronize()
        elif target == "reader":
            await ms.ops.add(x, 1, stream=other).numpy()
        else:
            async with ms.scope():
                stream.submit(abs, 1)

    with pytest.raises(ms.DeadlockError, match="'selfish' on stream 'own'"):
        await stream.submit(selfish, ms.writes(x))


@conformance
async def test_two_async_functions_that_await_each_other_are_a_deadlock(device):
    tasks = []

    async def wait_for(position):
        await tasks[position]

    tasks += [device.stream().submit(wait_for, 1), device.stream().submit(wait_for, 0)]
    for task in tasks:
        with pytest.raises(ms.DeadlockError):
            await task


@conformance
async def test_an_async_function_may_await_other_streams(device):
    async def delegate():
        return await device.stream().submit(abs, -4)

    assert await device.stream().submit(delegate) == 4


@conformance(threads=True)
async def test_another_thread_is_refused(device):
    stream = device.stream()
    x = stream.upload(np.ones(1))
    task = stream.submit(abs, 1)
    x + x  # So that the next one finds its plan.
    await device.default_stream.synchronize()
    uses = [device.stream, stream.record, task.done, task.cancel, x.numpy, x.free, lambda: x + x]
    for use in [*uses, lambda: stream.submit(abs, 1), lambda: device.empty(1), lambda: x[0]]:
        with pytest.raises(RuntimeError, match="submit_threadsafe"):
            await stream.submit(use)
    assert (await stream.submit(device.statistics)).tasks.unfinished == 1


@conformance
async def test_a_buffer_that_a_result_merely_refers_to_is_left_alone(device):
    x = device.zeros(2)
    holder = Plain(x)
    assert await device.stream().submit(lambda array: holder, x) is holder
    x += 1
    assert (await holder.content[:].numpy()).tolist() == [1, 1]


async def test_many_deferred_readers_of_one_buffer_take_linear_time():
    async def program(count):
        hold = Hold(stream)
        for _ in range(count):
            stream.submit(ms.deferred(lambda done, array: done()), x)
        hold.release()
        await stream.synchronize()

    async with ms.open_device() as device:
        stream, x = device.stream(), device.zeros(1)
        await assert_linear(program, 150)


async def test_a_task_that_waits_for_many_streams_takes_linear_time():
    async def program(count):
        holds = [Hold(device.stream()) for _ in range(count)]
        last = device.stream().submit(len, [hold.task for hold in holds])
        for hold in holds:
            hold.release()
            await hold.task
        assert await last == count

    async with ms.open_device("sim") as device:
        await assert_linear(program, 200)
