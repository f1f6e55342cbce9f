"""Stalls: the loop's own work takes so long that a short timeout goes off before its next round.

A timeout that waits for a pause with a shorter bound is promised never to fire. But whether it is
going to wait for one shows only later. So a run notes each chance for a stall and passes it by, and
another run, which is the same up to that point, may take it.
"""

from collections.abc import Callable

import attrs

from millstream.testing.loops.protocol import BRINK, LAG, Chance
from millstream.testing.run.stage import Stage


@attrs.define(eq=False)
class _Timeout:
    deadline: float
    length: float
    is_set: Callable[[], bool]
    chances: list[Chance] = attrs.field(factory=list)
    exempt: bool = False  # Whether a pause with a shorter bound has ended within it.

    def close_chances(self) -> None:
        while self.chances:
            self.chances.pop().is_open = False


class Stalls:
    """Keeps the short timeouts of one run."""

    def __init__(self, stage: Stage) -> None:
        self.timeouts: list[_Timeout] = []  # Some may be over.
        self.seconds = 0.0  # For how long the loop has stalled, in all.
        self._stage = stage
        # A stall may pass a long timeout on its way only in a run that has no pause with a bound.
        self._has_bounds = False
        self._past_others: list[Chance] = []

    def add(self, deadline: float, is_set: Callable[[], bool]) -> None:
        self.timeouts.append(_Timeout(deadline, deadline - self._stage.seconds, is_set))

    def perhaps_stall(self, describe: Callable[[float], str]) -> float | None:
        """Until when the loop stalls, if a short timeout is set and the schedule says so."""
        if not self._pending() or self.seconds >= LAG:
            return None
        stage, now = self._stage, self._stage.seconds
        ahead = [deadline for deadline in stage.loop.timeouts() if deadline > now]
        first = min(ahead, default=now)
        reach = first + 3 * BRINK  # Any timeout up to here could go off too.
        short = [each for each in self.timeouts if not each.exempt]
        due = [each for each in short if each.deadline <= reach]
        passes_others = sum(deadline <= reach for deadline in ahead) > len(due)
        if not (ahead and short) or (passes_others and self._has_bounds):
            return None
        chance, times = Chance(is_open=True), [now, first]
        for each in due or short:
            each.chances.append(chance)
        if passes_others:
            self._past_others.append(chance)
        # If it ends just short of the timeout, other timers may come on either side of that.
        if first - now > 2 * BRINK and (
            len(ahead) > len(due) or stage.loop.next_deadline() < first
        ):
            times.append(first - BRINK)
        pick = stage.choose(len(times), lambda at: describe(times[at]), rare=True, chance=chance)
        self.seconds += times[pick] - now
        return times[pick] if pick else None

    def note_bound(self) -> None:
        """A pause with a bound begins."""
        self._has_bounds = True
        while self._past_others:
            self._past_others.pop().is_open = False

    def pause_ended(self, bound: float) -> None:
        for each in self._pending():
            if bound < each.length:
                each.exempt = True
                each.close_chances()

    def interrupted(self) -> None:
        """The run has taken a rare turn, such as a cancellation, which may cut off a pause."""
        for each in self._pending():
            each.close_chances()

    def _pending(self) -> list[_Timeout]:
        now = self._stage.seconds
        self.timeouts = [each for each in self.timeouts if each.deadline > now and each.is_set()]
        return self.timeouts
