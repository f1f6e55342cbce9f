"""`ms.Executor`: a queue for programs that have no event loop.

It has a device of its own, whose loop runs on a thread. Its callers submit to the engine directly,
and whichever thread ends a task completes its future, so a function on a thread never involves that
loop.
"""

import asyncio
import atexit
import concurrent.futures
import contextvars
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from millstream.base import threads
from millstream.base.errors import ClosedError, DeadlockError
from millstream.base.native import Lock, later
from millstream.base.options import at_least
from millstream.base.sites import Site, caller
from millstream.scheduler.futures import CallFuture
from millstream.scheduler.open import open_device
from millstream.streams.calls.functions import not_callable
from millstream.streams.checks.blocked_workers import wait_on_worker
from millstream.streams.core import submit_at
from millstream.streams.engine.core import Node, Observer, running
from millstream.streams.remote.options import Where, checked_executor
from millstream.streams.task import Task

P = ParamSpec("P")
T = TypeVar("T")

_services: dict["_Service", None] = {}


class Executor(concurrent.futures.Executor):
    """Runs up to `concurrency` calls at once, on threads or else on `executor`, as a queue does.

    A future can be cancelled until it is done. That drops its call, or stops its process, or else
    turns `ms.cancel_requested()` true on its thread.
    """

    def __init__(self, concurrency: int, *, executor: Where = None) -> None:
        self._concurrency = at_least(1, "concurrency", concurrency)
        self._where = checked_executor(executor)
        self._service: _Service | None = None  # Started by the first submit in each process.
        self._is_shut_down = False
        self._lock = Lock()

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        if not callable(fn):
            raise not_callable(fn)
        service = self._service
        if service is None or service not in _services:
            service = self._lock.call(self._start)
        # As one object, so that the arguments are not searched for tasks and buffers.
        return service.submit(functools.partial(fn, *args, **kwargs), caller())

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down = True
        service = self._lock.call(getattr, self, "_service")
        if service is not None and service in _services:
            service.stop(cancel_futures)
            if wait:
                service.join()

    def _start(self) -> "_Service":
        if self._is_shut_down:
            raise ClosedError(_SHUT_DOWN)
        if self._service not in _services:
            self._service = _Service(self._concurrency, self._where)
            weakref.finalize(self, functools.partial(later, self._service.stop)).atexit = False
        assert self._service is not None
        return self._service


_SHUT_DOWN = "This executor has been shut down, and takes no more calls."


class _Service(Observer):
    """The device, from its opening to its close."""

    def __init__(self, concurrency: int, where: Where) -> None:
        self._pending: dict[Node, tuple[CallFuture, Task[Any]]] = {}
        self._lock = threading.RLock()  # For submitting, and for the end of that.
        self._is_stopping = False
        opened = concurrent.futures.Future[None]()
        self._thread = threading.Thread(
            target=contextvars.Context().run,
            args=(asyncio.run, self._serve(concurrency, where, opened)),
            name="millstream-executor",
            daemon=True,
        )
        threads.start(self._thread)
        opened.result()
        _services[self] = None

    def submit(self, call: Callable[[], object], site: Site) -> CallFuture:
        future = CallFuture()
        future.loop_thread, future.guard = self._engine.home, wait_on_worker
        with self._lock:
            if self._is_stopping:
                raise ClosedError(_SHUT_DOWN)
            task = submit_at(self._queue, call, (), {}, site)
            node = future.node = task.node
            self._pending[node] = future, task
        if node.done:  # Perhaps before it could be found.
            self.ended(node)
        return future

    def ended(self, node: Node) -> None:
        future, task = self._pending.pop(node, (None, None))
        if future is None or task is None:
            return
        if task.failure is not None:
            task.failure.retrieve()  # Even for a cancelled future, since the scope is nobody's.
        future.conclude(task)

    def stop(self, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_stopping = True
        for future, _ in self._pending.copy().values() if cancel_futures else ():
            if not future.running():
                future.cancel()
        self._engine.bridge.post(self._stopped.set)

    def join(self) -> None:
        task = running.get()
        is_inside = task is not None and task.engine is self._engine and not task.done
        if is_inside or self._engine.is_home():
            raise DeadlockError("A call can't wait for its own executor to end. Pass wait=False.")
        self._thread.join()

    async def _serve(
        self, concurrency: int, where: Where, opened: concurrent.futures.Future[None]
    ) -> None:
        try:
            async with open_device() as device:
                self._engine = device.engine
                self._queue = device.queue("executor", concurrency=concurrency, executor=where)
                self._stopped = self._engine.bridge.flag()
                self._engine.takes_any_thread = True
                self._engine.attach(self)
                opened.set_result(None)
                await self._stopped.wait()
                await self._queue.throttle(1)
        except BaseException as error:
            if opened.done():
                raise
            opened.set_exception(error)
        finally:
            _services.pop(self, None)


def _at_exit() -> None:
    """As with the standard executors, the calls that were submitted are all made."""
    for service in list(_services):
        service.stop()
        service.join()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_services.clear)
