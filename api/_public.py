"""Every name that `millstream` exports."""

from millstream.base.errors import (
    ClosedError,
    CollectiveError,
    DeadlockError,
    DeviceError,
    DTypeError,
    InvalidStateError,
    KernelError,
    MillstreamError,
    OutOfMemoryError,
    QueueFullError,
    RaceError,
    ShapeError,
    TaskCancelled,
    TraceError,
    UsageError,
)

__all__ = [
    "ClosedError",
    "CollectiveError",
    "DTypeError",
    "DeadlockError",
    "DeviceError",
    "InvalidStateError",
    "KernelError",
    "MillstreamError",
    "OutOfMemoryError",
    "QueueFullError",
    "RaceError",
    "ShapeError",
    "TaskCancelled",
    "TraceError",
    "UsageError",
]
