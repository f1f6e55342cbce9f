"""The part of a task that runs on the event loop, in an async task of its own."""

import contextvars
from collections.abc import Awaitable, Callable

from millstream.streams.checks.awaits import current_body
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.node import Node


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
        self._node.lane.engine.bridge.post(self._spawn, contextvars.copy_context())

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
            self._cancel = self._node.lane.engine.bridge.spawn(self._body, context, self._on_exit)
        self._spawned = True

    async def _body(self) -> object:
        current_body.set((self._node, self._node.lane.engine.bridge.body()))
        try:
            return self._finish(await self._start())
        finally:
            current_body.set(None)  # The loop's task and its context would hold each other.

    def _on_exit(self, result: object, error: BaseException | None, was_cancelled: bool) -> None:
        node, self._cancel = self._node, None
        if self._discard is not None:
            self._discard()
        node.lane.engine.resolve(
            node, result, Failure.cancellation(node) if was_cancelled else error
        )
