"""Once a failure has been handled, what its frames held goes, without the garbage collector."""

import contextlib
import gc
import sysconfig
import weakref

import numpy as np
import pytest

import millstream as ms
from support import eventually, on_each_loop

pytestmark = pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="Without the GIL, what a worker has made can stay alive while that worker is parked.",
)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


async def run(stream, fail):
    await stream.run(fail, np.ones(2))


async def await_the_task(stream, fail):
    await stream.submit(fail, np.ones(2), stream.device.zeros(2))


async def ask_for_the_result(stream, fail):
    tasks = [stream.submit(fail, np.ones(2))]
    await eventually(tasks[0].done)
    tasks.pop().result()


async def await_a_reader(stream, fail):
    await stream.run(repr, stream.submit(fail, np.ones(2)))


async def read_what_it_wrote(stream, fail):
    buffers = [stream.device.zeros(4)]
    stream.submit(fail, ms.writes(buffers[0][1:]))
    await (buffers.pop() + 1).numpy()


async def run_an_async_function(stream, fail):
    async def work(array):
        fail(array)

    await stream.run(work, np.ones(2))


async def raise_in_a_deferred_start(stream, fail):
    await stream.run(ms.deferred(lambda done, *args: fail(*args)), stream.device.zeros(2))


async def report_by_callback(stream, fail):
    def start(done, array):
        try:
            fail(array)
        except ValueError as error:
            done(error=error)

    await stream.run(ms.deferred(start), np.ones(2))


async def launch_a_kernel(stream, fail):
    await ms.kernel(infer=lambda x: x)(fail)(np.ones(2)).numpy()


async def launch_a_kernel_on_the_spot(stream, fail):
    await ms.kernel(infer=lambda x: x, inline=True)(fail)(np.ones(2)).numpy()


async def launch_a_kernel_of_unknown_shape(stream, fail):
    await ms.kernel(fail)(np.ones(2)).numpy()


async def synchronize_the_stream(stream, fail):
    stream.submit(fail, np.ones(2))
    await stream.synchronize()


async def synchronize_the_device(stream, fail):
    stream.submit(fail, np.ones(2))
    await stream.device.synchronize()


async def leave_a_scope(stream, fail):
    async with ms.scope():
        stream.submit(fail, np.ones(2))


async def read_a_future(stream, fail):
    futures = [stream.submit_threadsafe(fail, np.ones(2))]
    await eventually(futures[0].done)
    futures.pop().result()


HANDLERS = [
    run,
    await_the_task,
    ask_for_the_result,
    await_a_reader,
    read_what_it_wrote,
    run_an_async_function,
    raise_in_a_deferred_start,
    report_by_callback,
    launch_a_kernel,
    launch_a_kernel_on_the_spot,
    launch_a_kernel_of_unknown_shape,
    synchronize_the_stream,
    synchronize_the_device,
    leave_a_scope,
    read_a_future,
]


def failing(locals_):
    def fail(*args, out=None):
        local = np.ones(2)
        locals_.append(weakref.ref(local))
        raise ValueError

    return fail


async def all_gone(device, locals_):
    """A worker may take a moment to return from the task, and the pool collects when asked."""
    await eventually(lambda: not device.statistics().memory.in_use)
    await eventually(lambda: device.statistics() and not any(ref() is not None for ref in locals_))


@pytest.mark.parametrize("handler", HANDLERS)
@on_each_loop
async def test_a_caught_failure_keeps_nothing(handler, no_collector):
    async with ms.open_device() as device:
        locals_, caught = [], 0
        for stream in (device.stream(), device.queue(concurrency=2)):
            try:
                await handler(stream, failing(locals_))
            except* ValueError:
                caught += 1
        assert caught == len(locals_) == 2
        await all_gone(device, locals_)


@on_each_loop
async def test_a_failure_that_on_error_has_had_keeps_nothing(no_collector):
    told, locals_ = [], []
    async with ms.open_device(on_error=lambda error: told.append(type(error))) as device:
        stream, fail = device.stream(), failing(locals_)
        stream.submit(repr, stream.submit(fail, ms.writes(device.zeros(2))))
        stream.submit(int).add_done_callback(fail)
        stream.submit_threadsafe(fail)
        await eventually(lambda: len(told) == 3)
        await all_gone(device, locals_)
    assert told == [ValueError] * 3


@on_each_loop
async def test_bytes_that_are_written_again_let_go_of_their_failure(no_collector):
    async with ms.open_device() as device:
        stream, x, locals_ = device.stream(), device.zeros(2), []
        with contextlib.suppress(ValueError):
            await stream.run(failing(locals_), ms.writes(x))
        assert locals_[0]() is not None
        stream.upload([1.0, 2.0], out=x)
        await eventually(lambda: locals_[0]() is None)
