"""What each step of a run touches, which decides the orders that an exhaustive search tries.

- The program's code may touch anything of its own rank's. That is a function's body, a callback, or
  a turn that doesn't stay inside one call of millstream's.
- A kernel touches only its operands, and the engine orders those that conflict. But the program can
  reach memory that it has wrapped.
- A task's end matters to code that asks whether it is done.
- When the loop hears of that end matters only if the waiter has company: another async task, a
  callback, a pause or a timer that is near. Alone, it just goes on sooner or later.
- A failure, a cancellation, a thread and the clock commute with nothing.
"""

import collections
from collections.abc import Hashable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import attrs

from millstream.memory.core import Storage
from millstream.streams.engine.core import Node
from millstream.streams.engine.engine import Engine
from millstream.streams.engine.failure import Failure
from millstream.streams.engine.witness import Witness
from millstream.streams.engine.work import Kind, Placement
from millstream.testing.causality import Causality, Footprint
from millstream.testing.loops.protocol import Loop
from millstream.testing.places import await_frames, is_plumbing, package
from millstream.testing.steps import (
    CallbackStep,
    DelayStep,
    DeviceStep,
    Step,
    TaskStep,
    TimerStep,
)

Rank = int | None  # None outside any rank, and everywhere unless ranks are isolated.

# Every step reads the first. The others are written by what needs them in order.
_ANYTHING, _WAKE_UPS, _PROGRAM, _GATES = "anything", "wake-ups", "program", "gates"


class _Position(NamedTuple):
    """Where an async task is suspended."""

    call: FrameType | None  # The call of millstream's that the program's code awaits, if it does.
    is_runtimes: bool  # Whether millstream has spawned it, and it is in none of the program's code.


@attrs.define(eq=False)
class _Taken:
    step: Step
    footprint: Footprint
    rank: Rank
    causes: list["_Taken | None"]
    posted: int  # How many calls were waiting for the loop before it.
    had_company: bool
    is_programs: bool = False
    position: _Position | None = None
    ended: bool = False  # Whether it has ended a task.
    contents: Sequence[int] = ()  # Of wrapped memory before it, if it may run the program's code.

    @property
    def is_loops(self) -> bool:
        return not isinstance(self.step, DeviceStep)


@attrs.define
class _Task:
    name: int  # The same in all runs that are alike up to its submit, as its id is not.
    rank: Rank
    latest: _Taken | None


class Footprints(Witness):
    """Call `begin` just before a step, and `end` once all that follows at once from it is done."""

    def __init__(self, loop: Loop, *, isolated_ranks: bool) -> None:
        self._loop = loop
        self._isolated = isolated_ranks
        self._causality = Causality()
        self._wrapped: dict[Storage, Any] = {}  # Memory that the program can reach, as arrays.
        self._current: _Taken | None = None
        self._by_number: dict[int, _Taken] = {}
        self._by_actor: dict[int, _Taken] = {}
        self._wakers: dict[Rank, _Taken] = {}  # The latest step that ended an awaited task.
        self._tasks: dict[Node, _Task] = {}
        self._ranks: dict[int, Rank] = {}  # Of async tasks, by their actors.
        self._company = False
        self._wary = False  # Whether, from now on, any callback may run the program's code.

    def begin(self, step: Step, number: int) -> None:
        footprint = step.footprint = self._causality.begin()
        footprint.reads.add(_ANYTHING)
        rank, posted = self._ranks.get(step.actor), self._posted()
        taken = _Taken(
            step, footprint, rank, [self._by_actor.get(step.actor)], posted, self._company
        )
        offerer = self._by_number.get(getattr(step, "_since", 0))
        if isinstance(step, DeviceStep):
            self._begin_move(taken, step.subject.node, step.subject.phase)
        elif isinstance(step, TaskStep):
            taken.is_programs = self._loop.is_users_callback(step.subject)
            if step.actor:
                taken.position = _position(self._loop.coroutine(step.subject))
            # Each rank stands for a process with a loop of its own, and waits for no other's turn.
            if rank is not None and offerer and offerer.rank != rank and not self._company:
                offerer = self._wakers.get(rank)
        elif isinstance(step, TimerStep) or (
            isinstance(step, DelayStep) and step.subject.kind == "thread"
        ):
            footprint.writes.add(_ANYTHING)
        taken.causes.append(offerer)
        self._current = self._by_number[number] = self._by_actor[step.actor] = taken
        if taken.is_loops or taken.is_programs:
            taken.contents = self._digest()

    def _begin_move(self, taken: _Taken, node: Node, phase: str) -> None:
        task = self._tasks.get(node)
        if task is not None:
            taken.rank = task.rank
            taken.causes.append(task.latest)
            task.latest = taken
        taken.is_programs = phase == "run" and (node.kind is Kind.FUNCTION or self._wary)
        if node.gates and phase != "run":
            taken.footprint.writes.add((_GATES, taken.rank))
        wrapped = self._wrapped
        writes = node.writes if phase in ("issue", "start", "run") else ()
        if wrapped and any(region.allocation() in wrapped for region in writes):
            taken.footprint.reads |= {(_PROGRAM, None), (_PROGRAM, taken.rank)}

    def end(self, *, timer_is_near: bool, has_delays: bool) -> None:
        taken, self._current = self._current, None
        if taken is None:
            return
        footprint = taken.footprint
        if taken.contents and self._digest()[: len(taken.contents)] != taken.contents:
            footprint.writes.add(_ANYTHING)  # Any kernel might read what the program has written.
        if taken.is_loops:
            crowded = self._count_async_tasks(taken)
            self._company = crowded or has_delays or self._loop.has_users_callbacks()
        self._company = self._company or self._wary
        watched = self._company or taken.had_company or timer_is_near
        self._company = self._company or timer_is_near

        posted = self._posted() > taken.posted
        if posted and taken.ended:
            self._wakers[taken.rank] = taken
        if watched and (taken.is_loops or posted):
            footprint.writes.add(_WAKE_UPS)
        elif taken.is_loops or posted or taken.ended:
            footprint.reads.add(_WAKE_UPS)
        if taken.is_programs or (self._wary and isinstance(taken.step, TaskStep | CallbackStep)):
            footprint.reads.add((_PROGRAM, None))
            footprint.writes.add((_PROGRAM, taken.rank))
        footprint.preempts = not footprint.writes.isdisjoint((_ANYTHING, _WAKE_UPS))
        self._causality.end(footprint, (each.footprint for each in taken.causes if each))
        taken.causes, taken.position = [], None

    def time_passes(self) -> None:
        """Nothing else could happen."""
        self._causality.barrier()
        self._company = True  # Until the next turn shows otherwise: more timers may be near now.

    def saw_everything(self) -> None:
        """The present step depends on how far every task has come."""
        if self._current is not None:
            self._current.footprint.writes.add(_ANYTHING)

    def opened(self, engine: Engine) -> None:
        engine.attach(self)
        if (taken := self._current) is not None:
            taken.is_programs = True
            if self._isolated and taken.rank is None and engine.origin.rank is not None:
                taken.rank = self._ranks[taken.step.actor] = engine.origin.rank

    def be_wary(self) -> None:
        self._wary = True

    def _posted(self) -> int:
        bridge = getattr(self._loop, "bridge", None)
        return 0 if bridge is None else len(bridge.calls)

    def _digest(self) -> list[int]:
        return [hash(array.tobytes()) for array in self._wrapped.values()]

    def _count_async_tasks(self, taken: _Taken) -> bool:
        """Returns whether any rank has more than one. Also finds out whose code a turn has run."""
        loop, counts = self._loop, collections.Counter[Rank]()
        now = _Position(None, True)
        for task in loop.tasks():
            actor, position = -loop.number(task), _position(loop.coroutine(task))
            rank = self._ranks.setdefault(actor, taken.rank)
            counts[rank] += not (self._isolated and position.is_runtimes)
            if actor == taken.step.actor:
                now = position
        if (before := taken.position) is not None:
            in_one_call = before.call is not None and before.call is now.call
            serves_ranks = self._isolated and before.is_runtimes and now.is_runtimes
            taken.is_programs = taken.is_programs or not (in_one_call or serves_ranks)
        return max(counts.values(), default=0) > 1

    # As an observer of each engine.

    def submitted(self, node: Node, earlier: Sequence[Node] | None, after: Sequence[Node]) -> None:
        taken = self._current
        rank = node.track.origin.rank if self._isolated else None
        self._tasks[node] = _Task(len(self._tasks), rank, taken)
        if node.kind is Kind.FUNCTION and node.placement is Placement.LOOP:
            self._wary = True

    def ended(self, node: Node) -> None:
        if (taken := self._current) is not None:
            taken.ended = True
            touched: list[Hashable] = [self._tasks[node].name] if node in self._tasks else []
            taken.footprint.writes.update(touched, [(_GATES, taken.rank)] if node.gates else ())

    def failed(self, failure: Failure, node: Node) -> None:
        self._wary = True  # For `on_error`.
        self.saw_everything()

    def asked(self, node: Node | None) -> None:
        # A marker ends with the last of whatever it waits for, which may be any of those.
        if node is None or node.is_marker:
            self.saw_everything()
        elif self._current is not None:
            self._current.footprint.reads.add(self._tasks[node].name)

    def hooked(self) -> None:
        self._wary = True

    def wrapped(self, storage: Storage, array: object) -> None:
        self._wrapped[storage] = array


def _position(coroutine: object) -> _Position:
    frames = list(await_frames(coroutine))
    own = [depth for depth, frame in enumerate(frames) if not is_plumbing(frame)]
    if not own:
        spawned = frames and frames[0].f_globals["__name__"].startswith("millstream.streams.loop.")
        return _Position(None, bool(spawned))
    below = frames[own[-1] + 1 : own[-1] + 2]
    return _Position(below[0] if below and package(below[0]) == "millstream" else None, False)
