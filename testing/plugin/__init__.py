"""The pytest plugin. Pytest loads it in every project, so it imports nothing until it is used."""

import functools
import inspect
from collections.abc import Generator

import pytest

from millstream.testing.plugin import device_fixture, summary
from millstream.testing.plugin.marks import TEST


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("millstream")
    group.addoption(
        "--millstream-explore-all",
        action="store_true",
        help="Explore every async test, as if it were marked explore.",
    )
    group.addoption(
        "--millstream-runs", type=int, metavar="N", help="Schedules for each explored test."
    )
    group.addoption("--millstream-seed", type=int, metavar="N", help="The seed of the schedules.")
    group.addoption(
        "--millstream-replay",
        metavar="SCHEDULE",
        help="Run the selected explored tests once, under this schedule.",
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
    config.pluginmanager.register(device_fixture, "millstream-fixtures")
    config.pluginmanager.register(summary, "millstream-summary")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    is_marked = item.get_closest_marker("explore") is not None
    is_wanted = is_marked or item.config.getoption("millstream_explore_all")
    if not (is_wanted and isinstance(item, pytest.Function)):
        return
    from millstream.testing.plugin import exploring, run_fixtures

    if TEST not in item.stash and (obstacle := exploring.obstacle(item)) is not None:
        if is_marked:
            item.warn(pytest.PytestWarning(f"{obstacle} This test will run once, as it is."))
        inner = getattr(getattr(item.obj, "hypothesis", None), "inner_test", item.obj)
        if inspect.iscoroutinefunction(inner):
            item.stash[summary.NOT_EXPLORED] = obstacle
        return
    item.stash.setdefault(TEST, item.obj)  # An async plugin may wrap it in a run of its own loop.
    run_fixtures.defer(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    if not (isinstance(item, pytest.Function) and TEST in item.stash):
        return (yield)
    from millstream.testing.plugin import exploring

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(item), "runtest", functools.partial(exploring.run, item, item.runtest))
        return (yield)
