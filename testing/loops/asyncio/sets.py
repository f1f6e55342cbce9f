"""Sets of tasks and futures, in an order that the schedule decides.

On a real loop that order follows from addresses in memory. So any order is possible, and none
could be replayed. Here the sets that asyncio and anyio make can take every order. Those that the
program makes go by hashes that count up or, if the schedule says so, down.
"""

import asyncio
import contextlib
import functools
import importlib
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, TypeVar

from millstream.testing.loops.asyncio import immutables
from millstream.testing.loops.protocol import Director
from millstream.testing.places import calling_line, cite, is_plumbing, package
from millstream.testing.takeovers import Patch, Takeover

T = TypeVar("T")

_ALL_TASKS = vars(asyncio.tasks).get("_scheduled_tasks", vars(asyncio.tasks).get("_all_tasks"))
_ADD_WEAKLY = weakref.WeakSet.add.__code__
_FIRST_HASH = 2**29 + 3  # In the middle of a small set's table, with room on both sides.
_MOST_PLACES = 8  # That are offered for one member. Beyond that, no search could try every order.


class Sets(asyncio.AbstractEventLoop):
    """The part of a loop that stands in for addresses."""

    tasks: Callable[[], list[asyncio.Task[Any]]]
    number: Callable[[object], int]
    watch: Callable[[asyncio.Future[Any]], None]
    has_this_thread: Callable[[], bool]

    def __init__(self, director: Director) -> None:
        self._director = director
        self._hashes, self._programs_hashes = itertools.count(), itertools.count()
        self._step = 1

    def ordering_sets(self) -> contextlib.AbstractContextManager[None]:
        if self._director.version < 4:
            return contextlib.nullcontext()
        _prepare()
        return _takeover.by(self)

    def next_hash(self, caller: FrameType | None) -> int:
        if caller is None or not _is_for_the_program(caller):
            return next(self._hashes)
        serial = next(self._programs_hashes)
        if serial == 1 and self.vary(2, lambda _: "the program's sets of tasks run backwards"):
            self._step = -1
        return _FIRST_HASH + serial * self._step

    def vary(self, count: int, describe: Callable[[int], str]) -> int:
        if not self.has_this_thread():
            return 0
        return self._director.choose(count, describe, rare=count > 4)

    def shuffle_in(self, order: list[T], newcomers: Iterable[T]) -> list[T]:
        def describe(places: int) -> str:
            return f"a member of a set comes before {places} older  {cite(calling_line())}"

        for each in newcomers:
            places = self.vary(min(len(order) + 1, _MOST_PLACES), describe)
            order.insert(len(order) - places, each)
        return order


def _is_for_the_program(caller: FrameType) -> bool:
    """Whether the program may get to go through the set that it is filling."""
    if caller.f_code.co_qualname.startswith("all_tasks"):
        return True
    return not (is_plumbing(caller) or package(caller) == "weakref")


def _hash(future: Any) -> int:
    """Takes the place of `Future.__hash__`. The futures of other loops keep their usual hashes."""
    loop = getattr(future, "_loop", None)
    if not isinstance(loop, Sets):
        return object.__hash__(future)
    known: int | None = getattr(future, "_millstream_hash", None)
    if known is None:
        caller = sys._getframe().f_back
        # Asyncio registers each task as it is made, and never looks it up there.
        if caller and caller.f_code is _ADD_WEAKLY and caller.f_locals["self"] is _ALL_TASKS:
            if _takeover.owner() is loop:
                loop.number(future)  # A bare one would have no age until its first turn.
            return object.__hash__(future)
        known = future._millstream_hash = loop.next_hash(caller)
        if isinstance(future, asyncio.Task):  # This is all that a loop sees of a bare, eager one.
            loop.watch(future)
    return known


class _Set(set[Any]):
    """Each member gets its place when the set is first gone through with it, and then keeps it."""

    def __init__(self, loop: Sets) -> None:
        self._loop = loop
        self._placed: list[int] = []  # These hold ids, so as to keep nothing alive.
        self._added: dict[int, None] = {}

    def add(self, member: object) -> None:
        if member not in self:
            super().add(member)
            self._added.pop(id(member), None)
            self._added[id(member)] = None

    def pop(self) -> Any:
        for member in self:
            self.remove(member)
            return member
        return super().pop()

    def __iter__(self) -> Iterator[Any]:
        members, added = {id(each): each for each in super().__iter__()}, self._added
        placed = [key for key in self._placed if key in members and key not in added]
        newcomers = [key for key in added if key in members]
        merged = members.keys() - placed - added.keys()  # As by `update`.
        newcomers += [key for key in members if key in merged]
        self._placed, self._added = self._loop.shuffle_in(placed, newcomers), {}
        # The real iterator raises if the set changes meanwhile.
        return (members[key] for _, key in zip(super().__iter__(), placed, strict=True))

    def __repr__(self) -> str:
        return repr(set(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)


def _make_set(*members: Iterable[Any]) -> Iterable[Any]:
    """Takes the place of `set` in the modules that keep tasks in one."""
    loop = _takeover.owner()
    if loop is None:
        return set(*members)
    if not members:
        return _Set(loop)
    if not sys._getframe(1).f_code.co_qualname.startswith(("as_completed", "_AsCompleted")):
        return set(*members)
    # It starts coroutines in this order, and hands out in this order the futures that are done.
    given = {id(each): each for each in members[0]}.values()
    pending = [each for each in given if _is_pending(each)]
    return pending + loop.shuffle_in([], [each for each in given if not _is_pending(each)])


def _is_pending(awaitable: object) -> bool:
    return asyncio.isfuture(awaitable) and not awaitable.done()


def _make_list(tasks: Iterable[Any]) -> list[Any]:
    """Takes the place of `list` in `all_tasks`, which copies the registry with it."""
    loop, listed = _takeover.owner(), list(tasks)
    ages = {id(task): age for age, task in enumerate(loop.tasks() if loop else ())}
    return sorted(listed, key=lambda task: ages.get(id(task), len(ages)))


@functools.cache
def _prepare() -> None:
    """Before the first run."""
    # This is never undone. A future may outlive its run in a set or a dict, such as a global set of
    # background tasks, and with another hash it could no longer be found or removed there.
    immutables.set_attribute(asyncio.Future, "__hash__", _hash)
    modules = [asyncio.tasks, asyncio.taskgroups]
    with contextlib.suppress(ImportError):  # The program may first import it in mid-run.
        modules.append(importlib.import_module("anyio._backends._asyncio"))
    _takeover.changes = (
        Patch(asyncio.tasks, "list", lambda _: _make_list),
        *(Patch(module, "set", lambda _: _make_set) for module in modules),
    )


_takeover = Takeover[Sets]()
