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
from millstream.tracing.traces import Trace, trace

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
    "Trace",
    "TraceError",
    "UsageError",
    "trace",
]
