"""Exploring one test, in place of running it."""

import inspect
import os
import shlex
import unittest
from collections.abc import Callable
from typing import Any

import pytest

from millstream.base.errors import UsageError
from millstream.testing import ScheduleFailure, explore, replay
from millstream.testing.plugin import summary
from millstream.testing.plugin.marks import PROGRAM, asyncio_loop_scope
from millstream.testing.plugin.program import TestProgram
from millstream.testing.run.stage import leaves

_RUN_OF_A_CASE = unittest.IsolatedAsyncioTestCase.run
_VERDICTS = pytest.skip.Exception, pytest.xfail.Exception, pytest.exit.Exception, unittest.SkipTest


def prepare(item: pytest.Function) -> None:
    """Before pytest sets the test up, which another plugin may have it do more than once."""
    if PROGRAM in item.stash or (obstacle := _obstacle(item)) is None:
        item.stash.setdefault(PROGRAM, TestProgram(item)).prepare()
        return
    if item.get_closest_marker("explore"):
        item.warn(pytest.PytestWarning(f"{obstacle} This test will run once, as it is."))
    inner = item.obj.hypothesis.inner_test if hasattr(item.obj, "hypothesis") else item.obj
    if inspect.iscoroutinefunction(inner):
        item.stash[summary.NOT_EXPLORED] = obstacle


def _obstacle(item: pytest.Function) -> str | None:
    """Why the test can't be explored, if that shows before it runs."""
    if hasattr(item.obj, "hypothesis"):
        return "millstream doesn't explore Hypothesis's tests."
    if not inspect.iscoroutinefunction(item.obj):
        return "millstream explores only async tests."
    case = item.instance
    if isinstance(case, unittest.TestCase) and type(case).run is not _RUN_OF_A_CASE:
        return "millstream explores a TestCase only if it has IsolatedAsyncioTestCase's run()."
    return None


def run(item: pytest.Function, run_as_usual: Callable[[], None]) -> None:
    __tracebackhide__ = True
    if any(getattr(each, "__unittest_expecting_failure__", 0) for each in (item.cls, item.obj)):
        item.add_marker(pytest.mark.xfail(reason="expectedFailure", strict=True))
    program, loop = item.stash[PROGRAM], _loop_of(item)
    if (schedule := item.config.getoption("millstream_replay")) is not None:
        replay(program, schedule)
        return
    if (marker := item.get_closest_marker("explore")) is not None:
        if marker.args:
            pytest.fail("The explore marker takes keywords, as in explore(runs=50).", pytrace=False)
        _explore(item, program, {"loop": loop or "trio", **marker.kwargs})
        return
    reasons = []
    for each in [loop] if loop else ["asyncio", "trio"]:
        try:
            _explore(item, program, {"loop": each}, "--millstream-explore-all")
            return
        except UsageError as refusal:
            reasons.append(str(refusal).partition("\n")[0])
        except ScheduleFailure as failure:
            if failure.run > 1 or not _was_refused(failure):
                raise
            reasons.insert(0, "It connects to a server that is outside the run.")
            break
    item.stash[summary.NOT_EXPLORED] = reasons[0]
    program.set_up_as_usual()
    run_as_usual()


def _was_refused(error: BaseException | None, depth: int = 20) -> bool:
    """Whether a connection that was refused lies behind it."""
    return depth > 0 and any(
        isinstance(each, ConnectionRefusedError)
        or _was_refused(each.__cause__ or each.__context__, depth - 1)
        for each in leaves(error)
    )


def _loop_of(item: pytest.Function) -> str | None:
    """That on which the test would run if it were not explored."""
    if backend := item.funcargs.get("anyio_backend"):
        return str(backend[0] if isinstance(backend, tuple) else backend)
    if isinstance(item.instance, unittest.TestCase):
        return "asyncio"
    is_trios = item.get_closest_marker("trio") is not None
    if asyncio_loop_scope(item) is None:
        return "trio" if is_trios else None
    mode = item.config.getoption("asyncio_mode") or item.config.getini("asyncio_mode")
    return "trio" if is_trios and mode == "auto" else "asyncio"  # That mode marks every test.


def _explore(
    item: pytest.Function, program: TestProgram, options: dict[str, Any], *flags: str
) -> None:
    __tracebackhide__ = True
    option = item.config.getoption
    given = {name: option(f"millstream_{name}") for name in ("runs", "seed")}
    options.update((name, value) for name, value in given.items() if value is not None)
    try:
        report = explore(program, **options)
    except ScheduleFailure as failure:
        first = leaves(failure.__cause__)[0]
        expected = [mark.kwargs.get("raises") for mark in item.iter_markers("xfail")]
        if isinstance(first, (*_VERDICTS, *(e for e in expected if isinstance(e, type | tuple)))):
            raise first from None
        path = os.path.relpath(item.path, item.config.invocation_params.dir)
        test = f"{path}::{item.nodeid.partition('::')[2]}"
        command = ["pytest", test, *flags, f"--millstream-replay={failure.schedule}"]
        failure.replay_with(shlex.join(command))
        raise
    has_looked = report.exhausted or report.runs > 1
    item.stash[summary.HAD_ONE_ORDER] = has_looked and report.distinct == 1
