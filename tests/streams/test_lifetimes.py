"""What a task was given goes when the task is over, with no help from the garbage collector."""

import contextvars
import gc
import weakref

import pytest

import millstream as ms
from support import checkpoint, eventually, on_each_loop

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
