"""Real concurrency bugs in old releases of public asyncio libraries, each since fixed.

Pip installs the releases into a temporary folder. Each program is an ordinary test that sleeps in
place of I/O. It is explored with jitter, and also just repeated on asyncio's own loop.
"""

import asyncio
import contextlib
import functools
import importlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import trio
from harness import Row

import millstream as ms

SEEDS = 11
RUNS = 1000
IO = 0.001


async def a_writer_is_alone(aiorwlock):
    lock, inside = aiorwlock.RWLock(), []

    async def use(role, side, arrival):
        await asyncio.sleep(arrival)
        async with side:
            inside.append(role)
            assert "writer" not in inside or len(inside) == 1, inside
            await asyncio.sleep(IO)
            inside.remove(role)

    await asyncio.gather(
        use("writer", lock.writer_lock, 0),
        use("reader", lock.reader_lock, 0),
        use("writer", lock.writer_lock, 10 * IO),
    )


async def a_timeout_leaves_it_locked(aiorwlock):
    lock = aiorwlock.RWLock()

    async def update():
        async with lock.writer_lock:
            await asyncio.sleep(IO)
            assert lock.writer_lock.locked

    async def impatient_update():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(50 * IO), lock.writer_lock:
                pass

    await asyncio.gather(update(), impatient_update())


async def a_fresh_entry_stays_cached(async_lru):
    loads = []

    @async_lru.alru_cache
    async def fetch(key):
        loads.append(key)
        is_first = len(loads) == 1
        await asyncio.sleep(IO)
        if is_first:
            raise ConnectionError
        return key

    async def early_client():
        with contextlib.suppress(ConnectionError):
            await fetch("user")

    async def refresh():
        await asyncio.sleep(10 * IO)
        fetch.cache_invalidate("user")
        await fetch("user")

    await asyncio.gather(early_client(), refresh())
    await fetch("user")
    assert len(loads) == 2, loads


BUGS = [
    ("aiorwlock", "1.1.0", "1.2.0", a_writer_is_alone, "a writer gets in beside a woken reader"),
    ("aiorwlock", "1.5.0", "1.5.1", a_timeout_leaves_it_locked, "a cancelled wait unlocks it"),
    ("async-lru", "2.4.0", "2.5.0", a_fresh_entry_stays_cached, "a stale failure evicts an entry"),
]


def load(folder, name, version):
    target, module = Path(folder, f"{name}-{version}"), name.replace("-", "_")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", target]
    subprocess.run([*pip, f"{name}=={version}"], check=True, capture_output=True)
    sys.path.insert(0, str(target))
    try:
        return importlib.import_module(module)
    finally:
        sys.path.pop(0)
        for each in [each for each in sys.modules if each.partition(".")[0] == module]:
            del sys.modules[each]


def runs_to_find(program, seed, folder):
    try:
        ms.testing.explore(
            program, loop="asyncio", jitter=True, runs=RUNS, seed=seed, trace_dir=folder
        )
    except ms.testing.ScheduleFailure as failure:
        if not isinstance(failure.__cause__, AssertionError):
            raise
        return failure.run
    return float("inf")


def failures_by_repetition(program):
    failures = 0
    for _ in range(RUNS):
        try:
            asyncio.run(program())
        except AssertionError:
            failures += 1
    return failures


def measure(folder, name, old, fixed, test, bug):
    buggy, mended = (functools.partial(test, load(folder, name, each)) for each in (old, fixed))
    runs = [runs_to_find(buggy, seed, folder) for seed in range(SEEDS)]
    passed = ms.testing.explore(mended, loop="asyncio", jitter=True, runs=RUNS, trace_dir=folder)
    failures = failures_by_repetition(buggy)
    detail = (
        f"at most {max(runs)} over {SEEDS} seeds; a real loop fails {failures} "
        f"of {RUNS:,} repetitions; {fixed} passes {passed.runs:,} schedules"
    )
    return Row(f"{name} {old}: {bug}", statistics.median(runs), "runs to find", detail, ceiling=200)


async def rows():
    with tempfile.TemporaryDirectory() as folder:
        for bug in BUGS:
            yield await trio.to_thread.run_sync(measure, folder, *bug)
