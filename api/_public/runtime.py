"""The names that any program needs."""

from millstream.base.errors import (
    BoundsError,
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
    TraceWarning,
    UsageError,
    WorkerDied,
)
from millstream.memory.buffer import Buffer, writes
from millstream.memory.spec import Spec
from millstream.scheduler.default import default_device, to_process, to_thread
from millstream.scheduler.device import Device
from millstream.scheduler.executor import Executor
from millstream.scheduler.open import open_device
from millstream.scheduler.statistics import Statistics
from millstream.streams.ambient import cancel_requested, span
from millstream.streams.calls.async_functions import deferred
from millstream.streams.calls.opaque import opaque
from millstream.streams.queue import Queue
from millstream.streams.remote.options import Processes
from millstream.streams.scope import scope
from millstream.streams.stream import Stream, current_stream
from millstream.streams.task import Event, Task

__all__ = [
    "BoundsError",
    "Buffer",
    "ClosedError",
    "CollectiveError",
    "DTypeError",
    "DeadlockError",
    "Device",
    "DeviceError",
    "Event",
    "Executor",
    "InvalidStateError",
    "KernelError",
    "MillstreamError",
    "OutOfMemoryError",
    "Processes",
    "Queue",
    "QueueFullError",
    "RaceError",
    "ShapeError",
    "Spec",
    "Statistics",
    "Stream",
    "Task",
    "TaskCancelled",
    "TraceError",
    "TraceWarning",
    "UsageError",
    "WorkerDied",
    "cancel_requested",
    "current_stream",
    "default_device",
    "deferred",
    "opaque",
    "open_device",
    "scope",
    "span",
    "to_process",
    "to_thread",
    "writes",
]
