"""An asyncio event loop with its clock, and all that comes from outside, in a director's hands.

As on asyncio's own, callbacks run first in, first out, in rounds. Each round begins by taking in
what devices have posted, and then the timers that are due. So the loop has only ever one turn to
offer, and what the director chooses is when other things end.
"""

import asyncio
import contextvars
import functools
import heapq
import itertools
import math
import sys
import threading
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from concurrent.futures import Executor
from typing import Any, NoReturn, TypeVarTuple

import sniffio

from millstream.base.errors import UsageError
from millstream.base.log import logger
from millstream.base.sites import quote
from millstream.streams.loop.asyncio_bridge import AsyncioBridge
from millstream.testing.loops.asyncio_tasks import SerialFuture, SerialTask
from millstream.testing.loops.lockstep import Lockstep
from millstream.testing.loops.protocol import Abandoned, Delay, Director, Loop, Outside, unwind
from millstream.testing.places import calling_line, whereabouts

Ts = TypeVarTuple("Ts")

_SOCKETS = (
    *("add_reader", "add_writer", "connect_accepted_socket", "create_connection"),
    *("create_datagram_endpoint", "create_server", "create_unix_connection", "create_unix_server"),
    *("getaddrinfo", "getnameinfo", "sendfile", "sock_accept", "sock_connect", "sock_recv"),
    *("sock_recv_into", "sock_recvfrom", "sock_recvfrom_into", "sock_sendall", "sock_sendfile"),
    *("sock_sendto", "start_tls"),
)
_NEEDS = {
    **dict.fromkeys(_SOCKETS, "socket"),
    **dict.fromkeys(("connect_read_pipe", "connect_write_pipe"), "pipe"),
    **dict.fromkeys(("subprocess_exec", "subprocess_shell"), "subprocess"),
}
_WITHOUT_A_LOOP = (
    "no running event loop",
    "no current event loop",
    "trio.run received unrecognized yield message",
)
_END_OF_SLEEP = vars(asyncio.futures)["_set_result_unless_cancelled"]
_MOST_OVERDUE = 100
_set_running_loop = asyncio._set_running_loop


class _Handle(asyncio.Handle):
    __slots__ = ()

    _callback: Any
    _run: Callable[[], None]


class _Timer(asyncio.TimerHandle, _Handle):
    __slots__ = ("delay", "sleeper")

    sleeper: Any  # The task, if this ends its sleep.
    delay: Delay | None  # Once it has overrun.


class _Bridge(AsyncioBridge):
    def wake_loop(self) -> None:
        """The waiters resume in turns of their own, so that a schedule decides their order."""
        self._loop.arrive(_Handle(self.answer, (), self._loop_ref(), None))  # type: ignore[arg-type]

    def call_when_closed(self, function: Callable[[], object]) -> Callable[[], None]:
        return lambda: None  # This loop is always wound down.


class _Unreal(asyncio.AbstractEventLoop):
    """The part of a loop's interface that has to do with the world outside."""

    _director: Director

    def _refuse(self, method: str, /, *args: object, **kwargs: object) -> NoReturn:
        error = UsageError(
            f"loop.{method}() needs a real {_NEEDS[method]}, which no schedule could govern.\n"
            f"  {quote(calling_line())}\n"
            "Put a fake in its place that awaits ms.testing.pause(). Call an ASGI app through an "
            "in-process transport, such as httpx's ASGITransport."
        )
        self._director.refuse(error)
        raise error

    def _is_not_there(self, *args: object, **kwargs: object) -> bool:
        return False

    def _is_running_already(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError("This event loop is run by millstream.testing, and is already running.")


for _name in _NEEDS:
    setattr(_Unreal, _name, functools.partialmethod(_Unreal._refuse, _name))
for _name in ("remove_reader", "remove_writer", "add_signal_handler", "remove_signal_handler"):
    setattr(_Unreal, _name, _Unreal._is_not_there)
for _name in ("run_forever", "run_until_complete", "stop", "close"):
    setattr(_Unreal, _name, _Unreal._is_running_already)


class AsyncioLoop(Loop, _Unreal):
    def __init__(self, director: Director) -> None:
        self._director = director
        self._ready: deque[_Handle] = deque()
        self._left = 0  # How many of those belong to the round that has begun.
        self._arrivals: deque[_Handle] = deque()  # For the next round. Any thread appends.
        self._timers: list[tuple[float, int, _Timer]] = []  # A heap.
        self._overdue = 0  # How many timers in a row have been set for a time already reached.
        self._engaged = False  # Whether the director has a turn of ours, or one is being taken.
        self._serials = itertools.count()
        self._numbers = itertools.count(1)
        self._tasks: dict[int, tuple[asyncio.Task[Any], int]] = {}  # By id, with their numbers.
        self._failed: list[weakref.ref[asyncio.Task[Any]]] = []
        self._swept: dict[int, int] = {}  # See `cancel_in_order`.
        self._generators = weakref.WeakKeyDictionary[AsyncGenerator[Any], None]()
        self._bell = threading.Event()
        self._threads = Lockstep(director, self._numbers.__next__, self.rouse)
        self._main: asyncio.Task[None] | None = None
        self._executor: Executor | None = None
        self._factory: Any = None
        self._handler: Any = None
        self._debug = self._closed = False

    # Running.

    def run(self, main: Callable[[], Awaitable[None]]) -> None:
        self._home = threading.get_ident()
        self.bridge = bridge = _Bridge(self)
        bridge.install()
        sniffio.current_async_library_cvar.set(None)  # It may be left from a loop outside.
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(self._generators.setdefault, self._finalize)
        _set_running_loop(self)
        try:
            self._main = self.create_task(main())
            self._run_until_done([self._main])
            self._wind_down()
        except BaseException as error:
            self._closed = True
            for task in self.tasks()[::-1]:
                unwind(task.get_coro())
            if not isinstance(error, Abandoned):
                raise
        finally:
            self._closed = True
            _set_running_loop(None)
            sys.set_asyncgen_hooks(*hooks)
            self._threads.dismiss()

    def _wind_down(self) -> None:
        """As `asyncio.run` does: cancel what is left, close generators, and wait for threads."""
        while self._tasks or self._generators or self._threads.calls:
            if tasks := self.tasks():
                for task in tasks:
                    task.cancel()
                self._run_until_done(tasks)
            elif self._generators:
                self._run_until_done([self.create_task(self.shutdown_asyncgens())])
            else:
                self._run_while(lambda: self._threads.calls)
        for held in self._failed:
            # Its finalizer would tell, but only once nothing holds it.
            if (failed := held()) is not None and failed._log_traceback:
                message = "Task exception was never retrieved"
                error = failed.exception()
                self.call_exception_handler({"message": message, "exception": error})

    def _run_until_done(self, tasks: list[asyncio.Task[Any]]) -> None:
        waiting = [None] * len(tasks)
        for task in tasks:
            task.add_done_callback(lambda _: waiting.pop())
        self._run_while(waiting.__len__)

    def _run_while(self, wanted: Callable[[], object]) -> None:
        director, threads = self._director, self._threads
        while wanted() or self._left:
            threads.settle()
            self._offer()
            if not director.can_go_on():
                if seconds := director.idle(self.next_deadline()):
                    self._bell.wait(seconds)
                    self._bell.clear()
                continue
            _set_running_loop(None)  # A device's functions run now, and a worker has no loop.
            try:
                handle = director.next_task()
            finally:
                _set_running_loop(self)
            if handle is not None:
                self._take(handle)

    def _offer(self) -> None:
        ready = self._ready
        while not self._engaged:
            if not ready:
                self._poll()
                if not ready:
                    return
            if ready[0].cancelled():
                self._pop()
            else:
                self._engaged, self.opens_round = True, not self._left
                self._director.add_task(ready[0])

    def _pop(self) -> None:
        if not self._left:
            self._poll()
            self._left = len(self._ready)
        self._left -= 1
        self._ready.popleft()

    def _poll(self) -> None:
        ready, timers = self._ready, self._timers
        while self._arrivals:
            ready.append(self._arrivals.popleft())
        while timers and timers[0][0] <= self._director.seconds:
            _, serial, timer = heapq.heappop(timers)
            if timer.sleeper is None or not self._director.jitter:
                ready.append(timer)
            elif not timer.cancelled():
                self._oversleep(timer, serial)

    def _oversleep(self, timer: _Timer, serial: int) -> None:
        place, wake = whereabouts(timer.sleeper.get_coro()), functools.partial(self.arrive, timer)
        number, site = self.number(timer.sleeper), place and place[1]
        timer.delay = Delay("sleep", number, wake, "the end of a sleep", site, serial)
        self._director.add_delay(timer.delay)

    def _take(self, handle: _Handle) -> None:
        self._pop()
        task = _task_of(handle)
        try:
            if not handle.cancelled():
                handle._run()
        except (KeyboardInterrupt, SystemExit) as error:
            self._director.stop(error)
        self._engaged = False
        self._swept.clear()
        if task is not None and task.done():
            self._tasks.pop(id(task), None)
            if task._log_traceback:
                self._failed.append(weakref.ref(task))

    def arrive(self, handle: _Handle) -> None:
        """From any thread: have a callback run in the next round."""
        self._arrivals.append(handle)
        if threading.get_ident() == self._home:
            self._offer()
        else:
            self.rouse()

    # For the director.

    def cancel(self) -> None:
        running = asyncio.current_task(self)
        for task in self.tasks() if self._main is None or self._main.done() else [self._main]:
            if task is not running:
                task.cancel()

    def rouse(self) -> None:
        self._bell.set()

    def tasks(self) -> list[asyncio.Task[Any]]:
        for key in [key for key, (task, _) in self._tasks.items() if task.done()]:
            del self._tasks[key]
        return [task for task, _ in self._tasks.values()]

    def number(self, turn: object = None) -> int:
        task = asyncio.current_task(self) if turn is None else _task_of(turn)
        if task is None or task.done():
            return 0
        if id(task) not in self._tasks:
            self._tasks[id(task)] = task, next(self._numbers)
        return self._tasks[id(task)][1]

    def coroutine(self, turn: object) -> Any:
        task = _task_of(turn)
        return None if task is None else task.get_coro()

    def is_users_callback(self, turn: _Handle) -> bool:
        callback = turn._callback
        if callback is None or callback is _END_OF_SLEEP or _task_of(turn) is not None:
            return False
        return not str(getattr(callback, "__module__", "")).startswith("millstream.")

    def has_users_callbacks(self) -> bool:
        return any(map(self.is_users_callback, [*self._ready, *self._arrivals]))

    def next_deadline(self) -> float:
        timers = self._timers
        while timers and timers[0][2].cancelled():
            heapq.heappop(timers)
        return timers[0][0] if timers else math.inf

    def has_timeout(self) -> bool:
        return any(each.sleeper is None and not each.cancelled() for _, _, each in self._timers)

    def outside(self, threads: Collection[threading.Thread]) -> Outside:
        outside = self._threads.outside(threads)
        return "surely" if self._arrivals else outside  # In this order, or one could slip between.

    @staticmethod
    def is_missed_by(error: BaseException) -> bool:
        kinds = RuntimeError, TypeError, DeprecationWarning
        return type(error) in kinds and any(words in str(error) for words in _WITHOUT_A_LOOP)

    # For its tasks.

    def cancel_in_order(self, number: int, cancel: Callable[[], bool]) -> bool:
        """What that schedules goes before what has just been so scheduled for younger tasks."""
        ready, swept = self._ready, self._swept
        place = before = len(ready)
        cancelled = cancel()
        added = [ready.pop() for _ in range(len(ready) - before)]
        while place and swept.get(id(ready[place - 1]), -1) > number:
            place -= 1
        for handle in added:
            swept[id(handle)] = number
            ready.insert(place, handle)
        return cancelled

    # Asyncio's interface.

    def time(self) -> float:
        return self._director.seconds

    def call_soon(
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None
    ) -> asyncio.Handle:
        handle = self._handle(callback, args, context)
        self._ready.append(handle)
        if not self._engaged:
            self._offer()
        return handle

    def call_soon_threadsafe(
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None
    ) -> asyncio.Handle:
        if threading.get_ident() == self._home:
            return self.call_soon(callback, *args, context=context)
        handle = self._handle(callback, args, context)
        if not self._threads.send(functools.partial(self._append, handle)):
            self._arrivals.append(handle)
        self.rouse()
        return handle

    def _handle(self, callback: Any, args: Any, context: contextvars.Context | None) -> _Handle:
        if self._closed:
            raise RuntimeError("Event loop is closed")
        return _Handle(callback, args, self, context)

    def _append(self, handle: _Handle) -> None:
        self._ready.append(handle)
        self._offer()

    def call_later(
        self, delay: float, callback: Callable[[*Ts], object], *args: *Ts, context: object = None
    ) -> asyncio.TimerHandle:
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(
        self, when: float, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None
    ) -> asyncio.TimerHandle:
        now = self.time()
        # A real clock never stands still, and code that rounds may wait for it to pass a hair.
        self._overdue = self._overdue + 1 if when <= now else 0
        due = now + max(1e-9, math.ulp(now)) if self._overdue > _MOST_OVERDUE else when
        timer = _Timer(when, callback, args, self, context)
        timer.sleeper = asyncio.current_task(self) if callback is _END_OF_SLEEP else None
        timer.delay = None
        heapq.heappush(self._timers, (due, next(self._serials), timer))
        return timer

    def _timer_handle_cancelled(self, handle: Any) -> None:
        if handle.delay is not None:
            self._director.withdraw(handle.delay)
        handle.sleeper = handle.delay = None

    def create_future(self) -> asyncio.Future[Any]:
        future = SerialFuture(loop=self)
        future.serial = next(self._serials)
        return future

    def create_task(self, coro: Any, *, name: object = None, **options: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any]
        options = {key: value for key, value in options.items() if value is not None}
        if self._factory is None:
            task = SerialTask(next(self._serials), coro, loop=self, **options)
        else:
            task = self._factory(self, coro, **options)
        if name is not None:
            task.set_name(name)
        self.number(task)
        return task

    def run_in_executor(
        self, executor: Any, func: Callable[[*Ts], Any], *args: *Ts
    ) -> asyncio.Future[Any]:
        future = self.create_future()
        self._threads.call(
            self._executor if executor is None else executor,
            functools.partial(func, *args),
            calling_line(),
            lambda: not future.cancelled(),
            lambda result, error: self.call_soon(_deliver, future, result, error),
        )
        return future

    def set_default_executor(self, executor: Executor) -> None:
        self._executor = executor

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        pass

    async def shutdown_asyncgens(self) -> None:
        generators = list(self._generators)
        self._generators.clear()
        closing = [generator.aclose() for generator in generators]
        for error in await asyncio.gather(*closing, return_exceptions=True):
            if isinstance(error, Exception):
                message = "An async generator failed as it was closed"
                self.call_exception_handler({"message": message, "exception": error})

    def _finalize(self, generator: AsyncGenerator[Any]) -> None:
        if not self._closed:
            self.call_soon_threadsafe(self.create_task, generator.aclose())

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if self._handler is None or self._closed:
            self.default_exception_handler(context)
            return
        try:
            self._handler(self, context)
        except Exception as error:
            self.default_exception_handler({"message": "A handler failed", "exception": error})

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        if self._closed:
            return
        error, future = context.get("exception"), context.get("future")
        # Libraries commonly leave an error in a bare future, for waiters that there may not be.
        if error is None or not (future is None or isinstance(future, asyncio.Task)):
            logger.warning("%s: %r", context.get("message"), error)
        else:
            logger.error("%s", context.get("message"), exc_info=error)

    def get_exception_handler(self) -> Any:
        return self._handler

    def set_exception_handler(self, handler: object) -> None:
        self._handler = handler

    def get_task_factory(self) -> Any:
        return self._factory

    def set_task_factory(self, factory: object) -> None:
        self._factory = factory

    def get_debug(self) -> bool:
        return self._debug

    def set_debug(self, enabled: bool) -> None:
        self._debug = enabled

    def is_running(self) -> bool:
        return not self._closed

    def is_closed(self) -> bool:
        return self._closed


def _task_of(turn: object) -> asyncio.Task[Any] | None:
    """A task's steps and wake-ups are its own methods."""
    owner = getattr(turn._callback, "__self__", None) if isinstance(turn, _Handle) else turn
    return owner if isinstance(owner, asyncio.Task) else None


def _deliver(future: asyncio.Future[Any], result: object, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    elif isinstance(error, StopIteration):  # A future refuses it.
        future.set_exception(RuntimeError(f"A call on a thread raised {error!r}."))
    else:
        future.set_exception(error)
