"""Backpressure: waiting, first come first served, until a stream has room."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import attrs

from millstream.streams.bridge import Bridge, Flag
from millstream.streams.node import Backlog, Node


@attrs.frozen
class Room:
    """What a waiter needs the backlog to be below."""

    tasks: float = math.inf
    nbytes: float = math.inf

    def exists_in(self, backlog: Backlog) -> bool:
        return backlog.tasks < self.tasks and backlog.nbytes < self.nbytes

    def blockers(self, nodes: Sequence[Node], *, in_order: bool) -> list[Node]:
        """Those that have to be over for there to be room. If they run in order, the last one."""
        tasks = (node for node in reversed(nodes) if not node.is_marker)
        if not in_order:
            return [node for node in tasks if self.tasks <= 1 or node.label.nbytes >= self.nbytes]
        left = Backlog()
        for node in tasks:
            left.tasks += 1
            left.nbytes += node.label.nbytes
            if not self.exists_in(left):
                return [node]
        return []


class Throttle:
    """Only the first waiter watches the backlog. The next gets its turn when the first has resumed,
    and so has had the chance to submit, which keeps a crowd from overshooting the limit together.
    """

    def __init__(self, backlog: Backlog, bridge: Bridge) -> None:
        self._backlog = backlog
        self._bridge = bridge
        self._lines: dict[Room | None, OrderedDict[Flag, None]] = {}
        self._watching: dict[Flag, Room] = {}  # Workers take from it.

    async def wait(self, room: Room, *, inside_task: bool) -> None:
        # A waiter with a lower limit may be waiting for this very task, so it can't go in front.
        key = room if inside_task else None
        line = self._lines.setdefault(key, OrderedDict())
        turn = self._bridge.flag()
        line[turn] = None
        try:
            await (self._bridge.checkpoint() if len(line) == 1 else turn.wait())
            while not room.exists_in(self._backlog):
                await self._until_there_is(room)
        finally:
            del line[turn]
            if line:
                next(iter(line)).set()
            else:
                del self._lines[key]

    async def _until_there_is(self, room: Room) -> None:
        flag = self._bridge.flag()
        self._watching[flag] = room
        self._backlog.watcher = self._look
        try:
            self._look()  # The last task may have ended just before there was a watcher.
            await flag.wait()
        finally:
            self._watching.pop(flag, None)
            if not self._watching:
                self._backlog.watcher = None

    def _look(self) -> None:
        """From any thread."""
        for flag, room in self._watching.copy().items():
            if room.exists_in(self._backlog) and self._watching.pop(flag, None) is not None:
                self._bridge.post(flag.set)
