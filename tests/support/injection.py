"""Runs code between two of the library's instructions, as a signal handler or a finalizer does.

A test tries a seeded sample of the instructions. With MILLSTREAM_EVERY_INSTRUCTION=1 it tries all.
"""

import asyncio
import dis
import itertools
import os
import random
import signal
import sys
import traceback

import trio

EXHAUSTIVE = bool(os.environ.get("MILLSTREAM_EVERY_INSTRUCTION"))

# The first two do nothing and can't raise, so the compiler may leave them outside of every handler.
# At the last, a task has already been put to sleep. No signal's handler runs at any of them.
_IDLE = {dis.opmap.get(name) for name in ("NOP", "NOT_TAKEN", "YIELD_VALUE")}

NEVER_AWAITED = "ignore:coroutine .* was never awaited:RuntimeWarning"
"""Python's warning, if Ctrl-C comes between the call of an async function and its `await`."""


def instruction_tracer(step, reaches=lambda frame: True):
    """A function for `settrace`, which calls `step(frame)` before each library instruction."""

    def on_event(frame, event, argument):
        if event == "exception" and argument[0] is GeneratorExit:
            frame.f_trace_opcodes = False  # As from any finalizer, Python drops what it raises.
        if event == "opcode" and frame.f_code.co_code[frame.f_lasti] not in _IDLE:
            step(frame)
        return on_event

    def on_call(frame, event, argument):
        if not (frame.f_globals.get("__name__", "").startswith("millstream.") and reaches(frame)):
            return None
        frame.f_trace = on_event  # From Python 3.13 on, the next line has no effect without it.
        frame.f_trace_opcodes = True
        return on_event

    sys._getframe().f_trace_opcodes = True  # Python 3.12 wants to have seen this before `settrace`.
    return on_call


class Injection:
    """Inside `with` it, this thread calls `act` before the instruction with the number `at`."""

    interrupted = False

    def __init__(self, at=None):
        self.at = at
        self.count = 0
        self.where = None  # Set once it has acted.

    def reaches(self, frame):
        """Whether it could come in this call."""
        return True

    def act(self):
        raise NotImplementedError

    def _step(self, frame):
        self.count += 1
        if self.count - 1 == self.at:
            self.where = f"{frame.f_code.co_filename}:{frame.f_lineno} +{frame.f_lasti}"
            self.act()

    def __enter__(self):
        self._usual = sys.gettrace()
        sys.settrace(instruction_tracer(self._step, self.reaches))

    def __exit__(self, kind, error, traceback):
        sys.settrace(self._usual)
        return self.interrupted and isinstance(error, KeyboardInterrupt)


class CtrlC(Injection):
    """The block ends at the interrupt, and the program goes on after it."""

    def reaches(self, frame):
        # Python drops what is raised in a finalizer.
        if frame.f_code.co_name == "__del__":
            return False
        return not (trio.lowlevel.in_trio_run() and trio.lowlevel.currently_ki_protected())

    def act(self):
        self.interrupted = True
        raise KeyboardInterrupt


class RealCtrlC(CtrlC):
    """A signal `at` microseconds into the block. Unlike a tracer, it can land in native code."""

    def __enter__(self):
        self._usual = signal.signal(signal.SIGALRM, self._on_signal)
        signal.setitimer(signal.ITIMER_REAL, self.at / 1e6)

    def _on_signal(self, number, frame):
        stack = [each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame)]
        in_call = any(name.startswith("millstream.") for name in stack) or "support.calls" in stack
        # The locks of a `Hold` or a `Blocker` are not safe from signals, and are not on trial.
        inner = itertools.takewhile(lambda name: not name.startswith("millstream."), stack)
        in_support = __name__ in stack[:2] or "support.control" in inner
        # Nor is asyncio, which loses any task that is interrupted as it schedules its next step.
        callers = itertools.dropwhile(lambda name: name.startswith("asyncio."), stack)
        in_asyncio = stack[0].startswith("asyncio.") and next(callers).endswith(".asyncio_bridge")
        if in_call and not (in_support or in_asyncio) and self.reaches(frame):
            self.where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            self.act()

    def __exit__(self, kind, error, traceback):
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, self._usual)
        return self.interrupted and isinstance(error, KeyboardInterrupt)


def run_on_asyncio(main):
    """As a notebook does: a Ctrl-C that comes in a callback stops the loop, which is run again."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(main())
    try:
        while not task.done():
            try:
                loop.run_until_complete(task)
            except KeyboardInterrupt:
                if sys.gettrace() is not None:  # An injection ends the tracing. This is the user.
                    raise
        return task.result()
    finally:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


RUNNERS = {"trio": trio.run, "asyncio": run_on_asyncio}


async def sweep(trial, kind, samples, seed):
    """Await `trial(kind(at))` for that many of the instructions that it runs."""
    await trial(kind(0))  # Fills the process's caches.
    await trial(census := kind())
    assert census.count, "The call is all native, so only a real signal can reach it."
    points = range(census.count)
    if not EXHAUSTIVE:
        points = random.Random(seed).sample(points, min(samples, census.count))
    acted = 0
    for at in points:
        injection = kind(at)
        try:
            await trial(injection)
        except BaseException as error:
            error.add_note(f"after instruction {at}, at {injection.where}")
            raise
        acted += injection.where is not None
    assert acted
