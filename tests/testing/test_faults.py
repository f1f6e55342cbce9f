"""The faults that `explore` deals."""

import numpy as np
import pytest

import millstream as ms
from millstream.testing import explore, replay
from support.exploring import failure_of, two_appends


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("fail", ms.testing.InjectedFault),
        ("cancel", ms.TaskCancelled),
        ("memory", ms.OutOfMemoryError),
    ],
)
def test_a_fault_may_be_passed_on_but_must_not_break_the_program(fault, error):
    async def careless():
        balance = 0
        try:
            async with ms.open_device() as device:
                balance += 1
                await device.default_stream.upload(np.ones(4)).numpy()
                balance -= 1
        finally:
            assert balance == 0

    async def passes_it_on():
        async with ms.open_device() as device:
            await device.default_stream.upload(np.ones(4)).numpy()

    explore(careless, runs=10)
    explore(passes_it_on, runs=20, faults=[fault])
    for strategy in ("mixed", "exhaustive"):
        failure = failure_of(careless, faults=[fault], strategy=strategy, runs=1000)
        with pytest.raises(AssertionError) as caught:
            replay(careless, failure.schedule)
        assert isinstance(caught.value.__context__, error)


@pytest.mark.parametrize("kind", ["fail", "cancel", "memory", "die", "disconnect"])
def test_a_kind_that_is_named_must_find_something_to_strike(kind):
    with pytest.raises(ms.UsageError, match=f"'{kind}' found nothing to strike"):
        explore(ms.testing.pause, faults=[kind], runs=2)


def test_only_the_idle_kind_is_refused_and_true_asks_for_none_by_name():
    explore(two_appends, faults=True, runs=5)
    with pytest.raises(ms.UsageError, match="'die' found nothing"):
        explore(two_appends, faults=["fail", "die"], runs=5)
