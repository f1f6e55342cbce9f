"""What tests of the explorer ask of it."""

import pytest

import millstream as ms
from millstream.testing import ScheduleFailure, explore

each_loop = pytest.mark.parametrize("loop", ["trio", "asyncio"])


def failure_of(program, **options):
    with pytest.raises(ScheduleFailure) as caught:
        explore(program, **options)
    return caught.value


def outcomes_of(program, **options):
    """The report, and all that the program returned."""
    found = set()

    async def recorded():
        found.add(await program())

    return explore(recorded, **options), found


def some_outcomes(program, **options):
    return outcomes_of(program, **options)[1]


def every_outcome(program, **options):
    report, found = outcomes_of(program, **{"strategy": "exhaustive", "runs": 20_000, **options})
    assert report.exhausted
    return found


async def two_appends():
    log = []
    async with ms.open_device() as device:
        for name in "ab":
            device.stream(name).submit(log.append, name)
    return "".join(log)


async def wants_a_first():
    assert await two_appends() == "ab"
