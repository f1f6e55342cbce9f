"""One wait for one task: all of it but the `await` itself, which a compiled module can't hold."""

from collections.abc import Awaitable
from typing import Any

from millstream.base import native
from millstream.base.errors import UsageError
from millstream.streams.checks.awaits import awaiting, current_body, wait_inside_task
from millstream.streams.checks.races import observe
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.node import Node, fire
from millstream.streams.loop.current import current_bridge
from millstream.streams.tracer import await_begins, await_ends


class Waiter:
    """Await what `begin` returns, then `catch_up`, and `end` whatever happens.

    `takes_outcome` says that the waiter is going to retrieve the task's failure.
    """

    __slots__ = ("_awaited", "_began", "_bridge", "_flag", "_node", "_or_dropped", "_takes_outcome")

    def __init__(self, node: Node, or_dropped: bool, takes_outcome: bool) -> None:
        self._node = node
        self._or_dropped = or_dropped
        self._takes_outcome = takes_outcome
        self._bridge: Any = None
        self._flag: Any = None
        self._began = await_begins(node.lane.engine)
        self._awaited: dict[Node, int] | None = None

    def __call__(self) -> None:
        """As the task's callback."""
        if not self._flag.done():
            self._flag.set_result(None)

    def begin(self, shield: bool = False) -> Awaitable[object] | None:
        node = self._node
        engine: Engine = node.lane.engine
        engine.check_thread()
        bridge = self._bridge = engine.bridge
        if self._takes_outcome and engine.root.awaited is not None:
            self._awaited = engine.root.awaited
            self._awaited[node] = self._awaited.get(node, 0) + 1
        sleep: Awaitable[object] | None
        if node.is_over(self._or_dropped):
            if not engine.is_open:
                bridge = self._bridge = current_bridge()
            sleep = None if shield else bridge.checkpoint()
            return sleep
        if not (shield or engine.stranded or native.value_of(current_body)):
            self._flag = sleep = bridge.one_shot()
            if sleep is not None:
                node.watch(self, self._or_dropped)
                return sleep
        if engine.stranded or not bridge.is_current():
            engine.check_open()
            raise UsageError(f"{node} can be awaited only in the event loop of its device.")
        inner = None if shield else awaiting(node)
        flag = bridge.flag()
        self._flag = flag.set
        node.watch(self._flag, self._or_dropped)
        if inner is not None:
            return wait_inside_task(bridge, flag, inner)
        sleep = bridge.wait_shielded(flag) if shield else flag.wait()
        return sleep

    def end(self) -> None:
        node = self._node
        if node.callbacks:
            node.unwatch(self)
            node.unwatch(self._flag)
        if self._awaited is not None:
            others = self._awaited.pop(node, 1) - 1
            if others:
                self._awaited[node] = others

    def catch_up(self) -> None:
        """Call the callbacks of the task, and of those before it."""
        bridge, node = self._bridge, self._node
        if bridge.inbox:
            bridge.drain()
        if node.callbacks:
            bridge.call_as_posted(fire, node)
        observe(node)
        await_ends(node.lane.engine, self._began)
