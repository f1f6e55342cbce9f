import random

import pytest
import trio

import millstream as ms
from millstream.testing.search.incidents import Incident
from millstream.testing.search.schedules import Schedule, Seeded


def any_schedule(draw):
    def number():
        return draw.getrandbits(draw.choice([0, 1, 7, 8, 14, 15, 40]))

    def some(make):
        return [make() for _ in range(draw.randrange(4))]

    kinds = ["collect", "fail", "cancel", "memory", "die", "disconnect"]
    seeded = Seeded(number(), draw.choice([None, number()]), span=number())
    return Schedule(
        ordering=draw.choice([None, "auto", "explicit"]),
        max_steps=1 + number(),
        loop=draw.choice(["trio", "asyncio"]),
        incidents=frozenset(some(lambda: Incident(draw.choice(kinds), number()))),
        choices=draw.choice([seeded, dict(some(lambda: (number(), number())))]),
        answers=dict(some(lambda: ((draw.randint(-500, 500), number()), number()))),
        **{name: draw.random() < 0.5 for name in ("like_cpu", "jitter", "delays")},
        **{name: number() for name in ("digest", "lead", "fingerprint")},
    )


def test_a_schedule_survives_its_string():
    for seed in range(200):
        schedule = any_schedule(random.Random(seed))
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
