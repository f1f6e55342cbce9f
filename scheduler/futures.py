"""The futures of an `ms.Executor`."""

import _thread
from concurrent.futures._base import FINISHED, PENDING

from millstream.streams.engine.failure import Failure
from millstream.streams.engine.work import NOT_YET
from millstream.streams.loop.threadsafe import TaskFuture


class _Condition(_thread.RLock):  # type: ignore[misc]
    """What a future asks of a `threading.Condition`, which would be a quarter of a small call."""

    _sleepers: tuple[_thread.LockType, ...] = ()

    def wait(self, timeout: float | None) -> None:
        (bell := _thread.allocate_lock()).acquire()
        self._sleepers += (bell,)
        try:
            self.release()
            bell.acquire(timeout=-1 if timeout is None else max(0, timeout))
        finally:
            self.acquire()
            self._sleepers = tuple(each for each in self._sleepers if each is not bell)

    def notify_all(self) -> None:
        for bell in self._sleepers:
            if bell.locked():
                bell.release()


class CallFuture(TaskFuture):
    def __init__(self) -> None:
        self._condition = _Condition()  # type: ignore[assignment]
        self._state, self._result, self._exception = PENDING, None, None
        self._waiters, self._done_callbacks = [], []  # type: ignore[var-annotated]

    def running(self) -> bool:
        node = self.node
        return node is not None and node.started != NOT_YET and not self.done()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if (node := self.node) is None or timeout is not None:
            return super().exception(timeout)
        error: BaseException | None = node.engine.hand_over(node, super().exception)
        return error

    def cancel(self) -> bool:
        node = self.node
        if self._state == FINISHED or not super().cancel():
            return False
        if node is not None and not node.engine.drop(node, Failure.cancellation(node)):
            node.engine.bridge.post(node.engine.cancel, node)
        # Only this lets `futures.wait` see it. Of two threads that cancel, one takes the node.
        if vars(self).pop("node", None) is not None:
            self.set_running_or_notify_cancel()
        return True
