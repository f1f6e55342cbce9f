"""What a task was given goes when the task is over, with no help from the garbage collector."""

import contextvars
import gc
import sysconfig
import weakref

import psutil
import pytest

import millstream as ms
from support import checkpoint, eventually, on_each_loop
from support.settings import LOOPS

request = contextvars.ContextVar("request")


class Thing:
    pass


@pytest.fixture(autouse=True)
def no_collections():
    gc.disable()
    yield
    gc.enable()


@on_each_loop
async def test_a_functions_closure_is_gone_when_its_await_returns():
    def capturing(thing):
        return lambda: type(thing)

    async with ms.open_device() as device:
        for _ in range(300):
            thing = Thing()
            alive, task = weakref.ref(thing), device.default_stream.submit(capturing(thing))
            del thing
            await task
            assert alive() is None


@on_each_loop
async def test_an_async_task_lets_go_of_its_submitters_context():
    async with ms.open_device() as device:
        token = request.set(Thing())
        alive = weakref.ref(request.get())
        await device.default_stream.run(checkpoint)
        request.reset(token)
        del token
        await eventually(lambda: alive() is None)


def fail(thing):
    raise ValueError


async def read_all(block):
    async with block as results:
        async for _ in results:
            pass


async def leave_unawaited(stream, thing):
    async with ms.scope():
        stream.submit(fail, thing)


def synchronize_after(stream, thing):
    stream.submit(fail, thing)
    return stream.synchronize()


async def failing_items(thing):
    yield fail(thing)


FAILING = {
    "run": lambda stream, thing: stream.run(fail, thing),
    "map": lambda stream, thing: read_all(stream.map(fail, [thing])),
    "unordered map": lambda stream, thing: read_all(stream.map(fail, [thing], ordered=False)),
    "items of map": lambda stream, thing: read_all(stream.map(id, map(fail, [thing]))),
    "async items of map": lambda stream, thing: read_all(stream.map(id, failing_items(thing))),
    "iterate": lambda stream, thing: read_all(stream.iterate(fail(each) for each in [thing])),
    "batched": lambda stream, thing: stream.batched(fail, max_size=2)(thing),
    "scope": leave_unawaited,
    "synchronize": synchronize_after,
}


@pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="Without the GIL, CPython frees an error only when the worker that made it next runs.",
)
@pytest.mark.parametrize("name", FAILING)
@on_each_loop
async def test_a_failure_that_has_been_handled_keeps_nothing_alive(name):
    async with ms.open_device() as device:
        alive, handled = weakref.ref(thing := Thing()), False
        try:
            await FAILING[name](device.stream(), thing)
        except* ValueError:
            handled = True
        del thing
        assert handled
        await eventually(lambda: alive() is None)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_device_that_is_kept_after_its_loop_has_ended_holds_no_descriptor(loop):
    kept = []

    async def use():
        async with ms.open_device() as device:
            kept.append(device.queue(concurrency=2))
            await kept[-1].run(abs, 1)

    def descriptors_after(runs):
        for _ in range(runs):
            LOOPS[loop](use)
        gc.collect()
        return psutil.Process().num_fds()

    assert descriptors_after(1) >= descriptors_after(3)
