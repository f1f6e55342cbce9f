"""A replay fails as the run did, says that it has diverged, or shows a mend."""

import functools
import itertools
import os
import subprocess
import sys
import types

import pytest
import trio
import trio.testing

import millstream as ms
from millstream.testing import replay
from support.exploring import failure_of, two_appends, wants_a_first


def test_a_replay_that_diverges_says_so():
    async def other():
        await two_appends()
        await trio.sleep(0)

    schedule = failure_of(wants_a_first).schedule
    with pytest.raises(ms.testing.ReplayDiverged, match="diverged"):
        replay(other, schedule)
    assert replay(two_appends, schedule) == "ba"


def test_a_failure_that_does_not_recur_is_reported_as_such():
    runs = itertools.count()

    async def program():
        assert next(runs) != 3

    failure = failure_of(program)
    assert failure.run == 4 and isinstance(failure.__cause__, AssertionError)
    assert "went another way" in str(failure)


def test_a_failure_that_an_earlier_run_brought_about_is_put_down_to_that():
    seen = []

    async def program():
        seen.append(await two_appends())
        assert len(seen) == 1

    report = str(failure_of(program))
    assert "earlier run" in report and "no special order" not in report


def test_an_unchanged_program_that_passes_in_the_same_steps_has_diverged():
    class Account:
        uses = 0

    uses, cache = 0, {"cold"}

    async def program():
        nonlocal uses
        uses += 1
        Account.uses += 1
        assert not cache

    schedule = failure_of(program).schedule
    cache.clear()
    with pytest.raises(ms.testing.ReplayDiverged, match="no change to the program"):
        replay(program, schedule)


LIBRARY = """
import functools

def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

class Store:
    @logged
    def count(self):
        return 0

STRICT = True

async def check(least):
    assert Store().count() >= least or not STRICT
"""


def program_of(source, monkeypatch):
    library = types.ModuleType("library")
    monkeypatch.setitem(sys.modules, "library", library)
    space = {"__name__": "caller", "library": library, "functools": functools}
    source, _, caller = source.partition("---")
    exec(source, vars(library))
    exec(caller, space)
    return space["program"]


@pytest.mark.parametrize(
    ("old", "new"),
    [("return 0", "return 1"), (">=", "<"), ("= True", "= False"), ("least=1", "least=0")],
)
def test_a_program_that_is_mended_within_the_same_steps_passes(old, new, monkeypatch):
    source = (
        LIBRARY + "---\nprogram = functools.partial(lambda least: library.check(least), least=1)"
    )
    schedule = failure_of(program_of(source, monkeypatch)).schedule
    replay(program_of(source.replace(old, new), monkeypatch), schedule)


def test_a_replay_under_another_hash_seed_does_not_pass(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, millstream as ms\n"
        "FIRST = next(iter({'ant', 'bee'}))\n"
        "async def program():\n"
        "    assert FIRST in {'ant', 'cow', 'doe', 'elk'}\n"
        "try:\n"
        "    (ms.testing.replay if sys.argv[1:] else ms.testing.explore)(program, *sys.argv[1:])\n"
        "except Exception as error:\n"
        "    print(getattr(error, 'schedule', type(error).__name__))\n"
    )

    def output(seed, *args):
        env = {**os.environ, "PYTHONHASHSEED": str(seed)}
        return subprocess.check_output([sys.executable, *args], env=env, text=True).strip()

    seeds = {}
    for seed in itertools.takewhile(lambda _: len(seeds) < 2, itertools.count()):
        seeds[output(seed, "-Sc", "print(next(iter({'ant', 'bee'})))")] = seed
    assert output(seeds["ant"], script, output(seeds["bee"], script)) == "ReplayDiverged"


@pytest.mark.parametrize("values", [("ant", "bee"), (1, 2)])
def test_a_value_in_a_closure_may_have_come_by_chance_and_is_no_mend(values):
    def program_with(value):
        async def program():
            assert value != values[0]

        return program

    schedule = failure_of(program_with(values[0])).schedule
    with pytest.raises(ms.testing.ReplayDiverged):
        replay(program_with(values[1]), schedule)
