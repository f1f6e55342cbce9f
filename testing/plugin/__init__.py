"""The pytest plugin. Pytest loads it in every project, so it imports nothing until it is used."""

import functools
from collections.abc import Generator

import pytest

from millstream.testing.plugin import device_fixture, summary
from millstream.testing.plugin.marks import PROGRAM, TIMEOUT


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
    is_wanted = item.get_closest_marker("explore") or item.config.getoption(
        "millstream_explore_all"
    )
    if is_wanted and isinstance(item, pytest.Function):
        from millstream.testing.plugin import exploring

        exploring.prepare(item)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_set_timer(item: pytest.Item, settings: object) -> None:
    item.stash[TIMEOUT] = settings


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    if not (isinstance(item, pytest.Function) and PROGRAM in item.stash):
        return (yield)
    from millstream.testing.plugin import exploring

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(item), "runtest", functools.partial(exploring.run, item, item.runtest))
        return (yield)
