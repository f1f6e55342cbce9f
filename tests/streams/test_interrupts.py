"""Ctrl-C at any instruction of a public call leaves a device that works, and closes."""

import contextlib
import functools
import gc
import random
import signal
import threading
import warnings

import pytest

import millstream as ms
from support.calls import CALLS, NATIVE, assert_works
from support.injection import EXHAUSTIVE, NEVER_AWAITED, RUNNERS, CtrlC, Injection, RealCtrlC, sweep
from support.invariants import validate

pytestmark = pytest.mark.filterwarnings(NEVER_AWAITED)


@pytest.fixture(autouse=True, scope="module")
def leave_no_warning_for_later_tests():
    yield
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        gc.collect()


async def trial(program, warm, injection):
    async with ms.open_device(workers=2, blas_threads=None) as device:
        if warm:
            await program(device, Injection())
        await program(device, injection)
        await assert_works(device)
        await program(device, Injection())
    validate(device)
    assert device.statistics().tasks.unfinished == 0


@pytest.mark.parametrize("loop", RUNNERS)
@pytest.mark.parametrize(
    ("name", "warm"),
    [(name, False) for name in CALLS] + [(name, True) for name in CALLS if name not in NATIVE],
)
def test_a_device_outlives_an_interrupted_call(name, warm, loop):
    before = set(threading.enumerate())
    each = functools.partial(trial, CALLS[name], warm)
    RUNNERS[loop](functools.partial(sweep, each, CtrlC, 6, f"{name} {warm} {loop}"))
    for thread in set(threading.enumerate()) - before:
        thread.join(30)  # One whose start was interrupted is told to stop, but not waited for.
        assert not thread.is_alive()


@pytest.mark.parametrize("loop", RUNNERS)
def test_a_process_queue_outlives_an_interrupted_call(loop):
    async def main():
        async def each(injection):
            with contextlib.suppress(ms.TaskCancelled), injection:
                assert await queue.run(abs, -1) == 1
            assert [await queue.run(abs, -2) for _ in range(2)] == [2, 2]

        async with ms.open_device() as device:
            queue = device.queue(concurrency=1, executor="process")
            await sweep(each, CtrlC, 10, loop)

    RUNNERS[loop](main)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="It needs a timer's signals.")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # In a finalizer.
@pytest.mark.parametrize("loop", RUNNERS)
def test_a_device_outlives_a_real_signal_in_any_call(loop):
    before = set(threading.enumerate())

    async def main():
        delays, hits = random.Random(loop), 0
        for name, program in list(CALLS.items()) * (300 if EXHAUSTIVE else 20):
            injection = RealCtrlC(2 ** delays.uniform(1, 7))
            try:
                await trial(program, delays.random() < 0.5, injection)
            except BaseException as error:
                error.add_note(f"in {name}, after a signal at {injection.where}")
                raise
            hits += injection.interrupted
        assert hits

    RUNNERS[loop](main)
    for thread in set(threading.enumerate()) - before:
        assert thread._started.wait(30)
        thread.join(30)
        assert not thread.is_alive()
