"""Every name that `millstream` exports."""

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
from millstream.kernels.collectives.communicator import Communicator
from millstream.kernels.decorator import kernel
from millstream.kernels.graphs.graph import Graph, graph
from millstream.kernels.kernel import Kernel
from millstream.kernels.plans import Plan
from millstream.kernels.prepared import Prepared
from millstream.kernels.registry import find_kernel
from millstream.memory.buffer import Buffer, writes
from millstream.memory.spec import Spec
from millstream.scheduler.device import Device
from millstream.scheduler.opening import open_device
from millstream.scheduler.pytorch.waiting import wait_for
from millstream.scheduler.ranks import run_ranks
from millstream.scheduler.statistics import Statistics
from millstream.streams.ambient import cancel_requested, span
from millstream.streams.engine.engine import compiled
from millstream.streams.opaque import opaque
from millstream.streams.queue import Queue
from millstream.streams.scope import scope
from millstream.streams.stream import Stream, current_stream
from millstream.streams.suspending import deferred
from millstream.streams.task import Event, Task
from millstream.tracing.traces import Trace, load_trace, trace

__all__ = [
    "BoundsError",
    "Buffer",
    "ClosedError",
    "CollectiveError",
    "Communicator",
    "DTypeError",
    "DeadlockError",
    "Device",
    "DeviceError",
    "Event",
    "Graph",
    "InvalidStateError",
    "Kernel",
    "KernelError",
    "MillstreamError",
    "OutOfMemoryError",
    "Plan",
    "Prepared",
    "Queue",
    "QueueFullError",
    "RaceError",
    "ShapeError",
    "Spec",
    "Statistics",
    "Stream",
    "Task",
    "TaskCancelled",
    "Trace",
    "TraceError",
    "TraceWarning",
    "UsageError",
    "WorkerDied",
    "cancel_requested",
    "compiled",
    "current_stream",
    "deferred",
    "find_kernel",
    "graph",
    "kernel",
    "load_trace",
    "opaque",
    "open_device",
    "run_ranks",
    "scope",
    "span",
    "trace",
    "wait_for",
    "writes",
]
