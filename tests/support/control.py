"""Gates and background tasks that work under trio and asyncio alike."""

import asyncio
import contextlib
import threading
import time

import trio

import millstream as ms

PATIENCE = 30  # Seconds after which a wait that should be brief fails its test.


async def checkpoint():
    await (trio.lowlevel.checkpoint() if trio.lowlevel.in_trio_task() else asyncio.sleep(0))


async def eventually(condition):
    """Yield to the loop and to the workers until `condition()` holds."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "The condition never came to hold."
        time.sleep(0)
        await checkpoint()


class Hold:
    """Holds a stream, and any buffers passed, until `release()`. It occupies no thread."""

    def __init__(self, stream, *args):
        self._lock = threading.Lock()
        self._done = None
        self._outcome = None
        self.task = stream.submit(ms.deferred(self._start), *args)

    def _start(self, done, *args):
        with self._lock:
            self.args, self._done, outcome = args, done, self._outcome
        if outcome is not None:
            done(**outcome)

    async def started(self):
        await eventually(lambda: self._done is not None)

    def release(self, result=None, *, error=None):
        with self._lock:
            self._outcome, done = {"result": result, "error": error}, self._done
        if done is not None:
            done(result, error=error)


class Blocker:
    """A function that occupies its worker until `release()`."""

    def __init__(self):
        self._entered = threading.Event()
        self._released = threading.Event()
        self.returned = False
        self.was_told = False

    def __call__(self, *args):
        self._entered.set()
        assert self._released.wait(PATIENCE)
        self.was_told = ms.cancel_requested()
        self.returned = True

    async def started(self):
        await eventually(self._entered.is_set)

    def release(self):
        self._released.set()


class Job:
    """An async function running in the background, which `cancel()` cancels the loop's own way."""

    started = finished = False
    result = None

    async def _run(self, function, *args):
        self.started = True
        try:
            self.result = await function(*args)
        finally:
            self.finished = True


@contextlib.asynccontextmanager
async def background(function, *args):
    job = Job()
    if trio.lowlevel.in_trio_task():
        scope = trio.CancelScope()
        job.cancel = scope.cancel

        async def run():
            with scope:
                await job._run(function, *args)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(run)
            await eventually(lambda: job.started)
            yield job
    else:
        async with asyncio.TaskGroup() as group:
            job.cancel = group.create_task(job._run(function, *args)).cancel
            await eventually(lambda: job.started)
            yield job
