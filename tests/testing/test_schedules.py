import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import millstream as ms
from millstream.testing.search.incidents import Incident
from millstream.testing.search.schedules import Schedule, Seeded

numbers = st.integers(0, 2**40)
schedules = st.builds(
    Schedule,
    ordering=st.sampled_from([None, "auto", "explicit"]),
    max_steps=st.integers(1, 2**40),
    like_cpu=st.booleans(),
    loop=st.sampled_from(["trio", "asyncio"]),
    jitter=st.booleans(),
    delays=st.booleans(),
    incidents=st.frozensets(
        st.builds(Incident, st.sampled_from(["collect", "fail", "cancel", "memory"]), numbers)
    ),
    choices=st.dictionaries(numbers, numbers)
    | st.builds(Seeded, numbers, st.none() | numbers, st.just(False), numbers),
    answers=st.dictionaries(st.tuples(st.integers(-500, 500), numbers), numbers),
    digest=numbers,
    lead=numbers,
    fingerprint=numbers,
)


@given(schedules)
@settings(derandomize=True, database=None, deadline=None, max_examples=25)
def test_a_schedule_survives_its_string(schedule):
    assert Schedule.parse(str(schedule)) == schedule


def test_a_schedule_of_random_lags_survives_too():
    schedule = Schedule(delays=True, choices=Seeded(7, None, lags=True))
    assert Schedule.parse(str(schedule)) == schedule and str(schedule).startswith("v4-")


@pytest.mark.parametrize("text", ["", "hello", "v1-", "v1-aaa", "v1-18", "v1-77777777", None, 7])
def test_what_is_no_schedule_is_refused(text):
    with pytest.raises(ms.UsageError, match="not a schedule"):
        ms.testing.replay(trio.lowlevel.checkpoint, text)


def test_another_version_is_refused_by_name():
    with pytest.raises(ms.UsageError, match="version 2"):
        ms.testing.replay(trio.lowlevel.checkpoint, "v2-aaaa")
    with pytest.raises(ms.UsageError, match="version 5, and this millstream reads those up to 4"):
        ms.testing.replay(trio.lowlevel.checkpoint, "v5-aaaa")


async def two_turns():
    log = []

    async def turn(name):
        log.append(name)

    async with trio.open_nursery() as nursery:
        for name in "ab":
            nursery.start_soon(turn, name)
    return "".join(log)


def test_stored_schedules_of_version_1_are_still_read():
    assert ms.testing.replay(two_turns, "v1-aaakrd5ef4aaaaab") == "ba"
    assert Schedule.parse("v1-al2agyybaibqfqgea4ua") == Schedule(
        version=1,
        ordering="explicit",
        max_steps=500,
        incidents=frozenset([Incident("cancel", 3)]),
        choices=Seeded(123456, 40),
        fingerprint=99,
    )
