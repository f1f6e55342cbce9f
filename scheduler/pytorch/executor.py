"""Workers that issue tasks on native streams, and record fences where they are needed."""

from collections.abc import Sequence
from typing import Any

from millstream.scheduler.pytorch.drivers import Driver
from millstream.scheduler.pytorch.fences import fault_of
from millstream.scheduler.pytorch.native_streams import NativeStreams
from millstream.scheduler.threads import Threads
from millstream.streams.core import Core
from millstream.streams.node import Lane, Node
from millstream.streams.work import PENDING, RECORD, Work

BRIEF_BYTES = 1 << 20
"""A built-in op on no more than this takes a GPU about as long as its launch takes the host."""

BATCH_NS = 1_000_000


class Issuer(Threads):
    """Brief tasks in a row share a fence, for up to a millisecond or until the worker leaves the
    stream. Any other has a fence on each side, so that it delays no news of what came before it.

    The loop's thread never issues: a launch blocks when the device's own queue is full.
    """

    asynchronous = True

    def __init__(self, workers: int, driver: Driver, streams: NativeStreams) -> None:
        super().__init__(workers)
        self._driver = driver
        self._streams = streams
        self._here = streams.here

    def start(self, core: Core) -> None:
        super().start(core)
        self._execute = self._complete if core.debug else self._issue

    def run(self, node: Node) -> object:
        work, native = node.work, self._here.native
        assert work is not None
        if native is None:
            return self._run_to_end(node, work)
        # Even work that had to wait for its operands need not hold a worker until it is complete.
        work.native = True
        result = self._core.call(node)
        if result is PENDING:
            work.native = False
            native.drain()
        return result

    def close(self, *, wait: bool) -> None:
        super().close(wait=wait)
        self._streams.close(wait=wait)

    def _issue(self, node: Node) -> Sequence[Lane] | None:
        work, here = node.work, self._here
        assert work is not None
        if not _uses_device(node, work):
            self._streams.leave()
            return self._core.execute(node)
        traced = node.submitted is not None
        brief = work.cheap or (work.inline and node.label.nbytes <= BRIEF_BYTES)
        try:
            native = here.native
            if native is None or here.lane is not node.lane:
                native = self._streams.enter(node.lane)
            if native.unfenced and (node.deps or traced or not brief):
                native.fence()
            for dep in node.deps:
                if not dep.done:
                    native.follow(dep)
            native.add(node, self._driver.record(native.stream) if traced else None)
        except Exception as error:
            self._streams.leave()
            self._core.fail_device(node, fault_of(error))
            return self._complete(node)
        woken = self._core.execute(node)
        if not node.issued:
            native.remove(node)
        elif traced or not brief or node.label is RECORD or self.now() > native.opened + BATCH_NS:
            native.fence()
        return woken

    def _complete(self, node: Node) -> Sequence[Lane] | None:
        assert node.work is not None
        node.work.native = False
        return self._core.execute(node)

    def _run_to_end(self, node: Node, work: Work) -> object:
        if not _uses_device(node, work):
            return self._core.call(node)
        work.native = False
        with self._streams.ordered(node.lane):
            return self._core.call(node)

    def _serve(self, *args: Any) -> None:
        self._driver.attach_thread()
        super()._serve(*args)

    def _drive(self, *args: Any) -> None:
        try:
            super()._drive(*args)
        finally:
            self._streams.leave()


def _uses_device(node: Node, work: Work) -> bool:
    """Other work reaches the device only through its allocator, which then waits for each copy."""
    return work.native or node.label.category in ("kernel", "copy")
