"""The pytest plugin. Pytest loads it in every project, so it imports nothing until it is used."""

import functools
import inspect
import os
import shlex
import sys
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from types import ModuleType
from typing import Any, NoReturn

import pytest

_TEST = pytest.StashKey[Callable[..., Any]]()
_PASSED = pytest.StashKey[bool]()
_OPENED = pytest.StashKey[Any]()
_SCOPES = ("function", "class", "module", "package", "session")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("millstream")
    group.addoption(
        "--millstream-runs", type=int, metavar="N", help="Schedules for each test marked explore."
    )
    group.addoption("--millstream-seed", type=int, metavar="N", help="The seed of the schedules.")
    group.addoption(
        "--millstream-replay",
        metavar="SCHEDULE",
        help="Run the selected tests that are marked explore once, under this schedule.",
    )
    group.addoption(
        "--millstream-device",
        default="cpu",
        metavar="KIND",
        help="The kind of device that the device fixture opens (default: cpu).",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "explore(runs=200, seed=0, ...): run this async test under many millstream schedules. "
        "It takes the options of millstream.testing.explore.",
    )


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
    if _marker(request.node) is not None:
        yield _EachRunsOwn()
        return
    if not inspect.iscoroutinefunction(inspect.unwrap(request.function)):
        pytest.fail("millstream's device fixture needs an async test.", pytrace=False)
    request.getfixturevalue("_millstream_memory_check")  # First, so that it is torn down last.
    scope = _asyncio_loop_scope(request.node)
    suffix = "" if scope is None else f"_on_{scope}_loop"
    yield request.getfixturevalue(f"_millstream_opened{suffix}")


def _asyncio_loop_scope(item: pytest.Item) -> str | None:
    """That of the loop on which pytest-asyncio is to run the test, if it is to."""
    pytest_asyncio, marker = sys.modules.get("pytest_asyncio"), item.get_closest_marker("asyncio")
    if pytest_asyncio is None or marker is None or not pytest_asyncio.is_async_test(item):
        return None
    given = marker.kwargs.get("loop_scope") or marker.kwargs.get("scope")
    return str(given or item.config.getini("asyncio_default_test_loop_scope"))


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


class _EachRunsOwn:
    """Stands for the device in an explored test, until a run opens one."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"Can't use device.{name} in a fixture of a test marked explore, since each run opens "
            "a device of its own. Do it in the test."
        )


def _marker(item: pytest.Item) -> pytest.Mark | None:
    """Only an async test is explored, since other projects may have a marker of this name."""
    return item.get_closest_marker("explore") if _TEST in item.stash else None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    # An async plugin is about to wrap the test in a run of its own loop.
    if isinstance(item, pytest.Function) and item.get_closest_marker("explore"):
        if inspect.iscoroutinefunction(item.obj):
            item.stash[_TEST] = item.obj
        elif _TEST not in item.stash:
            message = "millstream explores only async tests. This one will run once, as it is."
            item.warn(pytest.PytestWarning(message))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    yield
    item.stash[_PASSED] = True


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    __tracebackhide__ = True
    marker = _marker(pyfuncitem)
    if marker is None:
        return (yield)

    def explored(**arguments: object) -> None:
        __tracebackhide__ = True
        _explore(pyfuncitem, marker)

    # Every async plugin leaves a plain function alone, whichever of them comes first.
    test, pyfuncitem.obj = pyfuncitem.obj, explored
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


def _explore(pyfuncitem: pytest.Function, marker: pytest.Mark) -> None:
    __tracebackhide__ = True
    from millstream.testing import ScheduleFailure, explore, replay
    from millstream.testing.run.stage import leaves

    if marker.args:
        pytest.fail("The explore marker takes keywords, as in explore(runs=50).", pytrace=False)
    option = pyfuncitem.config.getoption
    program = _program(pyfuncitem)
    if (schedule := option("millstream_replay")) is not None:
        replay(program, schedule)
        return
    given = {name: option(f"millstream_{name}") for name in ("runs", "seed")}
    options = {"loop": _default_loop(pyfuncitem), **marker.kwargs}
    options.update((name, value) for name, value in given.items() if value is not None)
    try:
        explore(program, **options)
    except ScheduleFailure as failure:
        first = leaves(failure.__cause__)[0]
        if isinstance(first, pytest.skip.Exception | pytest.xfail.Exception):
            raise first from None
        path = os.path.relpath(pyfuncitem.path, pyfuncitem.config.invocation_params.dir)
        test = shlex.quote(f"{path}::{pyfuncitem.nodeid.partition('::')[2]}")
        failure.replay_with(f"pytest {test} --millstream-replay={failure.schedule}")
        raise


def _default_loop(item: pytest.Function) -> str:
    """Trio, unless the test itself says otherwise, to anyio's plugin or to pytest-asyncio."""
    if backend := item.funcargs.get("anyio_backend"):
        return str(backend[0] if isinstance(backend, tuple) else backend)
    if _asyncio_loop_scope(item) is None:
        return "trio"
    mode = item.config.getoption("asyncio_mode") or item.config.getini("asyncio_mode")
    return "trio" if mode == "auto" else "asyncio"  # In that mode, every async test is marked.


def _is_async_fixture(item: pytest.Function, name: str) -> bool:
    functions = [each.func for each in item._fixtureinfo.name2fixturedefs.get(name, ())][-1:]
    return any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in functions)


def _program(item: pytest.Function) -> Callable[[], Any]:
    from millstream.scheduler.open import open_device

    test = item.stash[_TEST]
    names = inspect.signature(test).parameters
    arguments = {name: value for name, value in item.funcargs.items() if name in names}
    for name, value in item.funcargs.items():
        if type(value).__module__.startswith("pytest_trio") or (
            name in arguments and _is_async_fixture(item, name)
        ):
            pytest.fail(
                f"A test marked explore can't use the async fixture {name!r}, which can be set up "
                "only once. Call what it does from the test.",
                pytrace=False,
            )
    wanted = [name for name, value in arguments.items() if isinstance(value, _EachRunsOwn)]
    if not wanted:
        return functools.partial(test, **arguments)

    async def with_device() -> None:
        __tracebackhide__ = True
        async with open_device() as device:
            await test(**arguments | dict.fromkeys(wanted, device))

    return with_device
