"""What the clocks of `time`, and `random`, show inside a run and outside it."""

import calendar
import dataclasses
import datetime
import email.utils
import logging
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import anyio
import pytest

import millstream as ms

pytestmark = pytest.mark.filterwarnings("ignore:.*utcnow:DeprecationWarning")

YEAR = 365 * 24 * 3600


@pytest.fixture(params=["trio", "asyncio"])
def loop(request):
    return request.param


@dataclasses.dataclass
class Entry:
    made: float = dataclasses.field(default_factory=time.time)


def readings():
    return [
        *(time.monotonic(), time.perf_counter(), time.time(), monotonic(), Entry().made),
        *(time.monotonic_ns() / 1e9, time.perf_counter_ns() / 1e9, time.time_ns() / 1e9),
        datetime.datetime.now(tz=datetime.UTC).timestamp(),
        datetime.datetime.utcnow().replace(tzinfo=datetime.UTC).timestamp(),
        *(calendar.timegm(time.gmtime()), time.mktime(time.localtime(None))),
        *(time.mktime(time.strptime(text)) for text in (time.ctime(), time.asctime())),
        datetime.datetime.fromisoformat(time.strftime("%Y-%m-%d %H:%M:%S")).timestamp(),
        email.utils.parsedate_to_datetime(email.utils.formatdate(usegmt=True)).timestamp(),
    ]


def test_every_clock_follows_the_loops_however_the_program_came_by_it(loop):
    async def program():
        before = readings()
        await anyio.sleep(YEAR)
        for start, end in zip(before, readings(), strict=True):
            assert end - start == pytest.approx(YEAR, abs=1e-3)
        assert time.monotonic() == pytest.approx(anyio.current_time(), abs=1e-3)

    ms.testing.explore(program, loop=loop, runs=2)
    ms.testing.simulate(program, loop=loop)


def test_a_time_that_is_given_is_kept_and_so_is_that_of_a_log_record(loop):
    async def program():
        await anyio.sleep(100 * YEAR)
        assert datetime.date.today().year > 2100
        assert time.strftime("%Y", time.gmtime(0)) == "1970"
        with pytest.raises(TypeError):
            time.asctime(None)
        return logging.makeLogRecord({}).created

    assert ms.testing.simulate(program, loop=loop).result == pytest.approx(time.time(), abs=3600)


def test_a_clock_that_is_passed_to_a_stream_is_virtual(loop):
    async def program():
        await anyio.sleep(YEAR)
        async with ms.open_device() as device:
            return await device.default_stream.run(time.monotonic)

    assert ms.testing.simulate(program, loop=loop).result == pytest.approx(YEAR, abs=1)


def test_every_run_sees_the_same_times_and_random_numbers(loop):
    seen = []

    async def program():
        assert random.getstate() == random.Random(0).getstate()
        await anyio.sleep(random.random())
        # Each reading takes a nanosecond or so, and Hypothesis times the garbage collector.
        seen.append((*[round(each, 6) for each in readings()], random.getrandbits(64)))
        random.gauss()  # It keeps a second number for the next call.

    ms.testing.explore(program, loop=loop, runs=2)
    random.seed()
    ms.testing.simulate(program, loop=loop)
    assert len(seen) == 3 and len(set(seen)) == 1


def test_a_duration_is_never_nothing_and_never_short(loop):
    async def program():
        assert time.perf_counter() < time.perf_counter()
        for clock in (time.monotonic, time.time):
            for seconds in (0.7, 0.1, 0.3, 0.001):
                start = clock()
                await anyio.sleep(seconds)
                assert clock() - start >= seconds

    ms.testing.explore(program, loop=loop, runs=1)


def test_code_that_blocks_until_a_deadline_gets_there(loop):
    async def program():
        deadline = time.perf_counter() + 0.001
        while time.perf_counter() < deadline:
            pass
        start = time.monotonic()
        time.sleep(0.001)
        assert time.monotonic() - start >= 0.001
        with pytest.raises(queue.Empty):
            queue.Queue().get(timeout=0.001)

    ms.testing.explore(program, loop=loop, runs=1)


def test_a_thread_from_before_the_run_keeps_the_real_time(loop):
    asked, answers = threading.Event(), queue.SimpleQueue()

    async def program():
        await anyio.sleep(100 * YEAR)
        asked.set()
        return answers.get()

    def answer():
        asked.wait()
        answers.put(readings())

    with ThreadPoolExecutor(1) as thread:
        thread.submit(answer)
        before = readings()
        during = ms.testing.simulate(program, loop=loop).result
    assert during == pytest.approx(before, abs=3600)


def test_all_is_restored_after_a_run_that_fails(loop):
    async def program():
        await anyio.sleep(100 * YEAR + random.random())
        raise KeyError

    before, state = readings(), random.getstate()
    with pytest.raises(KeyError):
        ms.testing.simulate(program, loop=loop)
    assert readings() == pytest.approx(before, abs=3600)
    assert random.getstate() == state


def test_a_run_inside_a_run_has_a_clock_of_its_own(loop):
    async def inner():
        await anyio.sleep(5)
        return time.monotonic()

    async def outer():
        await anyio.sleep(YEAR)
        return ms.testing.simulate(inner, loop=loop).result, time.monotonic()

    assert ms.testing.simulate(outer, loop=loop).result == pytest.approx((5, YEAR), abs=1e-3)


def test_time_that_a_thread_has_slept_has_passed(loop):
    async def program():
        start = time.monotonic()
        await anyio.to_thread.run_sync(time.sleep, 0.05)
        assert time.monotonic() - start >= 0.05

    ms.testing.explore(program, loop=loop, runs=1)
