"""One native stream, and how its completions come back."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, TypeAlias

import attrs

from millstream.base.errors import DeviceError
from millstream.scheduler.backends.pytorch.clock import Clock
from millstream.scheduler.backends.pytorch.drivers import Accelerator, NativeEvent, fault_of
from millstream.scheduler.backends.pytorch.own_thread import Life, OwnThread
from millstream.streams.engine.core import Lane, Node
from millstream.streams.engine.work import ISSUED, NOT_YET

Issued: TypeAlias = dict[Node, NativeEvent | None]
"""Tasks in the order of issue. A traced one has the event that was recorded just before it."""


@attrs.define(eq=False)
class Fence:
    """An event, and all that is complete once it is."""

    nodes: Issued
    actions: list[Callable[[], object]]
    recorded: int
    event: NativeEvent | None = None  # None if the device refused to record one.
    fault: DeviceError | None = None
    passed: threading.Lock = attrs.field(factory=threading.Lock)  # Held until all that is done.

    def wait(self) -> None:
        with self.passed:
            pass

    def check(self) -> None:
        """Wait, and raise if the device has faulted."""
        self.wait()
        if self.fault is not None:
            raise self.fault


class NativeStream:
    """A native stream. One thread issues its tasks, and another sleeps on its oldest fence."""

    def __init__(self, driver: Accelerator, stream: object, clock: Clock, life: Life) -> None:
        self.stream = stream
        self.lanes = weakref.WeakSet[Lane]()  # Those that keep it. Several, if streams run short.
        self.claims = 0  # How many threads have work to put on it.
        self.issuer = OwnThread("millstream-issuer", life)
        self._watcher = OwnThread("millstream-watcher", life)
        self._driver = driver
        self._clock = clock
        # For the rest. Events are recorded under it, so that fences are in the device's order.
        self._lock = threading.Lock()
        self.unfenced: Issued = {}
        self._actions: list[Callable[[], object]] = []
        self._fences: deque[Fence] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.claims or self._fences)

    def add(self, node: Node, start: NativeEvent | None) -> None:
        """The first fence after the engine has called the task issued is to complete it."""
        with self._lock:
            self.unfenced[node] = start

    def remove(self, node: Node) -> None:
        """The task was not issued after all."""
        with self._lock:
            self.unfenced.pop(node, None)

    def then(self, action: Callable[[], object]) -> None:
        """Call `action` when what the stream holds now is complete, before its tasks end."""
        with self._lock:
            self._actions.append(action)

    def follow(self, node: Node) -> None:
        """Order the stream's later work after an issued task."""
        other: Any = node.strand.attached(NativeStream)
        fence = None if other is self else other.fence_after(node)
        if fence is not None:
            if fence.event is not None:
                fence.event.wait(self.stream)
            # The device keeps the order, but the two streams' news could still cross.
            self.then(fence.wait)

    def fence_after(self, node: Node) -> Fence | None:
        """The first fence after an issued task, or None if the task has ended."""
        if node in self.unfenced:
            self.fence()
        with self._lock:
            return next((each for each in reversed(self._fences) if node in each.nodes), None)

    def drain(self) -> None:
        """Block until all that the stream holds is complete, and its tasks have ended."""
        self.fence().check()

    def await_oldest(self) -> None:
        """Block until at least some of what it holds is."""
        with self._lock:
            oldest = self._fences[0] if self._fences else None
        (oldest or self.fence()).check()

    def close(self, *, wait: bool) -> None:
        self.issuer.close(wait=wait)
        self._watcher.close(wait=wait)

    def fence(self) -> Fence:
        with self._lock:
            nodes = {node: start for node, start in self.unfenced.items() if node.state is ISSUED}
            fence = Fence(nodes, self._actions, perf_counter_ns())
            fence.passed.acquire()
            try:
                fence.event = self._driver.record(self.stream)
            except Exception as error:
                fence.fault = fault_of(error)
            self.unfenced = {node: at for node, at in self.unfenced.items() if node not in nodes}
            self._actions = []
            self._fences.append(fence)
            watched = len(self._fences) > 1
        if not watched:
            self._watcher.post(self._watch)
        return fence

    def _watch(self) -> None:
        more = True
        while more:
            fence = self._fences[0]
            try:
                ended = self._await(fence)
            except Exception as error:
                ended, fence.fault = NOT_YET, fence.fault or fault_of(error)
            fence.actions.clear()
            for node in fence.nodes:
                if fence.fault is not None:
                    node.engine.fail(node, node.engine.fail_device(node, fence.fault))
                node.engine.complete(node, ended)
            with self._lock:
                self._fences.popleft()
                more = bool(self._fences)
            fence.passed.release()

    def _await(self, fence: Fence) -> int:
        """Returns when the device reached it."""
        if fence.event is None:
            return NOT_YET
        fence.event.synchronize()
        for action in fence.actions:
            action()
        ended = self._clock.time_of(fence.event, fence.recorded)
        for node, start in fence.nodes.items():
            if start is not None and node.started != NOT_YET:
                started = min(ended, self._clock.time_of(start, node.started))
                node.started = started
        return ended
