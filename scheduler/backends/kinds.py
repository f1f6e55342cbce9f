"""The kinds of device, and what each is made of."""

import importlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from millstream.base.contexts import bracket
from millstream.base.errors import DeviceError
from millstream.memory.allocator import Allocator, HostAllocator
from millstream.memory.pool.pool import Pool
from millstream.scheduler.backends.threads import Threads
from millstream.scheduler.options import Options
from millstream.streams.engine.core import Executor


class Backend(NamedTuple):
    executor: Executor
    allocator: Allocator
    kernel_kinds: tuple[str, ...]  # Whose implementations it runs, the most specific first.
    options: Options
    pool: type[Pool] = Pool


def open_backend(options: Options) -> Backend:
    """The "cpu" kind. Each module in `_MODULES` has a function like this."""
    executor = Threads(options.workers, blas_threads=options.blas_threads)
    return Backend(executor, HostAllocator(), ("cpu",), options)


# By the kind's part before any colon. They are imported only when used.
_MODULES = {
    "cpu": __name__,
    "sim": "millstream.scheduler.backends.simulator",
    "torch": "millstream.scheduler.backends.pytorch",
}

_override: ContextVar[Callable[[Options], Backend] | None] = ContextVar("backend", default=None)


@bracket
def overridden(opener: Callable[[Options], Backend]) -> Iterator[None]:
    """Within this, every device that is opened gets its back end from `opener`."""
    token = _override.set(opener)
    yield
    _override.reset(token)


def make_backend(options: Options) -> Backend:
    family = options.kind.partition(":")[0]
    if family not in _MODULES or (family in ("cpu", "sim") and options.kind != family):
        kinds = ", ".join(map(repr, _MODULES))
        raise DeviceError(f"There is no device kind {options.kind!r}. The kinds are {kinds}.")
    opener = _override.get() or importlib.import_module(_MODULES[family]).open_backend
    return opener(options)
