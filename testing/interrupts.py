"""Ctrl-C, kept out of the middle of the explorer's own work, and never lost.

Python raises `KeyboardInterrupt` wherever the main thread is. That could leave a patch half undone
or a thread without its turn, and a program's clean-up or a finalizer could swallow it.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from millstream.base.contexts import bracket
from millstream.testing.places import is_installed, is_plumbing, package

_SENDERS = frozenset({"kill", "killpg", "pthread_kill", "raise_signal"})
_WAITERS = frozenset({"concurrent", "queue", "threading"})

# Only the main thread sets these two.
_is_hearing = False
_heard: KeyboardInterrupt | None = None
_listeners: list[Callable[[KeyboardInterrupt], object]] = []


@bracket
def deferring_interrupts(listener: Callable[[KeyboardInterrupt], object] = id) -> Iterator[None]:
    """Within this, a first Ctrl-C interrupts only the program's code. The end raises it anyway.

    `listener` is told of it at once, which may be in the middle of anything, or on another thread.
    """
    global _heard, _is_hearing
    is_outermost = not _is_hearing and threading.current_thread() is threading.main_thread()
    if is_outermost:
        _swap(signal.default_int_handler, _hear)
        _is_hearing = True
    _listeners.append(listener)
    if _heard is not None:
        listener(_heard)
    yield
    _listeners.remove(listener)
    if is_outermost:
        _is_hearing = False
        _swap(_hear, signal.default_int_handler)
    if (heard := _heard) is not None:
        _heard = None if is_outermost else heard
        raise heard


def _swap(expected: object, handler: Callable[[int, FrameType | None], object]) -> None:
    """A handler that somebody else has set is left alone."""
    if signal.getsignal(signal.SIGINT) is expected:
        signal.signal(signal.SIGINT, handler)


def _hear(number: int, frame: FrameType | None) -> None:
    global _heard
    is_own = frame is not None and not _SENDERS.isdisjoint(frame.f_code.co_names)
    if _heard is not None or is_own:  # A program may signal itself, to test how it copes.
        raise KeyboardInterrupt
    _heard = heard = KeyboardInterrupt()
    for listener in _listeners.copy():
        listener(heard)
    while frame is not None and _only_waits(frame):
        frame = frame.f_back
    while frame is not None and not is_plumbing(frame):
        if not is_installed(frame.f_code.co_filename):
            raise heard
        frame = frame.f_back


def _only_waits(frame: FrameType) -> bool:
    """Whether it may be in a real wait for its caller, which a deferral would only prolong."""
    stands_for_sleep = package(frame) == "millstream" and frame.f_code.co_name.endswith("sleep")
    return stands_for_sleep or package(frame) in _WAITERS
