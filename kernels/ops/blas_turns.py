"""Has the built-in calls that BLAS spreads over the cores take turns.

Several at once would each start a thread for every core, and take over twice as long. Giving each
fewer threads would change how their sums are rounded.
"""

import functools
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import threadpoolctl  # type: ignore[import-untyped]

from millstream.memory.spec import Spec

THREADED_PRODUCTS = 1 << 20
"""With fewer multiplications than this, a call is over before taking turns could pay."""

_PRODUCTS_PER_SECOND = 2e9  # Several times slower than any core.
_LEAST_PATIENCE = 0.02  # Seconds.
_GLANCE, _GLANCES = 0.0005, 40


class _Turns:
    """The process's. It is only for speed, so a short call doesn't wait out a very long one."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.taken = 0

    def wait(self, patience: float) -> bool:
        """Returns False, without the lock, if one other call has kept it for so many seconds."""
        seen = self.taken
        while not (self._find_free() or self.lock.acquire(timeout=patience)):
            if seen == self.taken:
                return False
            seen = self.taken
        self.taken += 1
        return True

    def _find_free(self) -> bool:
        """Look for a while, before asking to be woken, so that a thread keeps its turn for a run
        of calls. One that is woken for each shares a core with BLAS's threads, which still spin."""
        for _ in range(_GLANCES):
            if self.lock.acquire(blocking=False):
                return True
            time.sleep(_GLANCE)
        return False


_turns = _Turns()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turns.reset)


def products(*specs: Spec | None, axes: int | None = None) -> int:
    """About how many multiplications a product, or a factoring, of arrays takes.

    With `axes`, only that many of the last count: BLAS gets the others one by one.
    """
    sizes = [math.prod(each.shape[-(axes or 0) :]) for each in specs if each is not None]
    return math.isqrt(math.prod([*sizes, sizes[0]][:3]))


def in_turn(run: Callable[..., object], count: int) -> Callable[..., Any]:
    """`run`, which makes `count` multiplications."""
    if count < THREADED_PRODUCTS:
        return run
    patience = max(_LEAST_PATIENCE, count / _PRODUCTS_PER_SECOND)

    def take_turn(*operands: object, **options: object) -> Any:
        if not (_uses_most_cores() and _turns.wait(patience)):
            return run(*operands, **options)
        try:
            return run(*operands, **options)
        finally:
            _turns.lock.release()

    return take_turn


def _uses_most_cores() -> bool:
    libraries, cores = _blas()
    threads = max([each.num_threads or 1 for each in libraries], default=1)
    return threads > 1 and 2 * threads > cores


@functools.cache
def _blas() -> tuple[list[Any], int]:
    try:
        found = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    except Exception:  # An odd library must not fail a product.
        found = []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return found, cores or 1
