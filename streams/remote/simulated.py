"""A queue's worker processes, in the simulator.

They live in this process, and a call is one step. But it is pickled as for a real worker, and each
has its own copy of the main script's globals. Only imported modules are shared.
"""

import asyncio
import contextlib
import functools
import io
import itertools
import os
import pickle
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, Protocol
from unittest import mock

from cloudpickle import cloudpickle

from millstream.base.native import Lock
from millstream.streams.engine.core import Node
from millstream.streams.engine.work import Placement
from millstream.streams.remote import namespace, state
from millstream.streams.remote.calls import open_call, pack_reply
from millstream.streams.remote.channel import Message
from millstream.streams.remote.failures import death, pickling, result_of
from millstream.streams.remote.jobs import Job
from millstream.streams.remote.options import Processes
from millstream.streams.remote.replies import Call, answer
from millstream.streams.remote.requests import Packed, initialize
from millstream.streams.remote.versions import Script

_one_at_a_time = threading.RLock()


class Host(Protocol):
    """The simulator."""

    has_values: bool
    """False if buffers are only shapes, which may be too large to copy."""

    def end_later(self, node: Node, end: Callable[[], None]) -> None: ...
    def kills_worker(self, node: Node, when: str, error: Exception) -> bool:
        """Whether the task's process is to die, which fails the task with `error`."""


class Interpreter:
    """As much of another process's as pickled code can tell from this one's."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = {name: os.fspath(value) for name, value in environment.items()}
        self._state = state.State(ModuleType("__main__"), has_threads=False)
        # cloudpickle finds a class that it has met before by this. With the parent's, it would
        # overwrite the parent's own class with the copy that it loads.
        self._classes = weakref.WeakValueDictionary[str, type]()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with _one_at_a_time, contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(state, "current", self._state))
            stack.enter_context(
                mock.patch.object(cloudpickle, "_DYNAMIC_CLASS_TRACKER_BY_ID", self._classes)
            )
            if self._environment:
                stack.enter_context(mock.patch.dict(os.environ, self._environment))
            stack.callback(sys.modules.update, __main__=sys.modules["__main__"])
            sys.modules["__main__"] = self._state.main
            stack.callback(asyncio._set_running_loop, asyncio._get_running_loop())
            asyncio._set_running_loop(None)
            yield


class _Worker:
    def __init__(self, host: Host, number: int, options: Processes) -> None:
        self.number = number
        self.job: Job | None = None  # From its call, until its task ends.
        self.iterators: set[int] = set()
        self.calls = 0
        self._host = host
        self._script = Script()
        self._interpreter = Interpreter(options.environment(number))
        initialize(options, number, lambda packed, name: result_of(name, *self.call(packed, name)))

    def call(self, packed: Packed, name: str) -> tuple[int, Callable[[], Any]]:
        """The reply's tag, and what loads it."""
        with pickling(name):
            update = self._script.lacks(packed.needs)
            assignments = update.pack() if update.assignments else None
        if assignments is not None:
            result_of(name, *self._answer(functools.partial(self._assign, assignments)))
        self._script.note(update)
        return self._answer(lambda: open_call(self._load(packed.message)))

    def _assign(self, message: Message) -> Call:
        namespace.assign_all(functools.partial(self._load, message))
        return bool, ()

    def _answer(self, load: Callable[[], Call]) -> tuple[int, Callable[[], Any]]:
        with self._interpreter.entered():
            how, reply = answer(load, pack_reply)
        return how, functools.partial(self._load, reply)

    def _load(self, message: Message, unpickler: type[pickle.Unpickler] = pickle.Unpickler) -> Any:
        buffers = [each.raw() for each in message.buffers]
        if self._host.has_values:
            buffers = [memoryview(bytearray(each)) for each in buffers]
            copies = dict(zip(message.buffers, buffers, strict=True))
            message.written = {each: copies[each] for each in message.written}
        return unpickler(io.BytesIO(b"".join(message.chunks)), buffers=buffers).load()


class SimulatedPool:
    """It takes the place of a `Pool`. Its workers start on demand too, but in no time."""

    placement = Placement.WORKER

    def __init__(self, host: Host, size: int, options: Processes) -> None:
        self.options = options
        self.restarts = 0
        self.lock = Lock()
        self._host = host
        self._size = size
        self._workers: dict[int, _Worker] = {}  # The one that was used last is last.

    async def ready(self) -> None:
        while len(self._workers) < self._size:
            self._start()

    def submit(self, job: Job) -> None:
        if job.is_cancelled:
            return
        end = job.finish_without_worker
        try:
            worker = self._choose() if job.worker is None else job.worker
            if isinstance(worker, _Worker) and worker in self._workers.values():
                end = functools.partial(job.finish, self._call(worker, job), None)
        except BaseException as error:
            end = functools.partial(job.finish, None, error)
        self._host.end_later(job.node, functools.partial(self._end, job, end))

    def withdraw(self, job: Job) -> None:
        """A call that has begun is over already, so its worker is kept."""

    def _call(self, worker: _Worker, job: Job) -> object:
        worker.job, job.worker = job, worker
        self._workers[worker.number] = self._workers.pop(worker.number)
        job.begin()
        packed = job.pack()
        self._perhaps_die(worker, job, "before it runs")
        worker.calls += job.counts
        how, load = worker.call(packed, job.label.name)
        self._perhaps_die(worker, job, "once it has run")  # What it did to files, say, stays done.
        try:
            job.write_back()
            return job.result_of(how, load)
        finally:
            if worker.calls >= (self.options.max_tasks or sys.maxsize) and not worker.iterators:
                self._replace(worker)

    def _perhaps_die(self, worker: _Worker, job: Job, when: str) -> None:
        error = death(job.label.name, -signal.SIGKILL)
        if self._host.kills_worker(job.node, when, error):
            self._replace(worker)
            raise error

    def _end(self, job: Job, end: Callable[[], None]) -> None:
        if job.worker is not None and job.worker.job is job:
            job.worker.job = None
        end()

    def _choose(self) -> _Worker:
        """One with an iterator open is the last resort."""
        workers = reversed(self._workers.values())
        idle = [each for each in workers if each.job is None or each.job.is_cancelled]
        if free := [each for each in idle if not each.iterators]:
            return free[0]
        if len(self._workers) == self._size:
            return idle[0]
        try:
            return self._start()
        except Exception:  # A real pool also tries once more.
            return self._start()

    def _start(self) -> _Worker:
        number = next(each for each in itertools.count() if each not in self._workers)
        worker = self._workers[number] = _Worker(self._host, number, self.options)
        return worker

    def _replace(self, worker: _Worker) -> None:
        del self._workers[worker.number]
        self.restarts += 1
        with contextlib.suppress(Exception):  # The next call that needs a worker tries again.
            self._start()
