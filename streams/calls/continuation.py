"""The part of a task that runs on the event loop, in an async task of its own."""

import contextvars
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from millstream.streams.checks.awaits import TaskBody
from millstream.streams.engine.core import Node, current_body
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.work import PENDING, Work


class Continuation:
    """Awaits `start()`, and ends the task with `finish` of that. `discard` always follows."""

    def __init__(
        self,
        node: Node,
        start: Callable[[], Awaitable[object]],
        finish: Callable[[object], object],
        discard: Callable[[], object] | None = None,
    ) -> None:
        self._node = node
        self._start = start
        self._finish = finish
        self._discard = discard
        self._cancel: Callable[[], object] | None = None
        self._spawned = False

    def begin(self) -> None:
        """From the task's `run`, on any thread, perhaps twice."""
        self._node.engine.bridge.post(self._spawn, contextvars.copy_context())

    def cancel(self) -> None:
        if self._cancel is not None:
            self._cancel()
            self._cancel = None  # Once is enough: asyncio would interrupt its clean-up again.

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
            return self._finish(await self._start())
        finally:
            current_body.set(None)  # The loop's task and its context would hold each other.

    def _on_exit(self, result: object, error: BaseException | None, was_cancelled: bool) -> None:
        node, self._cancel = self._node, None
        if self._discard is not None:
            self._discard()
        node.engine.resolve(node, result, Failure.cancellation(node) if was_cancelled else error)


class Awaiting(Work):
    """The rest of a task whose plain function has returned a coroutine."""

    def __init__(
        self,
        node: Node,
        coroutine: Coroutine[Any, Any, object],
        finish: Callable[[object], object] | None,
    ) -> None:
        super().__init__(node.label, node.kind, node.placement)
        self._continuation: Continuation | None = Continuation(
            node, lambda: coroutine, finish or (lambda result: result), coroutine.close
        )

    def run(self, node: Node) -> object:
        assert self._continuation is not None
        self._continuation.begin()
        return PENDING

    def interrupt(self, node: Node, abandon: bool) -> bool:
        if self._continuation is not None:
            self._continuation.cancel()
        return True

    def release(self) -> None:
        self._continuation = None
