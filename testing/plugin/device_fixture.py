"""The `device` fixture of a test that is not explored, under each async plugin."""

import inspect
import sys
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from types import ModuleType
from typing import Any

import pytest

from millstream.testing.plugin.marks import asyncio_loop_scope

_PASSED = pytest.StashKey[bool]()
_OPENED = pytest.StashKey[Any]()
_SCOPES = ("function", "class", "module", "package", "session")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    # A project's own `device` overrides a plugin's. Among plugins the last wins, so we give way.
    manager = session.config.pluginmanager
    plugins = [each for name, each in manager.list_name_plugin() if "conftest" not in name]
    if not any(map(_defines_device, plugins)):
        manager.register(_ShortName(), "millstream-device")
    if (pytest_asyncio := sys.modules.get("pytest_asyncio")) is not None:
        manager.register(_asyncio_fixtures(pytest_asyncio), "millstream-asyncio")


def _asyncio_fixtures(pytest_asyncio: Any) -> object:
    """Pytest-asyncio runs only fixtures that it has marked, and each on the loop of one scope."""
    fixtures = ModuleType("millstream_asyncio_fixtures")
    for scope in _SCOPES:
        name = f"_millstream_opened_on_{scope}_loop"
        setattr(fixtures, name, pytest_asyncio.fixture(_opener(), name=name, loop_scope=scope))
    return fixtures


def _defines_device(plugin: object) -> bool:
    return hasattr(plugin, "device") or any(
        type(each).__name__ == "FixtureFunctionDefinition" and each.name == "device"
        for each in getattr(plugin, "__dict__", {}).values()
    )


class _ShortName:
    @pytest.fixture
    def device(self, millstream_device: object) -> Any:
        """An open millstream device, which must have no task or byte left at the test's end."""
        return millstream_device


@pytest.fixture
def millstream_device(request: pytest.FixtureRequest) -> Iterator[Any]:
    """The `device` fixture, for projects in which that name is taken."""
    if not inspect.iscoroutinefunction(inspect.unwrap(request.function)):
        pytest.fail("millstream's device fixture needs an async test.", pytrace=False)
    request.getfixturevalue("_millstream_memory_check")  # First, so that it is torn down last.
    scope = asyncio_loop_scope(request.node)
    suffix = "" if scope is None else f"_on_{scope}_loop"
    yield request.getfixturevalue(f"_millstream_opened{suffix}")


@pytest.fixture
def _millstream_memory_check(request: pytest.FixtureRequest) -> Iterator[None]:
    yield
    # Pytest still holds a failed test's frames, and the values of fixtures built on this one.
    if request.node.stash.get(_PASSED, False) and not _is_built_on(request.node):
        from millstream.testing.fixtures import check_memory

        check_memory(request.node.stash[_OPENED])


def _is_built_on(item: pytest.Function) -> bool:
    return any(
        {"device", "millstream_device"} & set(definition.argnames)
        for name, definitions in item._fixtureinfo.name2fixturedefs.items()
        for definition in definitions
        if name != "device"
    )


def _opener() -> Callable[[pytest.FixtureRequest], AsyncIterator[Any]]:
    """A new function each time, since a plugin marks a fixture as its own on the function."""

    async def opened(request: pytest.FixtureRequest) -> AsyncIterator[Any]:
        from millstream.scheduler.open import open_device
        from millstream.testing.fixtures import check_tasks

        async with open_device(request.config.getoption("millstream_device")) as device:
            request.node.stash[_OPENED] = device
            yield device
            await check_tasks(device)

    return opened


_millstream_opened = pytest.fixture(_opener(), name="_millstream_opened")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    yield
    item.stash[_PASSED] = True
