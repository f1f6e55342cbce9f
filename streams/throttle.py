"""Backpressure: waiting, first come first served, until a stream has room."""

import math
from collections import deque

import attrs

from millstream.streams.bridge import Bridge, Flag
from millstream.streams.node import Backlog


@attrs.frozen(eq=False)
class Room:
    """What a waiter needs the backlog to be below."""

    tasks: float = math.inf
    nbytes: float = math.inf

    def exists_in(self, backlog: Backlog) -> bool:
        return backlog.tasks < self.tasks and backlog.nbytes < self.nbytes


class Throttle:
    """Only the first waiter watches the backlog. The next gets its turn when the first has resumed,
    and so has had the chance to submit, which keeps a crowd from overshooting the limit together.
    """

    def __init__(self, backlog: Backlog, bridge: Bridge) -> None:
        self._backlog = backlog
        self._bridge = bridge
        self._turns: deque[Flag] = deque()

    async def wait(self, room: Room) -> None:
        turn = self._bridge.flag()
        self._turns.append(turn)
        try:
            await (self._bridge.checkpoint() if self._turns[0] is turn else turn.wait())
            while not room.exists_in(self._backlog):
                await self._until_there_is(room)
        finally:
            self._turns.remove(turn)
            if self._turns:
                self._turns[0].set()

    async def _until_there_is(self, room: Room) -> None:
        backlog, flag = self._backlog, self._bridge.flag()
        told = False

        def watcher() -> None:
            nonlocal told
            if not told and room.exists_in(backlog):
                told = True
                self._bridge.post(flag.set)

        backlog.watcher = watcher
        try:
            watcher()  # The last task may have ended just before there was a watcher.
            await flag.wait()
        finally:
            backlog.watcher = None
