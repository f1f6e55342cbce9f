"""Threads that are not in step with a run, such as those from before it.

No schedule governs them. But the clock waits, in real time, for any that the program has stirred.
"""

import concurrent.futures.thread
import platform
import threading
import time
import weakref
from collections.abc import Callable, Collection
from types import CodeType, FrameType
from typing import Literal, TypeAlias

from millstream.base.native import thread_frames
from millstream.testing.loops.asyncio.runners import Signal
from millstream.testing.loops.protocol import PATIENCE, Director
from millstream.testing.places import package

_Stack: TypeAlias = list[tuple[CodeType, int]]

_FUTEX = {"x86_64": b"202", "aarch64": b"98"}.get(platform.machine())  # The system call's number.
_MOMENT = 0.05  # A thread may take this long to go back to sleep, as after a call on a pool.
_POOLS = ("anyio.", "concurrent.", "millstream.testing.")
_WORKERS = vars(concurrent.futures.thread)["_threads_queues"]

_restless = weakref.WeakSet[threading.Thread]()
"""Those that outlasted our patience, and have not been seen asleep since."""


class Outsiders:
    def __init__(self, director: Director, bell: Signal) -> None:
        self._director, self._bell = director, bell
        self._home = threading.current_thread()
        # Where each waits when the program has given it nothing to do.
        self._rests = _stacks(self._threads())

    def wait(
        self,
        in_step: Collection[threading.Thread | None],
        changed: Callable[[], bool],
        is_at_work: Callable[[], bool],
        patience: float,
    ) -> bool:
        """Returns whether anything has `changed` before the clock is to move on.

        The `patience` is for a call that has run loose, for as long as it `is_at_work`.
        """
        began = time.monotonic()
        while True:
            threads = [thread for thread in self._threads() if thread not in in_step]
            stirred = self._stirred(threads)
            at_work = is_at_work()
            waited = time.monotonic() - began
            if changed():  # Asked last, since a thread may leave word just before it rests.
                return True
            if waited > PATIENCE:
                _restless.update(thread for thread in stirred if _state(thread) == "running")
                self._rests.update(_stacks(stirred))
                stirred = []
            if not (stirred or (at_work and waited < patience)):
                return False
            self._director.waited_outside |= at_work or waited > _MOMENT
            self._bell.wait(min(1e-4 + waited / 4, 0.01))

    def _threads(self) -> list[threading.Thread]:
        return [thread for thread in threading.enumerate() if thread is not self._home]

    def _stirred(self, threads: list[threading.Thread]) -> list[threading.Thread]:
        # One that moves while it is looked at may seem to be asleep in two different places.
        before = _stacks(threads)
        states = list(map(_state, threads))
        after = _stacks(threads)
        stirred = []
        for thread, state in zip(threads, states, strict=True):
            if state == "running" or before[thread] != after[thread]:
                stirred += [thread] * (thread not in _restless)
                continue
            _restless.discard(thread)
            is_idle = state == "blocked" or after[thread] in ([], self._rests.get(thread))
            if not (is_idle or thread in _WORKERS or type(thread).__module__.startswith(_POOLS)):
                stirred.append(thread)
        return stirred


def _state(thread: threading.Thread) -> Literal["running", "blocked", "other"]:
    """Only Linux tells. A thread is "blocked" if it waits for another, with no timeout."""
    if thread.ident is None:
        return "running"  # It is being started.
    try:
        number, *arguments = _read(thread, "syscall").split()
        # One that is being woken still shows the call that it slept in, but has this state.
        is_runnable = _read(thread, "stat").rpartition(b") ")[2].startswith(b"R")
    except (OSError, ValueError):
        return "other"
    if is_runnable or number in (b"running", b"-1"):
        return "running"
    return "blocked" if number == _FUTEX and arguments[3] == b"0x0" else "other"


def _read(thread: threading.Thread, name: str) -> bytes:
    with open(f"/proc/self/task/{thread.native_id}/{name}", "rb", buffering=0) as file:
        return file.read(256)


def _stacks(threads: list[threading.Thread]) -> dict[threading.Thread, _Stack]:
    frames = thread_frames() if threads else {}
    frames.pop(threading.get_ident(), None)  # Or this frame and all the others would be a cycle.
    return {thread: _stack(frames.get(thread.ident or 0)) for thread in threads}


def _stack(frame: FrameType | None) -> _Stack:
    stack: _Stack = []
    while frame is not None:
        if package(frame) != "millstream":
            stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return stack
