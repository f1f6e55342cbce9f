"""Letting a running task share its work with the device's free workers.

The work comes in blocks, which each thread takes one at a time. Nobody waits for anybody: a helper
that comes too late finds nothing left, and the thread that ends last carries the task on.
"""

import threading
from collections.abc import Callable

from millstream.streams.engine.core import Executor, Node
from millstream.streams.engine.work import PENDING, Kind, Placement, Work, marker_label

Job = Callable[[int], object]

# The threads take turns at the GIL between blocks, and more than this would mostly queue for it.
_MOST_THREADS = 8


def most_threads(executor: Executor) -> int:
    """How many may ever work on one task."""
    return 1 if executor.asynchronous else min(executor.width, _MOST_THREADS)


class Helper(Work):
    """A share of a running task's work, for `Engine.assist`."""

    def __init__(self, function: Callable[[], object]) -> None:
        super().__init__(marker_label(Kind.HELPER), Kind.HELPER, Placement.WORKER)
        self._function = function

    def arrive(self) -> None:
        """An executor that runs it later may say so now, as if a thread had begun on it."""

    def run(self, node: Node) -> None:
        self._function()


def share(
    node: Node, blocks: int, job: Job, *, threads: int, then: Callable[[], object] = lambda: None
) -> object:
    """From the task's `run`: call `job(block)` for each block, on up to so many threads.

    Returns None if that is all done. Otherwise returns PENDING, for `run` to return: a helper will
    call `then()`, as the rest of `run`, and end the task with its outcome.
    """
    if threads == 1 or blocks == 1:
        for block in range(blocks):
            job(block)
        return None
    return None if _Crew(node, blocks, job, threads, then).lead() else PENDING


class _Crew:
    """The threads that work on one task. They are all workers, which Ctrl-C never reaches."""

    def __init__(
        self, node: Node, blocks: int, job: Job, threads: int, then: Callable[[], object]
    ) -> None:
        self._node = node
        self._engine = node.engine
        self._blocks = blocks
        self._job = job
        self._then = then
        # An item for each helper that it could use. The leader pops and they append, with no lock.
        self._vacant = [None] * (min(threads, blocks) - 1)
        self._error: BaseException | None = None
        self._lock = threading.Lock()  # For these two.
        self._next = 0
        self._working = 1  # The leader counts from the start. At zero, it stays there.

    def lead(self) -> bool:
        """On the task's own thread, which stays until no block is left to take."""
        self._recruit()
        return self._work(self._take(), self._recruit)

    def join(self) -> int | None:
        """A helper's first block, if it isn't too late for one."""
        with self._lock:
            if not self._working or self._next == self._blocks:
                return None
            self._working += 1
            self._next += 1
            return self._next - 1

    def help(self, block: int) -> None:
        try:
            # It leaves as soon as another task wants its worker or its core.
            if not self._work(block, lambda: self._engine.executor.spare() >= 0):
                self._vacant.append(None)
            elif (result := self._then()) is not PENDING:
                self._engine.resolve(self._node, result)
        except BaseException as error:
            self._engine.resolve(self._node, None, error)

    def _take(self) -> int | None:
        with self._lock:
            if self._next == self._blocks:
                return None
            self._next += 1
            return self._next - 1

    def _work(self, block: int | None, stays: Callable[[], bool]) -> bool:
        """Returns whether this thread is the last to stop, and if so raises the first error."""
        try:
            while block is not None and self._error is None:
                self._job(block)
                block = self._take() if stays() else None
        except BaseException as error:
            if self._error is None:
                self._error = error
        with self._lock:
            self._working -= 1
            if self._working:
                return False
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # Its traceback holds this object.
        return True

    def _recruit(self) -> bool:
        engine = self._engine
        while self._vacant and self._blocks - self._next > 1 and engine.executor.spare() > 0:
            self._vacant.pop()
            engine.assist(self._node, _Hand(self))
        return True


class _Hand(Helper):
    def __init__(self, crew: _Crew) -> None:
        super().__init__(lambda: None)
        self._crew = crew
        self._block: int | None = None

    def arrive(self) -> None:
        if self._block is None:
            self._block = self._crew.join()

    def run(self, node: Node) -> None:
        self.arrive()
        if self._block is not None:
            self._crew.help(self._block)
