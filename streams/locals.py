"""State that is set up once on each thread that runs a device's tasks, and torn down there."""

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from millstream.base.log import logger
from millstream.streams.engine.engine import Engine

SetUp: TypeAlias = Callable[[], AbstractContextManager[Any]]


class _Entered(threading.local):
    def __init__(self) -> None:
        self.by_engine: dict[Engine, dict[SetUp, tuple[AbstractContextManager[Any], Any]]] = {}


_here = _Entered()
_engines = weakref.WeakSet[Engine]()  # Those for which any thread has set up state.


def get(engine: Engine, set_up: SetUp) -> Any:
    """What `set_up()` yields, entered on this thread's first call."""
    entered = _here.by_engine.setdefault(engine, {})
    if set_up not in entered:
        _engines.add(engine)
        manager = set_up()
        entered[set_up] = manager, manager.__enter__()
    return entered[set_up][1]


def exist(engine: Engine) -> bool:
    return engine in _engines


def serve(engine: Engine, work: Callable[..., object], *args: object) -> None:
    """A thread's whole life."""
    try:
        work(*args)
    finally:
        tear_down(engine)


def tear_down(engine: Engine) -> None:
    """All of this thread's, latest first."""
    for set_up, (manager, _) in reversed(_here.by_engine.pop(engine, {}).items()):
        try:
            manager.__exit__(None, None, None)
        except Exception:
            logger.exception("The tear-down of %r failed.", set_up)
