"""An accelerator made of threads, in the place of `torch.cuda`.

An op on one of its streams is only queued: its output holds garbage until the stream gets to it,
and pinned memory turns to garbage as soon as it is dropped. So a missing wait gives wrong values,
and a missing fence hangs.
"""

import contextlib
import queue
import threading
import time
import types
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from millstream.scheduler.pytorch import drivers
from support.control import PATIENCE

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Stream:
    device = torch.device("cpu")

    def __init__(self, gpu, priority=0):
        self.gpu, self.priority = gpu, priority
        self._steps = queue.SimpleQueue()
        self._thread = None
        self.news = threading.Event()  # While it is clear, those who sleep on its events sleep on.
        self.news.set()

    def put(self, step):
        self.gpu.check()
        with self.gpu.lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, daemon=True)
                self._thread.start()
        self._steps.put(step)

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
            del step


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._timed, self._blocking = enable_timing, blocking
        self._reached = threading.Event()

    def record(self, stream):
        self._gpu, self._news = stream.gpu, stream.news
        stream.put(self._reach)
        self._gpu.events += 1

    def _reach(self):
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
        return super().__exit__(*exc_info)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.is_view or torch.Tag.inplace_view in op.tags or "empty" in op.__name__:
            return op(*args, **kwargs)
        if not _READS_VALUES.intersection(op.tags):
            with contextlib.suppress(RuntimeError, IndexError):
                return self._queue(op, args, kwargs)
        self._stream.record_event().synchronize()
        return op(*args, **kwargs)

    def _queue(self, op, args, kwargs):
        later_args, later_kwargs = tree_map_only(torch.Tensor, self._gpu.alias, (args, kwargs))
        # A rehearsal on stale values shows the results' shapes, and the errors of a bad call.
        if op._schema.is_mutable:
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
        self._stalls = []
        self._default = self.Stream()

    def __enter__(self):
        driver = drivers.Accelerator(torch.device("cpu"), self)
        driver.pinned = self._pinned
        self._patch = mock.patch.object(drivers, "driver_of", lambda device: driver)
        self._patch.start()
        return self

    def __exit__(self, *exc_info):
        self._patch.stop()
        for stall in self._stalls:
            stall.set()
        for stream in self.streams:
            stream._steps.put(None)

    def stall(self):
        """Queue a long kernel on the current stream. It ends when the returned event is set."""
        self._stalls.append(over := threading.Event())
        self.current_stream().put(over.wait)
        return over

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

    def _pinned(self, nbytes):
        block = torch.empty(nbytes, dtype=torch.uint8)
        lent, kept, address = block.numpy(), block.numpy(), _address(block)
        self.pinned_blocks[address] = block.untyped_storage()

        def reclaim():
            kept.fill(0xEE)
            del self.pinned_blocks[address]

        weakref.finalize(lent, reclaim)
        return torch.from_numpy(lent)

    # What the library uses of `torch.cuda`.

    def Stream(self, device=None, priority=0):
        self.streams.append(stream := Stream(self, priority))
        return stream

    def stream(self, stream):
        return _Queueing(stream)

    def current_stream(self, device=None):
        return getattr(self.here, "stream", self._default)

    def set_device(self, device):
        self.check()

    def get_device_properties(self, device):
        return types.SimpleNamespace(total_memory=8 << 30)
