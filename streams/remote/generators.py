"""In a worker: the iterators that `iterate` has open there.

An iterator's thread runs nothing else, since a generator may keep state in it. The first to be
opened has the main thread, and whatever comes while it is open runs on another.
"""

import contextvars
import itertools
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from millstream.streams.remote import state

T = TypeVar("T")


class Unwound(BaseException):
    """Raised in a call that was cancelled, and has outlasted its grace. The worker then exits."""


class _Open(NamedTuple):
    items: Generator[object]
    context: contextvars.Context
    thread: ThreadPoolExecutor | None  # None for the main one.


def call(function: Callable[[], T]) -> T:
    """Any call that is not an iterator's."""
    if not state.current.iterators or (thread := _free_thread()) is None:
        return function()
    try:
        return _run_on(thread, contextvars.copy_context(), function)
    finally:
        thread.shutdown(wait=False)


def initialize(function: Callable[[], object]) -> None:
    """What it returns stays here, and what it sets in its context is for all later calls."""
    state.current.context.run(function)


def start(key: int, make: Callable[[], Iterable[object]]) -> tuple[object, ...]:
    """Open an iterator, and take its first step."""
    opened = _Open(_items_of(make), contextvars.copy_context(), _free_thread())
    state.current.iterators[key] = opened
    return step(key)


def step(key: int) -> tuple[object, ...]:
    """Its next item in a tuple, or else ()."""
    if (found := state.current.iterators.get(key)) is None:
        return ()
    taken: tuple[object, ...] = ()
    try:
        taken = _run_on(found.thread, found.context, lambda: (*itertools.islice(found.items, 1),))
    finally:
        if not taken:
            _forget(key)
    return taken


def close(key: int) -> None:
    if (found := state.current.iterators.get(key)) is not None:
        try:
            _run_on(found.thread, found.context, found.items.close)
        finally:
            _forget(key)


def _items_of(make: Callable[[], Iterable[object]]) -> Generator[object]:
    yield from make()


def _forget(key: int) -> None:
    if (thread := state.current.iterators.pop(key).thread) is not None:
        thread.shutdown(wait=False)


def _free_thread() -> ThreadPoolExecutor | None:
    is_taken = any(each.thread is None for each in state.current.iterators.values())
    return ThreadPoolExecutor(1, "millstream") if is_taken and state.current.has_threads else None


def _run_on(
    thread: ThreadPoolExecutor | None, context: contextvars.Context, function: Callable[[], T]
) -> T:
    if thread is None:
        return context.run(function)
    ident = thread.submit(threading.get_ident).result()
    try:
        return thread.submit(context.run, function).result()
    except Unwound:  # A signal reaches only the main thread.
        import ctypes

        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(Unwound))
        raise
