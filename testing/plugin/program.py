"""A test as a program for the explorer, which starts afresh in each run."""

import contextlib
import functools
import inspect
import shutil
import unittest
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pytest
import trio
from _pytest.tmpdir import tmppath_result_key

from millstream.base.errors import UsageError
from millstream.testing.plugin import run_fixtures
from millstream.testing.plugin.marks import TIMEOUT
from millstream.testing.run.stage import Surrounded


class TestProgram(Surrounded):
    """Pytest sets the test up before each run, and tears it down afterwards, with no loop running.

    The first run takes over what pytest's own set-up phase has left.
    """

    def __init__(self, item: pytest.Function) -> None:
        self._item = item
        self._test = item.obj  # An async plugin is about to wrap it in a run of its own loop.
        self._is_set_up = False
        self._parameters = _contents(item.callspec.params if hasattr(item, "callspec") else {})

    def prepare(self) -> None:
        """Pytest is about to set the test up."""
        run_fixtures.defer(self._item)
        self._is_set_up = True

    def functions(self) -> list[Callable[..., object]]:
        return [self._test, *run_fixtures.functions(self._item)]

    def set_up(self) -> None:
        if not self._is_set_up:
            self.prepare()
            self._set_up_again()
        for name, value in self._item.funcargs.items():
            if isinstance(value, trio.abc.Clock | trio.abc.Instrument) and not _is_autojump(value):
                raise UsageError(
                    f"The explorer runs trio with a clock of its own, and so can't use {name!r}. "
                    "That clock jumps ahead by itself, as autojump_clock does."
                )
            if name == "subtests" and type(value).__module__ == "_pytest.subtests":
                vars(value)["test"] = _subtest

    def set_up_as_usual(self) -> None:
        """For the async plugin that would have run the test."""
        self.tear_down()
        run_fixtures.restore(self._item)
        self._set_up_again()

    def tear_down(self) -> None:
        item, self._is_set_up = self._item, False
        item.stash.setdefault(tmppath_result_key, {})["call"] = False  # So that `tmp_path` stays.
        item.session._setupstate.teardown_exact(item.parent)  # type: ignore[arg-type]

    def _set_up_again(self) -> None:
        """What the run before has left goes, so that a report shows the failing run's alone."""
        item, plugin = self._item, self._item.config.pluginmanager.get_plugin
        if (folder := item.funcargs.get("tmp_path")) and _is_pytests_own(item, "tmp_path"):
            shutil.rmtree(str(folder), ignore_errors=True)
        if type(item.instance) is item.cls and not isinstance(item.instance, unittest.TestCase):
            vars(item.instance).clear()  # Pytest makes a TestCase anew by itself.
        for container, contents in self._parameters:
            container.clear()
            (container.extend if type(container) is list else container.update)(contents)
        if TIMEOUT in item.stash:  # It is meant for one run.
            item.ihook.pytest_timeout_cancel_timer(item=item)
            item.ihook.pytest_timeout_set_timer(item=item, settings=item.stash[TIMEOUT])
        if capture := plugin("capturemanager"):
            capture.read_global_capture()
        item._initrequest()
        item.session._setupstate.setup(item)
        if logs := plugin("logging-plugin"):
            logs.caplog_handler.clear()
            logs.report_handler.clear()

    async def __call__(self) -> None:
        __tracebackhide__ = True
        item = self._item
        async with contextlib.AsyncExitStack() as stack:
            values = await run_fixtures.Fixtures(stack).resolve(item.funcargs)
            if isinstance(item.instance, unittest.IsolatedAsyncioTestCase):
                await _run_case(item.instance, item.obj)
            else:
                await self._test(**{name: values[name] for name in item._fixtureinfo.argnames})


def _contents(parameters: Mapping[str, object]) -> list[tuple[Any, Any]]:
    """Each list, dict and set among them, with a copy of what it now holds."""
    found: dict[int, tuple[Any, Any]] = {}
    pending: list[Any] = [*parameters.values()]
    while pending:
        value = pending.pop()
        if type(value) in (list, dict, set) and id(value) not in found:
            found[id(value)] = value, value.copy()
        elif type(value) is not tuple:
            continue
        pending += value.values() if type(value) is dict else value
    return list(found.values())


def _is_autojump(clock: object) -> bool:
    return getattr(clock, "autojump_threshold", None) == 0


def _is_pytests_own(item: pytest.Function, fixture: str) -> bool:
    return item._fixtureinfo.name2fixturedefs[fixture][-1].func.__module__.startswith("_pytest.")


@contextlib.contextmanager
def _subtest(*args: object, **kwargs: object) -> Iterator[None]:
    """Pytest's own would keep a failure from the explorer, and report each run's."""
    yield


async def _run_case(case: unittest.IsolatedAsyncioTestCase, test: Callable[[], Any]) -> None:
    __tracebackhide__ = True
    async with contextlib.AsyncExitStack() as cleanups:
        vars(case)["addCleanup"] = functools.partial(cleanups.push_async_callback, _call)
        case.setUp()
        await case.asyncSetUp()
        try:
            await test()
        finally:
            await case.asyncTearDown()
            case.tearDown()


async def _call(function: Callable[..., object], /, *args: object, **kwargs: object) -> None:
    if inspect.iscoroutine(result := function(*args, **kwargs)):
        await result
