"""How a run comes to hear that its program starts a thread, gives one a call, or waits for one.

These patches are in place only during a run, and change nothing for threads that are not its own.
"""

import dis
import functools
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from types import FrameType
from typing import Any, NamedTuple

from millstream.base.contexts import bracket
from millstream.base.log import logger
from millstream.testing.interrupts import deferring_interrupts
from millstream.testing.loops.asyncio import anyio_workers, blocking
from millstream.testing.loops.asyncio.lockstep import Lockstep
from millstream.testing.loops.asyncio.pools import Pools
from millstream.testing.loops.protocol import Abandoned
from millstream.testing.places import is_plumbing, package
from millstream.testing.takeovers import Diversion, Patch, Takeover

# The threads that these start serve a pool, a process or another loop, and are left to themselves.
_MACHINERY = ("anyio", "concurrent", "millstream", "multiprocessing", "subprocess", "trio")
_STARTING, _LIVING = vars(threading)["_limbo"], vars(threading)["_active"]
_AWAIT, _CACHE = dis.opmap["GET_AWAITABLE"], dis.opmap["CACHE"]


class _Run(NamedTuple):
    lockstep: Lockstep
    pools: Pools
    excepthook: object  # If the program sets another, it sees to its threads' errors itself.


@bracket
def intercepting(loop: object, lockstep: Lockstep, pools: Pools) -> Iterator[None]:
    for worker in filter(anyio_workers.is_worker, threading.enumerate()):
        anyio_workers.attend(worker, _lockstep)
    run = _Run(lockstep, pools, threading.excepthook)
    with deferring_interrupts(lockstep.interrupt), _takeover.by(run, lockstep.has_this_thread):
        lockstep.take_charge()
        yield
        lockstep.dismiss()
        for worker in filter(anyio_workers.is_worker, threading.enumerate()):
            anyio_workers.dismiss(worker, loop)


def let_it_begin(lockstep: Lockstep) -> None:
    """A thread may get to work before the call that set it going has returned.

    That makes no difference if the caller awaits at once, and so adds no choice to a schedule.
    """
    caller: FrameType | None = sys._getframe()
    while caller is not None and package(caller) == "millstream":
        caller = caller.f_back
    following = caller.f_code.co_code[caller.f_lasti + 2 :: 2] if caller else b""
    if lockstep.governs_all and next((op for op in following if op != _CACHE), None) != _AWAIT:
        lockstep.give_way()


def _run() -> _Run | None:
    run = _takeover.owner()
    return run if run is not None and run.lockstep.has_this_thread() else None


def _lockstep() -> Lockstep | None:
    return run.lockstep if (run := _run()) else None


def _wait(is_over: Callable[[], bool], timeout: float | None) -> bool | None:
    return lockstep.wait(is_over, timeout) if (lockstep := _lockstep()) else None


# Each of these stands in for a method, and gets the run and the real method first.


def _start(run: _Run, really: Callable[..., None], thread: threading.Thread) -> None:
    lockstep, caller = run.lockstep, sys._getframe(2)
    if anyio_workers.is_worker(thread):
        anyio_workers.attend(thread, _lockstep)
    is_machinery = package(caller) in _MACHINERY and caller.f_globals["__package__"] != __package__
    if is_machinery or thread.ident is not None or not lockstep.governs_all:
        with lockstep.aside():
            really(thread)
        return
    runner, body = lockstep.new_runner(_target(thread), is_call=False), thread.run

    def run_in_step() -> None:
        del thread.run
        try:
            lockstep.begin(runner)
            body()
        except Abandoned:
            pass
        except Exception as error:
            if runner.doomed:  # Being unwound in the middle of a wait has tripped it up.
                return
            if runner.free or threading.excepthook is not run.excepthook:
                raise
            lockstep.posts.append(
                functools.partial(logger.error, "%s failed", thread.name, exc_info=error)
            )
        finally:
            lockstep.end(runner)

    thread.run = run_in_step  # type: ignore[method-assign]
    with lockstep.aside():
        really(thread)
        lockstep.enlist(runner)
    let_it_begin(lockstep)


def _target(thread: threading.Thread) -> object:
    return getattr(thread, "_target", None) or type(thread)


def _join(
    run: _Run, really: Callable[..., None], thread: threading.Thread, timeout: float | None = None
) -> None:
    if thread is not threading.current_thread():
        is_gone = run.lockstep.wait(functools.partial(_is_gone, thread), timeout)
        if is_gone is not None:
            timeout = None if is_gone else 0
    with run.lockstep.aside():
        really(thread, timeout)


def _is_gone(thread: threading.Thread) -> bool:
    """`is_alive` holds for a moment after a thread has left the list in which we could see it."""
    return thread not in _STARTING and _LIVING.get(thread.ident) is not thread


def _submit(
    run: _Run, really: Callable[..., Future[Any]], pool: Any, fn: Any, /, *args: Any, **kwargs: Any
) -> Future[Any]:
    future = run.pools.submit(pool, really, functools.partial(fn, *args, **kwargs))
    let_it_begin(run.lockstep)
    return future


def _shutdown(
    run: _Run,
    really: Callable[..., None],
    pool: object,
    wait: bool = True,
    *,
    cancel_futures: bool = False,
) -> None:
    run.pools.shutdown(pool, really, wait, cancel_futures)


def _signal(run: _Run, really: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """A thread that this wakes may go on before the one that woke it does."""
    before = None if is_plumbing(sys._getframe(2)) else run.lockstep.count_ready()
    really(*args, **kwargs)
    if before is not None and run.lockstep.count_ready() > before:
        run.lockstep.give_way("what follows a thread's waking of another")


def _patch(owner: type, name: str, stand_in: Callable[..., object]) -> Patch:
    def wrapper_of(real: Callable[..., object]) -> Callable[..., object]:
        def method(*args: object, **kwargs: object) -> object:
            run = _run()
            return real(*args, **kwargs) if run is None else stand_in(run, real, *args, **kwargs)

        return method

    return Patch(owner, name, wrapper_of)


_takeover = Takeover[_Run](
    Diversion(blocking, _wait),
    _patch(threading.Thread, "start", _start),
    _patch(threading.Thread, "join", _join),
    _patch(threading.Event, "set", _signal),
    _patch(queue.Queue, "put", _signal),
    _patch(Future, "set_result", _signal),
    _patch(ThreadPoolExecutor, "submit", _submit),
    _patch(ThreadPoolExecutor, "shutdown", _shutdown),
    _patch(ProcessPoolExecutor, "submit", _submit),
    _patch(ProcessPoolExecutor, "shutdown", _shutdown),
)
