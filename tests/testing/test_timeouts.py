"""Where a timer may go off, and where it may not."""

import asyncio
import contextlib
import functools
import itertools
import time

import anyio
import pytest

import millstream as ms
from millstream.testing import cancellable, explore, pause, replay, simulate
from support.exploring import each_loop, every_outcome, failure_of


async def checkpoints_passed(seconds, io, count=3):
    """How far a task gets after its I/O, or -1 if that times out."""
    passed = -1
    with anyio.move_on_after(seconds):
        await io()
        for passed in range(count + 1):  # noqa: B007
            await anyio.lowlevel.checkpoint()
        return "all"
    return passed


async def on_a_stream():
    async with ms.open_device() as device:
        await device.default_stream.submit(int)


async def pause_and_sleep():
    await pause()
    await anyio.sleep(2)


async def nothing():
    pass


@each_loop
@pytest.mark.parametrize(
    ("seconds", "io", "jitter"),
    [
        (3600, pause, False),
        (1, functools.partial(pause, 2), False),
        (0.1, on_a_stream, False),
        (0.1, functools.partial(anyio.sleep, 0.01), True),
        (0.01, nothing, False),
        (5, pause_and_sleep, False),
        (0.01, functools.partial(anyio.sleep, 0.001), False),
    ],
    ids=["pause", "bounded", "stream", "jitter", "nothing", "sleep", "short sleep"],
)
def test_a_timeout_lands_at_every_checkpoint(seconds, io, jitter, loop):
    program = functools.partial(checkpoints_passed, seconds, io)
    assert every_outcome(program, loop=loop, jitter=jitter) >= {1, 2, 3, "all"}


@each_loop
@pytest.mark.parametrize(("seconds", "io"), [(5, pause), (0.01, nothing)])
def test_the_default_strategy_finds_a_late_checkpoint_and_it_replays(seconds, io, loop):
    async def program():
        await anyio.sleep(1)
        assert await checkpoints_passed(seconds, io, count=8) != 6

    failure = failure_of(program, loop=loop)
    assert f"the clock reaches {1 + seconds} s while the loop is busy" in str(failure)
    with pytest.raises(AssertionError):
        replay(program, failure.schedule)


@each_loop
@pytest.mark.parametrize(
    ("seconds", "io"),
    [
        (1, nothing),
        (1, on_a_stream),
        (0.1, functools.partial(anyio.sleep, 0.099)),
        (0.002, functools.partial(pause, at_most=0.001)),
    ],
    ids=["nothing", "stream", "sleep", "bounded"],
)
def test_a_timeout_that_is_longer_than_what_it_covers_never_fires(seconds, io, loop):
    async def program():
        await pause()  # However long this takes, the timeout has not begun.
        return await checkpoints_passed(seconds, io)

    assert every_outcome(program, loop=loop) == {"all"}


async def after_a_sleep(body):
    await anyio.sleep(1)
    return await body()


async def after_a_bounded_pause(body):
    await pause(at_most=0.001)
    return await body()


async def beside(other, body):
    async with anyio.create_task_group() as group:
        group.start_soon(other)
        return await body()


async def within_a_long_timeout(body):
    with anyio.fail_after(0.06):
        return await body()


@each_loop
@pytest.mark.parametrize(
    "setting",
    [
        after_a_sleep,
        after_a_bounded_pause,
        functools.partial(beside, functools.partial(anyio.sleep, 0.001)),
        functools.partial(beside, functools.partial(pause, 0.001)),
        within_a_long_timeout,
    ],
    ids=["after a sleep", "after a pause", "beside a sleep", "beside a pause", "nested"],
)
def test_a_short_timeout_lands_at_every_checkpoint_whatever_else_takes_time(setting, loop):
    body = functools.partial(checkpoints_passed, 0.05, nothing, 2)
    assert every_outcome(lambda: setting(body), loop=loop) >= {1, 2, "all"}


def test_two_short_timeouts_go_off_in_one_round():
    async def program():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.02) as outer, asyncio.timeout(0.01) as inner:
                for _ in range(2):
                    await asyncio.sleep(0)
        return outer.expired(), inner.expired()

    assert every_outcome(program, loop="asyncio") == {(False, False), (False, True), (True, True)}


@each_loop
@pytest.mark.parametrize("strategy", ["mixed", "exhaustive"])
def test_a_short_timeout_spares_a_shorter_pause_that_has_yet_to_begin(strategy, loop):
    async def request():
        with anyio.fail_after(0.002):
            for _ in range(2):
                await anyio.lowlevel.checkpoint()
            await pause(at_most=0.001)

    explore(lambda: cancellable(request()), loop=loop, strategy=strategy, runs=40)


@each_loop
def test_a_stall_for_another_timeout_trips_none_around_a_bounded_pause(loop):
    async def program():
        with anyio.fail_after(1.01):
            before = await checkpoints_passed(0.05, nothing, 1)
            await pause(at_most=1)
            await checkpoints_passed(0.05, nothing, 1)
        return before

    assert every_outcome(program, loop=loop) >= {1, "all"}


@each_loop
def test_a_search_of_retries_under_a_short_timeout_comes_to_an_end(loop):
    async def program():
        while await checkpoints_passed(0.05, nothing, 0) != "all":
            pass

    assert every_outcome(program, loop=loop) == {None}


@each_loop
def test_much_work_trips_no_generous_timeout_and_a_spin_still_meets_its_own(loop):
    async def program():
        assert await checkpoints_passed(5, nothing, count=2500) == "all"
        with anyio.move_on_after(0.3):
            while True:
                await anyio.lowlevel.checkpoint()

    explore(program, loop=loop, runs=1)


@each_loop
def test_a_task_that_sleeps_again_and_again_is_not_taken_for_one_that_spins(loop):
    async def program():
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep, 3600)
            for _ in range(1100):
                await anyio.sleep(0.001)
            assert anyio.current_time() < 2
            group.cancel_scope.cancel()

    explore(program, loop=loop, runs=1)


@each_loop
def test_a_blocking_sleep_in_a_task_uses_up_a_timeout_but_not_one_on_a_stream(loop):
    async def blocking():
        time.sleep(0.002)

    async def program():
        async with ms.open_device() as device:
            await device.default_stream.submit(time.sleep, 0.002)
        assert anyio.current_time() == 0
        return await checkpoints_passed(0.001, blocking)

    assert every_outcome(program, loop=loop) <= {0, 1}


@each_loop
def test_bounded_pauses_add_up_in_a_row_but_not_side_by_side(loop):
    async def in_a_row():
        for _ in range(3):
            began = anyio.current_time()
            await pause(at_most=1)
            assert anyio.current_time() - began <= 1

    async def side_by_side():
        async with anyio.create_task_group() as group:
            for _ in range(2):
                group.start_soon(pause, 1)

    assert -1 in every_outcome(lambda: checkpoints_passed(2.5, in_a_row, 0), loop=loop)
    assert every_outcome(lambda: checkpoints_passed(1.5, side_by_side, 0), loop=loop) == {"all"}


@pytest.mark.parametrize("bound", [-1, "1", True, float("nan")])
def test_a_bad_bound_is_named(bound):
    with pytest.raises(ms.UsageError, match="at_most"):
        anyio.run(pause, bound)


@pytest.mark.parametrize("io", [pause, functools.partial(asyncio.sleep, 1)])
def test_a_timeout_lands_in_the_same_round_as_a_result(io):
    async def program():
        result = asyncio.get_running_loop().create_future()

        async def produce():
            await io()
            if not result.done():
                result.set_result(None)

        producer = asyncio.create_task(produce())
        await asyncio.sleep(0)
        try:
            async with asyncio.timeout(1):
                await result
        except TimeoutError:
            return "timed out" if result.cancelled() else "dropped"
        finally:
            await producer
        return "taken"

    assert every_outcome(program, loop="asyncio") == {"taken", "dropped", "timed out"}


@pytest.mark.parametrize(
    ("timeout", "orders"),
    [
        (lambda start: asyncio.timeout(1), {(0, 1, 2)}),
        (lambda start: asyncio.timeout_at(start + 1), set(itertools.permutations(range(3)))),
    ],
    ids=["one delay", "one deadline"],
)
def test_only_timers_that_share_a_deadline_go_off_in_any_order(timeout, orders):
    async def program():
        start, log = asyncio.get_running_loop().time(), []

        async def wait(number):
            try:
                async with timeout(start):
                    await asyncio.Event().wait()
            except TimeoutError:
                log.append(number)

        await asyncio.gather(*map(wait, range(3)))
        return tuple(log)

    assert every_outcome(program, loop="asyncio") == orders


async def order_after_a_round():
    """A timer is due in the round in which a task has a turn, and a thread calls at any time."""
    loop, log = asyncio.get_running_loop(), []
    call = loop.run_in_executor(None, loop.call_soon_threadsafe, log.append, "thread")
    loop.call_later(0, log.append, "timer")
    await asyncio.sleep(0)
    loop.call_soon(log.append, "task")
    await call
    await asyncio.sleep(0)
    return " ".join(log)


def test_a_wake_up_may_come_between_the_drawing_up_of_a_round_and_its_first_turn():
    orders = {"thread timer task", "timer thread task", "timer task thread"}
    assert every_outcome(order_after_a_round, loop="asyncio") == orders


async def stall_and_sleep(seconds, order=1):
    """How it ends if a short timeout and then a sleep add up to another task's timeout."""
    done, log = asyncio.Event(), []

    async def short():
        if await checkpoints_passed(seconds, nothing, 1) != "all":
            log.append("stalled")
            await asyncio.sleep(seconds)
        done.set()

    async def long():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * seconds):
                await done.wait()
                log.append("in time")

    await asyncio.gather(*(each() for each in (short, long)[::order]))
    return " ".join(log)


@pytest.mark.parametrize("seconds", [1 / 32, 0.03])
def test_a_stall_and_a_sleep_may_beat_a_timeout_of_their_sum_only_if_it_was_set_later(seconds):
    later, earlier = (functools.partial(stall_and_sleep, seconds, order) for order in (1, -1))
    assert every_outcome(later, loop="asyncio") == {"in time", "stalled", "stalled in time"}
    assert every_outcome(earlier, loop="asyncio") == {"in time", "stalled"}


@pytest.mark.parametrize(
    ("body", "outcome", "told"),
    [
        (order_after_a_round, "timer thread task", "just too late for the round"),
        (functools.partial(stall_and_sleep, 0.03), "stalled in time", "takes a moment"),
    ],
    ids=["wake-up", "sum"],
)
def test_the_default_strategy_finds_those_too_and_they_replay(body, outcome, told):
    async def program():
        assert await body() != outcome

    failure = failure_of(program, loop="asyncio", runs=1000)
    assert told in str(failure)
    with pytest.raises(AssertionError):
        replay(program, failure.schedule)


def test_a_short_timeout_may_land_though_a_long_timer_is_due_before_it():
    async def program(bound=None):
        asyncio.get_running_loop().call_later(1, int)
        if bound:
            await pause(at_most=0)
        await asyncio.sleep(0.98)
        return await checkpoints_passed(0.03, nothing, 1) == "all"

    assert every_outcome(program, loop="asyncio") == {True, False}
    assert every_outcome(functools.partial(program, True), loop="asyncio") == {True}


def test_a_timeout_and_a_timer_of_one_turn_may_go_off_in_different_rounds():
    async def program():
        log = []
        try:
            async with asyncio.timeout(1):
                asyncio.get_running_loop().call_later(1, log.append, "callback")
                await asyncio.Event().wait()
        except TimeoutError:
            log.append("timeout")
        await asyncio.sleep(0.5)
        return " ".join(log)

    assert every_outcome(program, loop="asyncio") == {"callback timeout", "timeout callback"}


def test_delays_may_beat_a_timer_of_their_sum_that_was_set_later_in_the_same_turn():
    async def program():
        loop, log = asyncio.get_running_loop(), []
        loop.call_later(1, loop.call_later, 1, log.append, "sum")
        loop.call_later(2, log.append, "timer")
        await asyncio.sleep(3)
        return log[0]

    assert every_outcome(program, loop="asyncio") == {"sum", "timer"}


def test_a_sleep_may_end_between_two_timeouts_of_one_length():
    async def timed(name, log, *waits):
        try:
            async with asyncio.timeout(1):
                for wait in waits:
                    await wait()
            log.append(f"{name} ends")
        except TimeoutError:
            log.append(f"{name} times out")

    async def program():
        log, nap = [], functools.partial(asyncio.sleep, 0.5)
        await asyncio.gather(timed("a", log, asyncio.Event().wait), timed("b", log, pause, nap))
        return ", ".join(log)

    assert "a times out, b ends" in every_outcome(program, loop="asyncio")


def test_the_last_timeouts_may_go_off_while_a_thread_still_sleeps():
    async def wait(seconds):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), seconds)
        return "timed out"

    async def program():
        return tuple(await asyncio.gather(wait(0.1), wait(0.2), asyncio.to_thread(time.sleep, 0.3)))

    assert every_outcome(program, loop="asyncio") == {("timed out", "timed out", None)}


@each_loop
def test_no_sleep_seems_to_end_early(loop):
    async def program():
        for seconds in (0.7, 0.1, 0.1, 0.1, 86400, 0.3, 1):
            began = anyio.current_time()
            for _ in range(10):
                await anyio.sleep(seconds)
            middle = anyio.current_time()
            await anyio.sleep(seconds)
            assert middle - began >= 10 * seconds and anyio.current_time() - middle >= seconds

    explore(program, loop=loop, runs=1)
    simulate(program, loop=loop)
