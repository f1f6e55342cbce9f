"""A device's options, checked."""

import inspect
from collections.abc import Callable
from typing import Literal

import attrs

from millstream.base.errors import UsageError
from millstream.base.options import at_least

MAX_TASKS = 2_000_000


@attrs.frozen(kw_only=True)
class Options:
    """See `open_device`."""

    kind: str
    ordering: Literal["auto", "explicit"]
    memory_limit: int | None
    workers: int | None
    blas_threads: int | Literal["auto"] | None
    max_tasks: int
    on_error: Callable[[BaseException], object] | None
    debug: bool

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.kind, str):
            raise UsageError(f"A device's kind is a string like 'cpu', not {self.kind!r}.")
        if self.ordering not in ("auto", "explicit"):
            raise UsageError(f"ordering must be 'auto' or 'explicit', not {self.ordering!r}.")
        if self.memory_limit is not None:
            at_least(1, "memory_limit, in bytes,", self.memory_limit)
        if self.workers is not None:
            at_least(1, "workers", self.workers)
        if self.blas_threads not in ("auto", None):
            at_least(1, "blas_threads, unless 'auto' or None,", self.blas_threads)
        at_least(1, "max_tasks", self.max_tasks)
        if not (self.on_error is None or callable(self.on_error)):
            raise UsageError(f"on_error must be a function of an exception, not {self.on_error!r}.")
        if inspect.iscoroutinefunction(self.on_error):
            raise UsageError("on_error must be a plain function. It may submit an async one.")
