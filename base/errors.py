"""The library's own errors."""

import asyncio


class MillstreamError(Exception):
    """The base of every error that millstream itself raises."""


class ShapeError(MillstreamError, ValueError):
    """Shapes or axes don't fit the operation."""


class BoundsError(ShapeError, IndexError):
    """An index or axis is out of range. NumPy's callers expect an `IndexError` here."""


class DTypeError(MillstreamError, TypeError):
    """A dtype or an argument's type doesn't fit the operation."""


class OutOfMemoryError(MillstreamError, MemoryError):
    """The live buffers leave no room under the device's memory limit."""


class ClosedError(MillstreamError, RuntimeError):
    """A freed buffer or a closed device was used."""


class UsageError(MillstreamError, ValueError, RuntimeError):
    """A call was given a bad option, or made from a place where it can't work."""


class DeviceError(MillstreamError, RuntimeError):
    """A device can't be opened, or has suffered a fault."""


class WorkerDied(MillstreamError, RuntimeError):
    """The process that ran a task has crashed or been killed."""


class KernelError(MillstreamError, LookupError):
    """A kernel or a kernel library is missing or broken."""


class QueueFullError(MillstreamError, RuntimeError):
    """The device already holds as many unfinished tasks as it allows."""


class InvalidStateError(MillstreamError, asyncio.InvalidStateError):
    """A result or a time was asked of a task or event that is not done."""


class TaskCancelled(MillstreamError):
    """The task, or one whose output it needed, was cancelled."""


class RaceError(MillstreamError, RuntimeError):
    """Under explicit ordering, two tasks touch the same bytes and nothing orders them."""


class DeadlockError(MillstreamError, RuntimeError):
    """Tasks wait for each other, or for something that will never come."""


class CollectiveError(MillstreamError, RuntimeError):
    """Ranks disagree about a collective, or a peer's part in it failed."""


class TraceError(MillstreamError, ValueError):
    """A file can't be read or written as a trace."""


class TraceWarning(UserWarning):
    """Only a part of a trace file could be read."""
