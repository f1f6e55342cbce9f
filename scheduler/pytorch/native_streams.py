"""Which native stream each lane has, and which one each thread is on."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from millstream.base.contexts import bracket
from millstream.scheduler.pytorch.clock import Clock
from millstream.scheduler.pytorch.drivers import Driver
from millstream.scheduler.pytorch.fences import NativeStream
from millstream.streams.engine.node import Lane

# PyTorch deals out 32 streams of each priority in rotation, so more would only be the same again.
MOST_STREAMS = 31


class _Here(threading.local):
    lane: Lane | None = None
    native: NativeStream | None = None
    context: AbstractContextManager[object]


class NativeStreams:
    def __init__(self, driver: Driver) -> None:
        self.here = _Here()
        self._driver = driver
        self._lock = threading.Lock()
        self._by_urgency: dict[bool, list[NativeStream]] = {False: [], True: []}
        self.idle_stream = driver.new_stream(urgent=True)  # No task is ever put on it.
        self._clock = Clock(driver, self.idle_stream)
        # Unbounded, so that no stream's news waits for a thread: each stream uses at most one.
        self._watchers = ThreadPoolExecutor(sys.maxsize, "millstream-watcher", driver.attach_thread)

    def enter(self, lane: Lane | None) -> NativeStream:
        """Put this thread on the lane's stream. With no lane, on one that is idle if it can be."""
        self.leave()
        with self._lock:
            assigned = None if lane is None else lane.annexed(NativeStream)
            native = assigned if isinstance(assigned, NativeStream) else self._assign(lane)
            native.threads += 1
        here = self.here
        here.context = self._driver.using(native.stream)
        here.context.__enter__()
        here.lane, here.native = lane, native
        return native

    def leave(self) -> None:
        """Take this thread off its stream. No task is left there without a fence to end it."""
        here = self.here
        native = here.native
        if native is None:
            return
        here.lane = here.native = None
        if native.unfenced:
            native.fence()
        with self._lock:
            native.threads -= 1
        with contextlib.suppress(RuntimeError):  # A fault, which the fences report.
            here.context.__exit__(None, None, None)

    @bracket
    def ordered(self, lane: Lane | None = None) -> Iterator[NativeStream]:
        """Stay on this thread's stream. If it is on none, enter one, and drain it at the end."""
        if self.here.native is not None:
            yield self.here.native
            return
        try:
            native = self.enter(lane)
            yield native
            native.drain()
        finally:
            self.leave()

    def close(self, *, wait: bool) -> None:
        self._watchers.shutdown(wait=wait)

    def _assign(self, lane: Lane | None) -> NativeStream:
        urgent = lane is not None and lane.priority < 0
        streams = self._by_urgency[urgent]
        native = min(streams, key=lambda each: (each.busy, len(each.lanes)), default=None)
        if native is None or ((native.busy or native.lanes) and len(streams) < MOST_STREAMS):
            stream = self._driver.new_stream(urgent=urgent)
            native = NativeStream(self._driver, stream, self._clock, self._spawn)
            streams.append(native)
        if lane is not None:
            lane.annex()[NativeStream] = native
            # A host read or a queue's task has a lane to itself, and needs a stream only that once.
            if not lane.track.concurrent:
                native.lanes.add(lane)
        return native

    def _spawn(self, watch: Callable[[], None]) -> None:
        if not self._driver.is_host:
            with contextlib.suppress(RuntimeError):  # The device or the interpreter has shut down.
                self._watchers.submit(watch)
                return
        watch()
