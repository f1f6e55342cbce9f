"""An accelerator made of threads, in the place of `torch.cuda`.

An op on one of its streams is only queued: its output holds garbage until the stream gets to it,
and pinned memory turns to garbage as soon as it is dropped. So a missing wait gives wrong values,
and a missing fence hangs.

As in PyTorch, the process shares a ring of streams, and each thread has its own current stream,
current device and cuBLAS workspaces. What is allocated on a stream is not the host's, so NumPy
can't read it, and a misaligned element is a fault.
"""

import contextlib
import itertools
import queue
import threading
import time
import types
import weakref
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import millstream as ms
from millstream.scheduler.backends.pytorch import drivers
from millstream.streams.engine.work import ISSUED
from support.control import PATIENCE, eventually

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_CLAMPING = (torch.uint16, torch.uint32, torch.uint64)
_RING = 32


class Stream:
    device = torch.device("cpu")

    def __init__(self, gpu, priority=0):
        self.gpu, self.priority = gpu, priority
        self._steps = queue.SimpleQueue()
        self._thread = None
        self._unfinished = 0
        self.stalls = []
        self.news = threading.Event()  # While it is clear, those who sleep on its events sleep on.
        self.news.set()

    def put(self, step):
        self.gpu.check()
        with self.gpu.lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, daemon=True)
                self._thread.start()
            self._unfinished += not isinstance(step, Event)
        self._steps.put(step)

    def query(self):
        self.gpu.check()
        return not self._unfinished

    def record_event(self):
        event = Event(enable_timing=False, blocking=True)
        event.record(self)
        return event

    def _serve(self):
        for step in iter(self._steps.get, None):
            try:
                step()
            except Exception as error:
                self.gpu.fault = error
            with self.gpu.lock:
                self._unfinished -= not isinstance(step, Event)
            del step


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._timed, self._blocking = enable_timing, blocking
        self._reached = threading.Event()

    def record(self, stream):
        self._gpu, self._news = stream.gpu, stream.news
        stream.put(self)
        self._gpu.events += 1

    def __call__(self):
        self._time = time.perf_counter()
        self._reached.set()

    def wait(self, stream):
        stream.put(self._reached.wait)

    def query(self):
        self._gpu.check()
        return self._reached.is_set()

    def synchronize(self):
        assert self._blocking, "A real event would spin here."
        assert self._reached.wait(PATIENCE) and self._news.wait(PATIENCE)
        self._gpu.check()

    def elapsed_time(self, other):
        assert self._timed and other._timed
        return (other._time - self._time) * 1e3


class _Queueing(TorchDispatchMode):
    def __init__(self, stream):
        super().__init__()
        self._stream, self._gpu = stream, stream.gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Which saves importing the compiler.

    def __enter__(self):
        self._outer, self._gpu.here.stream = self._gpu.current_stream(), self._stream
        return super().__enter__()

    def __exit__(self, *exc_info):
        self._gpu.here.stream = self._outer
        self._gpu.strayed |= not getattr(self._gpu.here, "on_device", False)
        return super().__exit__(*exc_info)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if "empty" in op.__name__:
            return self._gpu.allocate(op, args, kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(each.data_ptr() % each.itemsize for each in tensors):
            self._gpu.fault = "misaligned address"
        if "mm" in op.__name__:
            self._gpu.workspaces.add((threading.current_thread(), self._stream))
        if not _READS_VALUES.intersection(op.tags):
            with contextlib.suppress(RuntimeError, IndexError):
                return self._queue(_as_on_a_gpu(op), op._schema.is_mutable, args, kwargs)
        self._gpu.spun |= not all(stall.is_set() for stall in self._stream.stalls)
        self._stream.record_event().synchronize()
        return op(*args, **kwargs)

    def _queue(self, op, mutates, args, kwargs):
        later_args, later_kwargs = tree_map_only(torch.Tensor, self._gpu.alias, (args, kwargs))
        # A rehearsal on stale values shows the results' shapes, and the errors of a bad call.
        if mutates:
            spare_args, spare_kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            op(*spare_args, **spare_kwargs)
            self._stream.put(lambda: op(*later_args, **later_kwargs))
            return kwargs["out"] if "out" in kwargs else args[0]
        results = op(*args, **kwargs)
        sources = {_address(each) for each in tree_leaves(args) if isinstance(each, torch.Tensor)}
        targets = [each.detach() for each in tree_leaves(results)]
        if not sources.intersection(map(_address, targets)):
            for target in targets:
                target.untyped_storage().fill_(1)

            def step():
                values = tree_leaves(op(*later_args, **later_kwargs))
                for target, value in zip(targets, values, strict=True):
                    target.copy_(value)

            self._stream.put(step)
        return results


def _as_on_a_gpu(op):
    """A negative float that is cast to a wide unsigned integer becomes zero."""

    def clamped(tensor, dtype):
        return tensor.clamp_min(0) if dtype in _CLAMPING and tensor.is_floating_point() else tensor

    if op is torch.ops.aten.copy_.default:
        return lambda to, of, *rest: op(to, clamped(of, to.dtype), *rest)
    if op is torch.ops.aten._to_copy.default:
        return lambda tensor, **options: op(clamped(tensor, options.get("dtype")), **options)
    return op


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class FakeGpu:
    """Within `with`, it is the device that "torch:cpu" opens."""

    Event = Event

    def __init__(self):
        self.lock = threading.Lock()
        self.here = threading.local()
        self.fault = None
        self.events = 0
        self.streams = []
        self.pinned_blocks = {}
        self.most_pinned = 0  # In bytes, at one time.
        self.room = 8 << 30  # The largest allocation that it grants.
        self.workspaces = set()  # The pairs of thread and stream that have multiplied matrices.
        self.strayed = False  # Whether a thread has made a context on another GPU.
        self.spun = False  # Whether a thread has read a value from behind a long kernel.
        self._memory = {}  # The sizes of its allocations, by address.
        self._stalls = []
        self._rings = {priority: itertools.cycle(self._ring(priority)) for priority in (0, -1)}
        self.streams.append(default := Stream(self))
        self._default = default

    def __enter__(self):
        driver = drivers.Accelerator(torch.device("cpu"), self)
        driver.pinned = self.pinned
        as_numpy = torch.Tensor.numpy

        def numpy(tensor, **options):
            if self._holds(tensor):
                raise TypeError("can't convert a tensor on the device to numpy")
            return as_numpy(tensor, **options)

        self._patches = contextlib.ExitStack()
        for owner, name, value in [
            (drivers, "driver_of", lambda device: driver),
            (torch.Tensor, "numpy", numpy),
            (torch.Tensor, "is_pinned", lambda tensor: _address(tensor) in self.pinned_blocks),
        ]:
            self._patches.enter_context(mock.patch.object(owner, name, value))
        return self

    def __exit__(self, *exc_info):
        self._patches.close()
        for stall in self._stalls:
            stall.set()
        for stream in self.streams:
            stream._steps.put(None)

    def stall(self, stream=None):
        """Queue a long kernel on the current stream. It ends when the returned event is set."""
        stream = stream or self.current_stream()
        self._stalls.append(over := threading.Event())
        stream.stalls.append(over)
        stream.put(over.wait)
        return over

    def allocate(self, op, args, kwargs):
        self.check()
        if op is torch.ops.aten.empty.memory_format and np.prod(args[0]) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        tensor = op(*args, **kwargs)
        storage = tensor.untyped_storage()
        if storage.nbytes():
            self._memory[storage.data_ptr()] = storage.nbytes()
            weakref.finalize(storage, self._memory.pop, storage.data_ptr(), None)
        return tensor

    def _holds(self, tensor):
        address = tensor.data_ptr()
        return any(0 <= address - start < size for start, size in self._memory.copy().items())

    def _ring(self, priority):
        for _ in range(_RING):
            self.streams.append(stream := Stream(self, priority))
            yield stream

    def check(self):
        if self.fault is not None:
            raise RuntimeError(f"CUDA error: {self.fault}")

    def alias(self, tensor):
        """The same elements, held in a way that doesn't keep pinned memory from being dropped."""
        storage = self.pinned_blocks.get(_address(tensor))
        if storage is None:
            return tensor.detach()
        place = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return tensor.new_empty(0).set_(storage, *place)

    def pinned(self, nbytes):
        kept = np.empty(nbytes, np.uint8)
        lent, address = np.frombuffer(memoryview(kept), np.uint8), kept.ctypes.data
        self.pinned_blocks[address] = torch.from_numpy(kept).untyped_storage()
        held = sum(each.nbytes() for each in self.pinned_blocks.copy().values())
        self.most_pinned = max(self.most_pinned, held)

        def reclaim():
            kept.fill(0xEE)
            del self.pinned_blocks[address]

        weakref.finalize(lent, reclaim)
        return torch.from_numpy(lent)

    # What the library uses of `torch.cuda`.

    def Stream(self, device=None, priority=0):
        with self.lock:
            return next(self._rings[priority])

    def stream(self, stream):
        return _Queueing(stream)

    def current_stream(self, device=None):
        return getattr(self.here, "stream", self._default)

    def set_device(self, device):
        self.check()
        self.here.on_device = True

    @contextlib.contextmanager
    def device(self, device):
        before, self.here.on_device = getattr(self.here, "on_device", False), True
        try:
            yield
        finally:
            self.here.on_device = before

    def get_device_properties(self, device):
        return types.SimpleNamespace(total_memory=8 << 30)


class Long:
    """A kernel that adds one, and stays on the device until `finish()`."""

    def __init__(self, gpu, stream, x):
        self._over = None

        @ms.kernel(device="torch", infer=lambda x: x)
        def long(x, *, out):
            self.native_stream, self._over = gpu.current_stream(), gpu.stall()
            torch.add(x, 1, out=out)

        self.task = stream.submit(long, x)
        self.out = self.task.out

    def finish(self):
        self._over.set()


def issued(task):
    return eventually(lambda: task.node.state >= ISSUED)
