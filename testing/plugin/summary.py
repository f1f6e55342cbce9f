"""The end of pytest's summary: the passing tests of which exploring has proved nothing more."""

from collections.abc import Generator, Sequence

import pytest

HAD_ONE_ORDER = pytest.StashKey[bool]()
NOT_EXPLORED = pytest.StashKey[str]()  # The reason.

_MOST_NAMED = 40
_ADVICE = (
    "Nothing in them takes an uncertain time, so every run took the same steps. To get more:",
    "  await ms.testing.pause() where real code would do I/O, as in a fake or a mock;",
    "  mark the test explore(jitter=True), which lets its sleeps overrun; or",
    "  wrap a call in ms.testing.cancellable(), to try cancelling it at each await.",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call":  # Under xdist, only the report reaches whoever writes the summary.
        if item.stash.get(HAD_ONE_ORDER, False):
            vars(report)["millstream_one_order"] = True
        if NOT_EXPLORED in item.stash:
            vars(report)["millstream_not_explored"] = item.stash[NOT_EXPLORED]
    return report


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    def section(title: str, tests: list[str], advice: Sequence[str] = ()) -> None:
        if not tests:
            return
        count = f"{len(tests):,} test{'s' * (len(tests) > 1)}"
        terminalreporter.section(f"millstream: {count} {title}", yellow=True)
        if terminalreporter.verbosity <= 0 and len(tests) > _MOST_NAMED:
            tests[_MOST_NAMED:] = [f"... and {len(tests) - _MOST_NAMED:,} more, which -v names."]
        for line in (*tests, *advice):
            terminalreporter.line(line)

    passed = terminalreporter.stats.get("passed", [])
    one = [each.nodeid for each in passed if hasattr(each, "millstream_one_order")]
    section("had only one order", one, _ADVICE)
    reasons = [(each.nodeid, getattr(each, "millstream_not_explored", None)) for each in passed]
    section("ran once, unexplored", [f"{name} - {why}" for name, why in reasons if why])
