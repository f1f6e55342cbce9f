"""The part of a task that runs on the event loop, in an async task of its own."""

import contextvars
from collections.abc import Awaitable, Callable

from millstream.streams.checks.awaits import TaskBody
from millstream.streams.engine.core import Node, current_body
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.work import PENDING, Work


class Continuation(Work):
    """Awaits `start()`, and ends the task with `finish` of that. `discard` always follows."""

    def __init__(
        self,
        node: Node,
        start: Callable[[], Awaitable[object]],
        finish: Callable[[object], object] | None,
        discard: Callable[[], object] | None = None,
    ) -> None:
        super().__init__(node.label, node.kind, node.placement)
        self._node = node
        self._earlier = node.work
        self._start = start
        self._finish = finish
        self._discard = discard
        self._cancel: Callable[[], object] | None = None
        self._spawned = False

    def run(self, node: Node) -> object:
        """It takes the place of the task's work. From any thread, perhaps twice."""
        node.hand_over(self)
        if node.timed:
            node.tell().on_loop = True
        node.engine.bridge.post(self._spawn, contextvars.copy_context())
        return PENDING

    def interrupt(self, node: Node, abandon: bool) -> bool:
        if self._cancel is not None:
            self._cancel()
            self._cancel = None  # Once is enough: asyncio would interrupt its clean-up again.
        return True

    def release(self) -> None:
        if self._earlier is not None:
            self._earlier.release()
            self._earlier = None

    def _spawn(self, context: contextvars.Context) -> None:
        if self._spawned:
            return
        if self._node.cancel_requested:
            self._on_exit(None, None, True)
        else:
            self._cancel = self._node.engine.bridge.spawn(self._body, context, self._on_exit)
        self._spawned = True

    async def _body(self) -> object:
        current_body.set(TaskBody(self._node))
        try:
            result = await self._start()
            return result if self._finish is None else self._finish(result)
        finally:
            current_body.set(None)  # The loop's task and its context would hold each other.

    def _on_exit(self, result: object, error: BaseException | None, was_cancelled: bool) -> None:
        node, self._cancel = self._node, None
        if self._discard is not None:
            self._discard()
        node.engine.resolve(node, result, Failure.cancellation(node) if was_cancelled else error)
