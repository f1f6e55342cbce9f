"""How each strategy chooses, and how a failing schedule is shrunk."""

import itertools

import pytest
import trio
import trio.testing

import millstream as ms
from millstream.testing import explore, replay
from support.exploring import every_outcome, failure_of, outcomes_of, two_appends


def test_one_seed_gives_one_series_of_runs_and_another_seed_another():
    def series(seed):
        logs = []

        async def program():
            logs.append(await two_appends())

        explore(program, runs=30, seed=seed)
        return logs

    assert len(series(1)) == 30
    assert series(1) == series(1) != series(2)


@pytest.mark.parametrize("strategy", ["random", "pct"])
def test_a_program_that_polls_ends(strategy):
    async def program():
        async with ms.open_device() as device:
            for task in [device.default_stream.submit(int), device.stream().submit(trio.sleep, 9)]:
                while not task.done():
                    await trio.sleep(0)

    explore(program, runs=3, strategy=strategy)


def test_exhaustive_search_covers_every_order_and_says_so():
    async def program():
        bodies, ends = [], []
        async with ms.open_device() as device:
            for name in "ab":
                task = device.stream().submit(bodies.append, name)
                task.add_done_callback(lambda task, name=name: ends.append(name))
        return "".join(bodies), "".join(ends)

    report, found = outcomes_of(program, strategy="exhaustive", runs=10_000)
    assert report.exhausted and "all of them" in str(report)
    assert found == set(itertools.product(["ab", "ba"], repeat=2))
    assert explore(program, strategy="exhaustive", runs=report.runs).exhausted
    assert not explore(program, strategy="exhaustive", runs=report.runs - 1).exhausted
    assert not explore(program, runs=5).exhausted


def test_skipping_commuting_steps_loses_no_outcome():
    from millstream.testing.search.exhaustive import Exhaustive

    async def program():
        log = []
        async with ms.open_device() as device:
            first, second = (device.stream().submit(log.append, name) for name in "ab")
            await trio.sleep(0)
            seen = first.done(), second.cancel(), "".join(log)
        return seen, "".join(log)

    reduced, found = outcomes_of(program, strategy="exhaustive", runs=10_000)
    full, expected = outcomes_of(program, strategy=Exhaustive(reduce=False), runs=10_000)
    assert reduced.exhausted and full.exhausted
    assert found == expected and len(found) > 10
    assert reduced.runs < full.runs


def test_pct_finds_a_bug_that_needs_one_stream_far_behind():
    async def program():
        log = []
        async with ms.open_device() as device:
            device.stream().submit(log.append, "slow")
            for _ in range(15):
                device.default_stream.submit(log.append, "fast")
        assert log[-1] == "fast"

    explore(program, strategy="random", runs=20)
    assert str(failure_of(program, strategy="pct", runs=20)).count("hold back") == 1


def test_a_long_random_walk_shrinks_to_the_one_step_that_matters():
    async def program():
        log = []
        async with ms.open_device() as device:
            streams = [device.stream() for _ in range(10)]
            for number in range(200):
                streams[number % 10].submit(log.append, number)
        assert log.index(100) < log.index(103)

    assert str(failure_of(program, strategy="random")).count("hold back") == 1


def test_a_policy_of_ones_own_chooses_the_steps():
    class AvoidStreamA:
        def begin(self, seed):
            return True

        def choose(self, steps):
            return min(range(len(steps)), key=lambda at: "stream 'a'" in str(steps[at]))

    assert outcomes_of(two_appends, strategy=AvoidStreamA(), runs=3)[1] == {"ba"}


def test_a_schedule_that_will_not_shrink_is_still_short(monkeypatch):
    async def program():
        log = []
        async with ms.open_device() as device:
            for number, stream in zip(range(60), itertools.cycle([device.stream() for _ in "abc"])):
                stream.submit(log.append, number)
        assert sum(a > b for a, b in itertools.pairwise(log)) < 10

    monkeypatch.setattr("millstream.testing.search.shrink._MOST_RUNS", 5)
    for strategy in ("random", "mixed"):
        schedule = failure_of(program, strategy=strategy).schedule
        assert len(schedule) < 40
        with pytest.raises(AssertionError):
            replay(program, schedule)


def test_exhaustive_search_starts_afresh_if_only_the_first_run_differs():
    def after_waits(counts):
        async def program():
            for _ in range(next(counts)):
                await ms.testing.pause()
            return await two_appends()

        return program

    assert every_outcome(after_waits(itertools.chain([1], itertools.repeat(0)))) == {"ab", "ba"}
    failure = failure_of(after_waits(itertools.count()), strategy="exhaustive")
    assert isinstance(failure.__cause__, ms.testing.ReplayDiverged)
