"""The options of a queue's worker processes, checked."""

import concurrent.futures
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, TypeAlias

import attrs

from millstream.base.errors import UsageError
from millstream.base.options import at_least, seconds

Environment: TypeAlias = Mapping[str, str]


def _as_tuple(initargs: Iterable[object]) -> tuple[object, ...]:
    if not isinstance(initargs, tuple | list):
        raise UsageError(f"initargs must be a tuple, as in initargs=({initargs!r},).")
    return tuple(initargs)


@attrs.frozen
class Processes:
    """Worker processes, for the `executor=` of a queue. Each queue that is given it has its own.

    Args:
        initializer: Called as `initializer(*initargs)` in each worker, before it takes any call.
        grace: The seconds that a cancelled call has to return in, for its worker to be kept.
        max_tasks: A worker is replaced after so many calls.
        max_memory: A worker is replaced once it holds so many bytes after a call.
        env: Environment variables to add, or a function from a worker's number to those.
    """

    initializer: Callable[..., object] | None = None
    initargs: tuple[object, ...] = attrs.field(default=(), converter=_as_tuple)
    grace: float = attrs.field(default=0.0, kw_only=True)
    max_tasks: int | None = attrs.field(default=None, kw_only=True)
    max_memory: int | None = attrs.field(default=None, kw_only=True)
    env: Environment | Callable[[int], Environment] | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        initializer = self.initializer
        if initializer is None and self.initargs:
            raise UsageError("initargs= needs an initializer to be passed to.")
        is_plain = callable(initializer) and not inspect.iscoroutinefunction(initializer)
        if not (initializer is None or is_plain):
            raise UsageError(
                f"initializer must be a plain function, not {initializer!r}. How many processes "
                "there are is the queue's concurrency."
            )
        seconds("grace", self.grace)
        if self.max_tasks is not None:
            at_least(1, "max_tasks", self.max_tasks)
        if self.max_memory is not None:
            at_least(1, "max_memory, in bytes,", self.max_memory)
        if not (self.env is None or callable(self.env)):
            _checked(self.env)

    def environment(self, number: int) -> Environment:
        """What `env` adds for the worker of that number."""
        if self.env is None:
            return {}
        return _checked(self.env(number) if callable(self.env) else self.env)


def _checked(env: Environment) -> Environment:
    is_text = isinstance(env, Mapping) and all(isinstance(each, str) for each in env)
    if not (is_text and all(isinstance(each, str | os.PathLike) for each in env.values())):
        raise UsageError(
            f"env must be a mapping of strings to strings, or a function that returns one, not "
            f"{env!r}. For a number, write str(number)."
        )
    return env


Where: TypeAlias = Processes | concurrent.futures.Executor | Literal["process"] | None


def checked_executor(executor: Where) -> Processes | concurrent.futures.Executor | None:
    if isinstance(executor, str) and executor == "process":
        executor = Processes()
    if not (executor is None or isinstance(executor, Processes | concurrent.futures.Executor)):
        raise UsageError(
            f'executor must be "process" or a concurrent.futures.Executor, or else '
            f"ms.Processes(...), not {executor!r}. For Dask, pass client.get_executor()."
        )
    return executor


def check_platform() -> None:
    """Raise if this program can't start worker processes."""
    if os.name != "posix":
        raise UsageError("Worker processes need POSIX. Pass a ProcessPoolExecutor instead.")
    if getattr(sys, "frozen", False):
        raise UsageError(
            "Worker processes need a Python interpreter to start, and a frozen app has none. Pass "
            "a ProcessPoolExecutor instead, and call multiprocessing.freeze_support()."
        )
