"""Which native stream each lane has, and which one each thread is on."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from millstream.base.contexts import bracket
from millstream.scheduler.backends.pytorch.clock import Clock
from millstream.scheduler.backends.pytorch.drivers import Accelerator
from millstream.scheduler.backends.pytorch.fences import NativeStream
from millstream.streams import locals as worker_locals
from millstream.streams.engine.core import Node
from millstream.streams.engine.engine import Engine

# PyTorch deals out 32 streams of each priority in rotation, so more would only be the same again.
MOST_STREAMS = 31


class _Here(threading.local):
    native: NativeStream | None = None


class NativeStreams:
    engine: Engine  # The executor sets it as the device opens.

    def __init__(self, driver: Accelerator) -> None:
        self.here = _Here()
        self.clock = Clock(driver)
        self._driver = driver
        self._lock = threading.Lock()  # For the rest, and for each stream's `lanes` and `claims`.
        self._by_urgency: dict[bool, list[NativeStream]] = {False: [], True: []}
        self._closed = False

    @bracket
    def claimed(self, node: Node | None) -> Iterator[NativeStream]:
        """The stream of the task's strand. With no task, one that is idle if it can be."""
        with self._lock:
            assigned = None if node is None else node.strand.attached(NativeStream)
            native = assigned if isinstance(assigned, NativeStream) else self._assign(node)
            native.claims += 1
        yield native
        with self._lock:
            native.claims -= 1

    @bracket
    def entered(self, native: NativeStream) -> Iterator[None]:
        """Put this thread on a stream. No task is left there without a fence to end it."""
        context = self._driver.using(native.stream)
        context.__enter__()
        self.here.native = native
        yield
        self.here.native = None
        if native.unfenced:
            native.fence()
        with contextlib.suppress(RuntimeError):  # A fault, which the fences report.
            context.__exit__(None, None, None)

    @bracket
    def ordered(self, node: Node | None = None) -> Iterator[NativeStream]:
        """Stay on this thread's stream. If it is on none, enter one, and drain it at the end."""
        if self.here.native is not None:
            yield self.here.native
            return
        with self.claimed(node) as native, self.entered(native):
            yield native
            native.drain()

    def close(self, *, wait: bool) -> None:
        with self._lock:
            self._closed = True
            streams = [*self._by_urgency[False], *self._by_urgency[True]]
        for native in streams:
            native.close(wait=wait)

    def _assign(self, node: Node | None) -> NativeStream:
        urgent = node is not None and node.priority < 0
        streams = self._by_urgency[urgent]
        native = min(streams, key=lambda each: (each.busy, len(each.lanes)), default=None)
        if native is None or ((native.busy or native.lanes) and len(streams) < MOST_STREAMS):
            stream = self._driver.new_stream(urgent=urgent)
            native = NativeStream(self._driver, stream, self.clock, self._live)
            streams.append(native)
            if self._closed:  # Another device may still copy into this one's memory.
                native.close(wait=False)
        if node is not None:
            node.strand.attach(NativeStream, native)
            # A host read or a queue's task is a strand by itself, and needs a stream only that
            # once.
            if not node.track.concurrent:
                native.lanes.add(node.lane)
        return native

    def _live(self, serve: Callable[[], None]) -> None:
        self._driver.attach_thread()
        worker_locals.serve(self.engine, serve)
