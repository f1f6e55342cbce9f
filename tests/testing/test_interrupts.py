"""Ctrl-C ends a search as itself, wherever it lands, and leaves nothing behind."""

import _thread
import asyncio
import contextlib
import gc
import signal
import sys
import threading
import time

import anyio
import pytest

from millstream.testing import explore, simulate


@pytest.fixture(autouse=True)
def pythons_own_handler():
    """A process that was started in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def ctrl_c():
    _thread.interrupt_main()


@contextlib.contextmanager
def ctrl_c_as_it_enters(name, occasion):
    """It lands in the main thread, on that call of a function of that name."""
    calls = []

    def watch(frame, event, argument):
        if event == "call" and frame.f_code.co_name == name:
            calls.append(name)
            if len(calls) == occasion:
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("occasion", [1, 2])
@pytest.mark.parametrize("place", ["enlist", "resume", "await_stop", "_gather", "set_free"])
def test_one_that_lands_between_the_turns_of_threads_leaves_none_behind(place, occasion):
    threads, stop = [], threading.Event()

    def poll():
        while not stop.wait(0.1):
            pass

    async def program():
        for _ in range(2):
            threads.append(threading.Thread(target=poll, daemon=False))
            threads[-1].start()
        await asyncio.sleep(0.25)
        threads[0].join(0.25)
        raise KeyError

    before = threading.Thread.start
    try:
        with pytest.raises(KeyboardInterrupt), ctrl_c_as_it_enters(place, occasion):
            explore(program, loop="asyncio", runs=1)
        for thread in threads:
            thread.join(10)
            assert not thread.is_alive()
    finally:
        stop.set()
    assert threading.Thread.start is before


def test_one_that_trips_the_programs_clean_up_is_no_failure_of_the_program():
    async def program():
        try:
            ctrl_c()
            while True:
                pass
        finally:
            threading.Lock().release()

    with pytest.raises(KeyboardInterrupt):
        explore(program, loop="asyncio")


def test_a_call_that_waits_for_ever_does_not_hold_it_up():
    log = []

    def work():
        ctrl_c()
        try:
            while True:
                time.sleep(1)
                log.append("woke")
        finally:
            unwound.release()

    unwound = threading.Semaphore(0)
    with pytest.raises(KeyboardInterrupt):
        explore(lambda: asyncio.to_thread(work), loop="asyncio")
    assert unwound.acquire(timeout=10) and not log


def test_a_program_may_signal_itself_and_cope():
    async def program():
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return "coped"

    assert simulate(program, loop="asyncio").result == "coped"


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
@pytest.mark.parametrize("place", ["listening", "apply", "take_steps", "restore", "learn"])
def test_one_that_lands_in_the_explorer_ends_the_run_and_leaves_the_process_as_it_was(place, loop):
    async def program():
        await anyio.sleep(1)
        ended.append(True)

    ended, before = [], time.time()
    with pytest.raises(KeyboardInterrupt), ctrl_c_as_it_enters(place, 1):
        explore(program, loop=loop, runs=3)
    assert len(ended) == (place in ("restore", "learn"))
    assert gc.isenabled() and time.time() == pytest.approx(before, abs=3600)


@pytest.mark.parametrize("wait", [time.sleep, lambda seconds: threading.Event().wait(seconds)])
def test_one_cuts_short_a_real_wait_of_the_programs(wait):
    async def program():
        threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        wait(30)
        ended.append(True)

    ended = []
    with pytest.raises(KeyboardInterrupt):
        explore(program, runs=1)
    assert not ended
