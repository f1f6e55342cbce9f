"""The fixtures that need an event loop, which each run of an explored test sets up on its own.

Those are the async ones, those that an async plugin has marked, and all that are built on them.
Pytest still resolves them, with their parameters and overrides. But it is given copies of their
definitions, which only note what is to be called. So no async plugin sees them, and no other test
shares them, whatever their scope.
"""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self, TypeAlias

import attrs
import pytest
import trio
from _pytest.fixtures import resolve_fixture_function

from millstream.scheduler.open import open_device
from millstream.testing.plugin.device_fixture import millstream_device

Definition: TypeAlias = pytest.FixtureDef[Any]

_USUAL = pytest.StashKey[Any]()
_OPENS_DEVICE = inspect.unwrap(millstream_device)
_MARKS = "_force_asyncio_fixture", "_force_trio_fixture"


def defer(item: pytest.Function) -> None:
    """Call this before each time that pytest sets the test up."""
    usual = item.stash.setdefault(_USUAL, item._fixtureinfo)
    definitions = _Definitions(item, usual.name2fixturedefs)
    item._fixtureinfo = dataclasses.replace(usual, name2fixturedefs=definitions)
    item._initrequest()


def restore(item: pytest.Function) -> None:
    item._fixtureinfo = item.stash[_USUAL]


def functions(item: pytest.Function) -> list[Callable[..., object]]:
    """Those of all the test's fixtures, as they were written."""
    return [each.func for found in item.stash[_USUAL].name2fixturedefs.values() for each in found]


@attrs.frozen(eq=False)
class _Deferred:
    """What pytest takes for such a fixture's value."""

    definition: Definition  # The copy.
    function: Callable[..., Any]
    arguments: Mapping[str, object]
    request: Any

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"Fixture {self.definition.argname!r} needs the loop of an explored test, so "
            "request.getfixturevalue() can't set it up. Name it as an argument."
        )


class _Definitions(dict[str, Sequence[Definition]]):
    """By name, each overriding those before it. It also finds those of `getfixturevalue`."""

    def __init__(self, item: pytest.Function, usual: Mapping[str, Sequence[Definition]]) -> None:
        self._item, self._usual = item, usual
        self._verdicts: dict[Definition, bool] = {}
        for name in usual:
            self.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self and (found := self._find(name)):
            self[name] = [
                _copy(_as_written(each)) if self._needs_loop(each) else each for each in found
            ]
        return super().get(name, default)

    def copy(self) -> Self:
        return self  # Pytest 8 asks for one, and a plain dict would find no more.

    def _find(self, name: str) -> Sequence[Definition]:
        manager = self._item.session._fixturemanager
        return self._usual.get(name) or manager.getfixturedefs(name, self._item) or ()

    def _needs_loop(self, definition: Definition) -> bool:
        if definition not in self._verdicts:
            function = definition.func
            self._verdicts[definition] = False  # Pytest reports a cycle.
            self._verdicts[definition] = (
                inspect.iscoroutinefunction(function)
                or inspect.isasyncgenfunction(function)
                or any(getattr(function, mark, False) for mark in _MARKS)
                or function is _OPENS_DEVICE
                or any(map(self._needs_loop, self._bases(definition)))
            )
        return self._verdicts[definition]

    def _bases(self, definition: Definition) -> list[Definition]:
        bases: list[Definition] = []
        for found in (list(self._find(name)) for name in definition.argnames):
            bases += found[: found.index(definition) if definition in found else None][-1:]
        return bases


def _as_written(definition: Definition) -> Definition:
    """Up to version 1.0, pytest-asyncio wraps a fixture's function as it is collected."""
    wrapper: Any = definition.func
    is_its = getattr(wrapper, "__globals__", {}).get("__name__") == "pytest_asyncio.plugin"
    if not (is_its and hasattr(wrapper, "__wrapped__")):
        return definition
    plain, names = copy.copy(definition), inspect.signature(wrapper).parameters
    argnames = tuple(name for name in definition.argnames if name in names)
    vars(plain).update(func=wrapper.__wrapped__, argnames=argnames)
    return plain


def _copy(definition: Definition) -> Definition:
    def note(request: Any, **arguments: object) -> _Deferred:
        if "request" in definition.argnames:
            arguments["request"] = request
        function = resolve_fixture_function(definition, request)
        return _Deferred(own, function, arguments, request)

    own, names = copy.copy(definition), tuple(dict.fromkeys([*definition.argnames, "request"]))
    vars(own).update(func=note, argnames=names, cached_result=None, _finalizers=[])
    return own


class Fixtures:
    """Those of one run. They share the test's task, and `stack` tears them down."""

    def __init__(self, stack: contextlib.AsyncExitStack) -> None:
        self._stack = stack
        self._values: dict[_Deferred, object] = {}

    async def resolve(self, arguments: Mapping[str, object]) -> dict[str, object]:
        __tracebackhide__ = True
        values = {}
        # A nursery comes last, so that its tasks end before what they use is torn down.
        for name in sorted(arguments, key=lambda name: _is_nursery(arguments[name])):
            values[name] = await self._value(arguments[name])
        return values

    async def _value(self, given: object) -> object:
        __tracebackhide__ = True
        if not isinstance(given, _Deferred):
            return given
        if _is_nursery(given):  # As under pytest-trio, each that asks gets its own.
            return await self._enter(_nursery(), "nursery")
        if given not in self._values:
            value = self._values[given] = await self._set_up(given)
            # For `request.getfixturevalue`, from now on.
            given.definition.cached_result = value, given.definition.cache_key(given.request), None
        return self._values[given]

    async def _set_up(self, fixture: _Deferred) -> object:
        __tracebackhide__ = True
        if fixture.function is _OPENS_DEVICE:
            return await self._stack.enter_async_context(open_device())
        arguments = await self.resolve(fixture.arguments)
        self._stack.callback(fixture.definition.finish, fixture.request)  # Its `addfinalizer`s.
        function, name = fixture.function, fixture.definition.argname
        made = function(**arguments)
        if inspect.isgeneratorfunction(function):
            return await self._enter(_as_async(made), name)
        if inspect.isasyncgenfunction(function):
            return await self._enter(made, name)
        return await self._value(await made if inspect.iscoroutinefunction(function) else made)

    async def _enter(self, generator: AsyncIterator[object], name: str) -> object:
        """As under pytest, the fixture never sees the test's error."""
        __tracebackhide__ = True

        async def leave() -> None:
            __tracebackhide__ = True
            async for _ in generator:
                pytest.fail(f"Fixture {name!r} has more than one 'yield'.", pytrace=False)

        async for value in generator:
            self._stack.push_async_callback(leave)
            return await self._value(value)
        raise ValueError(f"{name} did not yield a value")


async def _as_async(generator: Iterator[object]) -> AsyncIterator[object]:
    for value in generator:
        yield value


def _is_nursery(value: object) -> bool:
    return isinstance(value, _Deferred) and value.function.__module__ == "pytest_trio.plugin"


async def _nursery() -> AsyncIterator[trio.Nursery]:
    async with trio.open_nursery() as nursery:
        yield nursery
        nursery.cancel_scope.cancel()
