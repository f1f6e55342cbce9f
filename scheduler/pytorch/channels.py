"""Which native stream each lane has, and which one each thread is on."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from millstream.scheduler.pytorch.clock import Clock
from millstream.scheduler.pytorch.drivers import Driver
from millstream.scheduler.pytorch.fences import Channel
from millstream.streams.node import Lane

# PyTorch deals out 32 streams of each priority in rotation, so more would only be the same again.
MOST_STREAMS = 31


class _Here(threading.local):
    lane: Lane | None = None
    channel: Channel | None = None
    context: AbstractContextManager[object]


class Channels:
    def __init__(self, driver: Driver) -> None:
        self.here = _Here()
        self._driver = driver
        self._lock = threading.Lock()
        self._by_urgency: dict[bool, list[Channel]] = {False: [], True: []}
        self.idle_stream = driver.new_stream(urgent=True)  # No task is ever put on it.
        self._clock = Clock(driver, self.idle_stream)
        # Unbounded, so that no stream's news waits for a thread: each stream uses at most one.
        self._watchers = ThreadPoolExecutor(sys.maxsize, "millstream-watcher", driver.attach_thread)

    def enter(self, lane: Lane | None) -> Channel:
        """Put this thread on the lane's stream. With no lane, on one that is idle if it can be."""
        self.leave()
        with self._lock:
            assigned = None if lane is None else lane.native
            channel = assigned if isinstance(assigned, Channel) else self._assign(lane)
            channel.threads += 1
        here = self.here
        here.context = self._driver.using(channel.stream)
        here.context.__enter__()
        here.lane, here.channel = lane, channel
        return channel

    def leave(self) -> None:
        """Take this thread off its stream. No task is left there without a fence to end it."""
        here = self.here
        channel = here.channel
        if channel is None:
            return
        here.lane = here.channel = None
        if channel.unfenced:
            channel.fence()
        with self._lock:
            channel.threads -= 1
        with contextlib.suppress(RuntimeError):  # A fault, which the fences report.
            here.context.__exit__(None, None, None)

    @contextlib.contextmanager
    def ordered(self, lane: Lane | None = None) -> Iterator[Channel]:
        """Stay on this thread's stream. If it is on none, enter one, and drain it at the end."""
        if self.here.channel is not None:
            yield self.here.channel
            return
        with contextlib.ExitStack() as stack:
            stack.callback(self.leave)
            channel = self.enter(lane)
            stack.callback(channel.drain)
            yield channel

    def close(self, *, wait: bool) -> None:
        self._watchers.shutdown(wait=wait)

    def _assign(self, lane: Lane | None) -> Channel:
        urgent = lane is not None and lane.priority < 0
        channels = self._by_urgency[urgent]
        channel = min(channels, key=lambda each: (each.busy, len(each.lanes)), default=None)
        if channel is None or ((channel.busy or channel.lanes) and len(channels) < MOST_STREAMS):
            stream = self._driver.new_stream(urgent=urgent)
            channel = Channel(self._driver, stream, self._clock, self._spawn)
            channels.append(channel)
        if lane is not None:
            lane.native = channel
            # A host read or a queue's task has a lane to itself, and needs a stream only that once.
            if not lane.track.concurrent:
                channel.lanes.add(lane)
        return channel

    def _spawn(self, watch: Callable[[], None]) -> None:
        if not self._driver.is_host:
            with contextlib.suppress(RuntimeError):  # The device or the interpreter has shut down.
                self._watchers.submit(watch)
                return
        watch()
