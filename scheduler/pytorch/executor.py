"""Workers that issue tasks on native streams, and record fences where they are needed."""

from collections.abc import Sequence

from millstream.scheduler.pytorch.drivers import Driver
from millstream.scheduler.pytorch.fences import fault_of
from millstream.scheduler.pytorch.native_streams import NativeStreams
from millstream.scheduler.threads import Threads
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.node import ISSUED, Lane, Node
from millstream.streams.engine.work import PENDING, Kind, Placement

BATCH_NS = 1_000_000


class Issuer(Threads):
    """Brief tasks in a row share a fence, for up to a millisecond or until the worker leaves the
    stream. Any other has a fence on each side, so that it delays no news of what came before it.

    The loop's thread never issues: a launch blocks when the device's own queue is full.
    """

    def __init__(self, workers: int, driver: Driver, streams: NativeStreams) -> None:
        super().__init__(workers, asynchronous=True)
        self._driver = driver
        self._streams = streams
        self._here = streams.here

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self.engine = engine

    def run(self, node: Node) -> object:
        native = self._here.native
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
        engine, here = self.engine, self._here
        if engine.debug or not _uses_device(node):
            self._streams.leave()
            return engine.execute(node)
        if node.timed:
            engine.restart_clock(node, engine.now())
        brief = node.placement <= Placement.BRIEF
        try:
            native, deps = here.native, node.waits_for()
            if native is None or here.lane is not node.lane:
                native = self._streams.enter(node.lane)
            if native.unfenced and (deps or node.timed or not brief):
                native.fence()
            for dep in deps:
                if not dep.done:
                    native.follow(dep)
            native.add(node, self._driver.record(native.stream) if node.timed else None)
        except Exception as error:
            self._streams.leave()
            engine.fail_device(node, fault_of(error))
            return engine.execute(node)
        # Even work that had to wait for its operands need not hold a worker until it is complete.
        lanes = engine.execute(node, True)
        if node.state is not ISSUED:
            native.remove(node)
        elif (
            node.timed
            or not brief
            or node.kind is Kind.RECORD
            or engine.now() > native.opened + BATCH_NS
        ):
            native.fence()
        return lanes

    def attach_thread(self) -> None:
        self._driver.attach_thread()

    def leave_lanes(self) -> None:
        self._streams.leave()

    def close(self, wait: bool) -> None:
        super().close(wait)
        self._streams.close(wait=wait)


def _uses_device(node: Node) -> bool:
    """Other work reaches the device only through its allocator, which then waits for each copy."""
    return node.issuable or node.kind in (Kind.KERNEL, Kind.COPY)
