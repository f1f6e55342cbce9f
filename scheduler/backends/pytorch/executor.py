"""Issuing tasks on native streams, and recording fences where they are needed."""

from contextlib import ExitStack

from millstream.scheduler.backends.pytorch.drivers import Accelerator, fault_of
from millstream.scheduler.backends.pytorch.fences import NativeStream
from millstream.scheduler.backends.pytorch.native_streams import NativeStreams
from millstream.scheduler.backends.threads import Threads
from millstream.scheduler.options import Options
from millstream.streams.engine.core import Node
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.work import ISSUED, PENDING, Kind, Placement

BATCH_NS = 1_000_000


class Issuer(Threads):
    """A worker hands a lane's device tasks to its native stream's own thread, a batch at a time.

    PyTorch keeps a cuBLAS workspace and cuDNN plans for each pair of thread and stream, so only one
    thread may launch on a stream. It is never the loop's: a launch blocks when the device's own
    queue is full.

    Brief tasks in a batch share a fence. Any other has a fence on each side, so that it delays no
    news of what came before it.
    """

    def __init__(self, options: Options, driver: Accelerator, streams: NativeStreams) -> None:
        super().__init__(options.workers, blas_threads=options.blas_threads, asynchronous=True)
        self._driver = driver
        self._streams = streams

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self._streams.engine = engine

    def run(self, node: Node) -> object:
        native = self._streams.here.native
        if native is not None:
            result = node.call()
            if result is PENDING:
                native.drain()
            return result
        if not _uses_device(node):
            return node.call()
        with self._streams.ordered(node):
            return node.call()

    def issue(self, node: Node) -> Node | None:
        if self.engine.debug or not _uses_device(node):
            return self.engine.execute(node)
        with ExitStack() as stack:
            try:
                native = stack.enter_context(self._streams.claimed(node))
            except RuntimeError as error:
                return self._refuse(node, error)
            following, has_begun = native.issuer.call(lambda: self._issue_batch(native, node))
        return self.engine.execute(following) if following and has_begun else following

    def attach_thread(self) -> None:
        self._driver.attach_thread()

    def close(self, wait: bool) -> None:
        super().close(wait)
        self._streams.close(wait=wait)

    def _issue_batch(self, native: NativeStream, first: Node) -> tuple[Node | None, bool]:
        """Returns a task that can go on, and whether it has begun, and so is the worker's."""
        engine = self.engine
        with ExitStack() as stack:
            try:
                self._streams.clock.calibrate(native.stream)
                stack.enter_context(self._streams.entered(native))
            except RuntimeError as error:
                return self._refuse(first, error), False
            until, node = engine.now() + BATCH_NS, first
            while _uses_device(node):
                following = self._issue_one(native, node)
                if following is None or following.strand is not first.strand:
                    return following, False
                if following.executor is not first.executor or engine.now() > until:
                    return following, False
                if not engine.begin(following):
                    return None, False
                node = following
        return node, True

    def _issue_one(self, native: NativeStream, node: Node) -> Node | None:
        engine = self.engine
        if node.timed:
            node.started = engine.now()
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
        following = engine.execute(node, True)
        if node.state is not ISSUED:
            native.remove(node)
        elif not shares_fence or node.kind is Kind.RECORD:
            native.fence()
        return following

    def _refuse(self, node: Node, error: Exception) -> Node | None:
        """The device has faulted, and so the task is skipped."""
        self.engine.fail_device(node, fault_of(error))
        return self.engine.execute(node)


def _uses_device(node: Node) -> bool:
    """Other work reaches the device only through its allocator, which then waits for each copy."""
    return node.issuable or node.kind in (Kind.KERNEL, Kind.COPY)
