"""Backpressure: waiting, first come first served, until a stream has room."""

import math
from collections import OrderedDict
from typing import NamedTuple

from millstream.streams.engine.core import Lane, Node
from millstream.streams.loop.bridge import Flag


class Room(NamedTuple):
    """What a waiter needs the backlog to be below."""

    tasks: float = math.inf
    nbytes: float = math.inf

    def exists_in(self, lane: Lane) -> bool:
        return lane.tasks < self.tasks and lane.nbytes < self.nbytes

    def blocker(self, lane: Lane) -> Node | None:
        """The last of a stream's tasks that have to be over for there to be room."""
        tasks, nbytes, most = lane.tasks, lane.nbytes, 4
        seen = 0
        while len(nodes := lane.unfinished(most)) > seen:  # As a rule, the first is the one.
            for node in nodes[seen:]:
                if not node.is_marker:
                    tasks, nbytes = tasks - 1, nbytes - node.nbytes
                    if tasks < self.tasks and nbytes < self.nbytes:
                        return node
            seen, most = len(nodes), 4 * most
        return None

    def excludes(self, node: Node) -> bool:
        """Whether there is no room while this task is unfinished, whatever the others do."""
        return self.tasks <= 1 or node.nbytes >= self.nbytes


class Throttle:
    """Only the first waiter watches the backlog. The next gets its turn when the first has resumed,
    and so has had the chance to submit, which keeps a crowd from overshooting the limit together.
    """

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._engine = engine = lane.engine
        self._bridge = engine.bridge
        self._lines: dict[Room | None, OrderedDict[Flag, None]] = {}
        self._watching: dict[Flag, Room] = {}  # Workers take from it.

    async def wait(self, room: Room, *, inside_task: bool) -> None:
        # A waiter with a lower limit may be waiting for this very task, so it can't go in front.
        key = room if inside_task else None
        line = self._lines.setdefault(key, OrderedDict())
        turn = self._bridge.flag()
        try:
            line[turn] = None
            await (self._bridge.checkpoint() if len(line) == 1 else turn.wait())
            while not room.exists_in(self._lane):
                if self._engine.abandoned:
                    self._engine.check_open()
                await self._until_there_is(room)
            self._leave(key, turn)
        except BaseException:
            self._leave(key, turn)
            raise

    def _leave(self, key: Room | None, turn: Flag) -> None:
        """A second call completes one that Ctrl-C has cut short."""
        line = self._lines.get(key)
        if line is not None:
            line.pop(turn, None)
            if line:
                next(iter(line)).set()
            else:
                del self._lines[key]

    async def _until_there_is(self, room: Room) -> None:
        flag = self._bridge.flag()
        self._watching[flag] = room
        try:
            if self._look not in self._lane.watchers:
                self._lane.watchers.append(self._look)
            self._look()  # The last task may have ended just before there was a watcher.
            await flag.wait()
        finally:
            self._watching.pop(flag, None)
            if not self._watching and self._look in self._lane.watchers:
                self._lane.watchers.remove(self._look)

    def _look(self) -> None:
        """From any thread."""
        for flag, room in self._watching.copy().items():
            is_over = room.exists_in(self._lane) or self._engine.abandoned
            if is_over and self._watching.pop(flag, None) is not None:
                self._bridge.post(flag.set)
