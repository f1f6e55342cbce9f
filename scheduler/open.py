"""Opening a device, for a block or until it is closed."""

from collections.abc import Callable, Generator
from types import TracebackType
from typing import Any, Literal

from millstream.base.errors import UsageError
from millstream.scheduler.backends.kinds import make_backend
from millstream.scheduler.device import Device
from millstream.scheduler.options import MAX_TASKS, Options
from millstream.streams.ambient import current_device
from millstream.streams.core import entered
from millstream.streams.loop.current import current_bridge
from millstream.streams.loop.interrupts import uninterrupted


class Opening:
    """What `open_device` returns: use it with `async with`, or await it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._device: Device | None = None
        self.rank: int | None = None

    def make(self) -> Device:
        """Open it, but not as the ambient device."""
        if self._device is not None:
            raise UsageError("Each open_device() call opens one device. Call it again.")
        self._device = Device(make_backend(self._options), current_bridge(), self.rank)
        return self._device

    def _open(self) -> Device:
        device = self.make()
        self._outer = current_device.get()
        current_device.set(device.context)
        # Each launch reads this one, and Python caches a variable only where it has been set.
        entered.set(entered.get())
        return device

    @uninterrupted
    async def __aenter__(self) -> Device:
        return self._open()

    @uninterrupted
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._device is not None
        try:
            await self._device.lifetime.close(error)
        finally:
            current_device.set(self._outer)

    def __await__(self) -> Generator[Any, None, Device]:
        yield from current_bridge().checkpoint().__await__()
        return self._open()


def open_device(
    kind: str = "cpu",
    *,
    ordering: Literal["auto", "explicit"] = "auto",
    memory_limit: int | None = None,
    workers: int | None = None,
    blas_threads: int | Literal["auto"] | None = None,
    max_tasks: int = MAX_TASKS,
    on_error: Callable[[BaseException], object] | None = None,
    debug: bool = False,
) -> Opening:
    """Open a device: `async with ms.open_device() as dev`, or `dev = await ms.open_device()`.

    Args:
        ordering: "auto" orders tasks by their data. "explicit" follows CUDA's rules, and raises
            `RaceError` for a submit that breaks them.
        memory_limit: The pool's size in bytes. By default, 80% of what the process may use.
        workers: The most threads that it starts. By default, as many as `ThreadPoolExecutor` would,
            and as many more as its queues' concurrency adds up to.
        blas_threads: The most threads that a BLAS call may use, in the whole process, while the
            device is open. "auto" divides the cores among the workers while several of them
            compute, so that rounding then depends on the load. None leaves BLAS alone.
        max_tasks: With this many tasks unfinished (two million by default), a submit raises
            `QueueFullError`.
        on_error: Called on the loop with each failure outside any `ms.scope()` that nobody is
            awaiting, which it thereby settles.
        debug: Run each ready task to its end inside `submit`, and raise its error there.
    """
    options = Options(
        kind=kind,
        ordering=ordering,
        memory_limit=memory_limit,
        workers=workers,
        blas_threads=blas_threads,
        max_tasks=max_tasks,
        on_error=on_error,
        debug=debug,
    )
    return Opening(options)
