"""Issuing tasks on native streams, and recording fences where they are needed."""

from collections.abc import Sequence
from contextlib import ExitStack

from millstream.scheduler.pytorch.drivers import Accelerator, fault_of
from millstream.scheduler.pytorch.fences import NativeStream
from millstream.scheduler.pytorch.native_streams import NativeStreams
from millstream.scheduler.threads import Threads
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.node import ISSUED, Lane, Node
from millstream.streams.engine.work import PENDING, Kind, Placement

BATCH_NS = 1_000_000


class Issuer(Threads):
    """A worker hands a lane's device tasks to its native stream's own thread, a batch at a time.

    PyTorch keeps a cuBLAS workspace and cuDNN plans for each pair of thread and stream, so only one
    thread may launch on a stream. It is never the loop's: a launch blocks when the device's own
    queue is full.

    Brief tasks in a batch share a fence. Any other has a fence on each side, so that it delays no
    news of what came before it.
    """

    def __init__(self, workers: int, driver: Accelerator, streams: NativeStreams) -> None:
        super().__init__(workers, asynchronous=True)
        self._driver = driver
        self._streams = streams

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self.engine = self._streams.engine = engine

    def run(self, node: Node) -> object:
        native = self._streams.here.native
        if native is not None:
            result = self.engine.call(node)
            if result is PENDING:
                native.drain()
            return result
        if not _uses_device(node):
            return self.engine.call(node)
        with self._streams.ordered(node.lane):
            return self.engine.call(node)

    def issue(self, node: Node) -> Sequence[Lane]:
        if self.engine.debug or not _uses_device(node):
            return self.engine.execute(node)
        with ExitStack() as stack:
            try:
                native = stack.enter_context(self._streams.claimed(node.lane))
            except RuntimeError as error:
                return self._refuse(node, error)
            rest = native.issuer.call(lambda: self._issue_batch(native, node))
        return self.engine.execute(rest) if isinstance(rest, Node) else rest

    def attach_thread(self) -> None:
        self._driver.attach_thread()

    def close(self, wait: bool) -> None:
        super().close(wait)
        self._streams.close(wait=wait)

    def _issue_batch(self, native: NativeStream, first: Node) -> Sequence[Lane] | Node:
        """Returns the lanes that can go on, or else a task that has begun, and is the worker's."""
        engine, lane = self.engine, first.lane
        with ExitStack() as stack:
            try:
                self._streams.clock.calibrate(native.stream)
                stack.enter_context(self._streams.entered(native))
            except RuntimeError as error:
                return self._refuse(first, error)
            until = engine.now() + BATCH_NS
            node: Node | None = first
            while node is not None and _uses_device(node):
                lanes = self._issue_one(native, node)
                if len(lanes) != 1 or lanes[0] is not lane or engine.now() > until:
                    return lanes
                node = engine.begin(lane, first.executor)
        return () if node is None else node

    def _issue_one(self, native: NativeStream, node: Node) -> Sequence[Lane]:
        engine = self.engine
        if node.timed:
            engine.restart_clock(node, engine.now())
        shares_fence = node.placement <= Placement.BRIEF and not node.timed
        try:
            deps = node.waits_for()
            if native.unfenced and (deps or not shares_fence):
                native.fence()
            for dep in deps:
                if not dep.done:
                    native.follow(dep)
            native.add(node, self._driver.record(native.stream) if node.timed else None)
        except Exception as error:
            return self._refuse(node, error)
        # Even work that had to wait for its operands need not hold a worker until it is complete.
        lanes = engine.execute(node, True)
        if node.state is not ISSUED:
            native.remove(node)
        elif not shares_fence or node.kind is Kind.RECORD:
            native.fence()
        return lanes

    def _refuse(self, node: Node, error: Exception) -> Sequence[Lane]:
        """The device has faulted, and so the task is skipped."""
        self.engine.fail_device(node, fault_of(error))
        return self.engine.execute(node)


def _uses_device(node: Node) -> bool:
    """Other work reaches the device only through its allocator, which then waits for each copy."""
    return node.issuable or node.kind in (Kind.KERNEL, Kind.COPY)
