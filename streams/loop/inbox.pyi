"""Waking an event loop, and a task in it."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVarTuple, final

_Args = TypeVarTuple("_Args")

class Inbox:
    """Calls that any thread leaves for an event loop to make. A subclass has `wake_loop`."""

    calls: deque[Callable[[], object]]
    draining: bool  # Whether the code that is running was called by `drain`.
    woken: bool  # Whether `wake_loop` has been called since the last `answer`.
    def post(self, function: Callable[[*_Args], object], *args: *_Args) -> None:
        """Call `function` on the loop, in order. Only Ctrl-C can make that happen twice."""

    def drain(self) -> None:
        """Make the calls posted so far."""

    def answer(self) -> None:
        """`drain`, in reply to `wake_loop`."""

    def answer_after(self, function: Callable[[], object], answer: Callable[[], None]) -> None:
        """On the loop: call `function`, and then `answer`, so that its posts need wake no loop."""

    def answer_and_resume(self) -> None:
        """`answer`, from outside any asyncio task, and then resume the tasks that it has woken.

        That spares each of them a trip through the loop's queue, which costs more than a whole
        task.
        """

    def call_as_posted(self, function: Callable[[*_Args], object], *args: *_Args) -> None:
        """Call `function` now, ahead of its turn."""

class EventFile:
    """Owns an eventfd, and closes it without any Python code, in which Ctrl-C would be lost."""

    fd: int
    def __init__(self, fd: int) -> None: ...
    def ring(self) -> None:
        """`os.eventfd_write`, but keeping the GIL, so that a worker goes on with small tasks."""

@final
class AsyncioFlag:
    """A `bridge.Flag` for asyncio."""

    abandoned: bool
    def __init__(self, inbox: Inbox, loop: asyncio.AbstractEventLoop | None) -> None: ...
    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self) -> Awaitable[None]: ...
