"""Real concurrency bugs in public asyncio libraries. Pip installs each into a temporary folder.

The programs here are ordinary tests of old releases, which sleep in place of I/O. They are explored
with jitter. Those in `current_bugs.py` are explored with `cancellable`, and on asyncio's own loop
they get an `asyncio.timeout` of random length in its place. All are also repeated on that loop.
"""

import asyncio
import contextlib
import functools
import importlib
import itertools
import math
import random
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import trio
from current_bugs import IO, aiohttp_pool, anyio_consumers, httpcore_pool, janus_workers
from harness import Row

import millstream as ms

SEEDS = 11
RUNS = 1000

explore = functools.partial(ms.testing.explore, loop="asyncio", runs=RUNS)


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


MENDED = [
    ("aiorwlock", "1.1.0", "1.2.0", a_writer_is_alone, "a writer gets in beside a woken reader"),
    ("aiorwlock", "1.5.0", "1.5.1", a_timeout_leaves_it_locked, "a cancelled wait unlocks it"),
    ("async-lru", "2.4.0", "2.5.0", a_fresh_entry_stays_cached, "a stale failure evicts an entry"),
]
CURRENT = [
    ("httpcore", "1.0.9", httpcore_pool, TimeoutError, "a cancelled request leaks a pool slot"),
    ("janus", "2.1.1", janus_workers, TimeoutError, "a cancelled getter swallows a wake-up"),
    ("aiohttp", "3.14.5", aiohttp_pool, TimeoutError, "a cancelled waiter strands the next"),
    ("anyio", "4.16.0", anyio_consumers, RuntimeError, "Condition.wait raises on a timeout"),
]


@contextlib.contextmanager
def installed(folder, name, version):
    """The release's module. It, and those that it needs, are forgotten afterwards."""
    target = str(Path(folder, f"{name}-{version}"))
    extra = "[asyncio]" if name == "httpcore" else ""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", target]
    subprocess.run([*pip, f"{name}{extra}=={version}"], check=True, capture_output=True)
    sys.path.insert(0, target)
    try:
        module = importlib.import_module(name.replace("-", "_"))
        assert module.__file__.startswith(target), f"Another {name} has been imported."
        yield module
    finally:
        sys.path.remove(target)
        for key, each in list(sys.modules.items()):
            if str(getattr(each, "__file__", "")).startswith(target):
                del sys.modules[key]


def runs_to_find(program, symptom, folder, **options):
    """For each seed."""
    for seed in range(SEEDS):
        try:
            explore(program, seed=seed, trace_dir=folder, **options)
        except ms.testing.ScheduleFailure as failure:
            if not isinstance(failure.__cause__, symptom):
                raise
            yield failure.run
        else:
            yield math.inf


def repetitions(program, symptom):
    """Whether each fails, on asyncio's own loop."""
    while True:
        try:
            asyncio.run(program())
        except symptom:
            yield True
        else:
            yield False


def row(work, runs, detail, ceiling):
    detail = f"the most over {SEEDS} seeds; the median is {statistics.median(runs)}; {detail}"
    return Row(work, max(runs), "runs to find", detail, ceiling=ceiling)


def measure_mended(folder, name, old, fixed, test, bug):
    with installed(folder, name, old) as library:
        program = functools.partial(test, library)
        runs = list(runs_to_find(program, AssertionError, folder, jitter=True))
        failures = sum(itertools.islice(repetitions(program, AssertionError), RUNS))
    with installed(folder, name, fixed) as library:
        passed = explore(functools.partial(test, library), jitter=True, trace_dir=folder)
    detail = (
        f"a real loop fails {failures} of {RUNS:,} repetitions; "
        f"{fixed} passes {passed.runs:,} schedules"
    )
    return row(f"{name} {old}: {bug}", runs, detail, ceiling=200)


async def with_a_timeout(coroutine):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(random.uniform(0, 10 * IO)):
            return await coroutine


def measure_current(folder, name, version, test, symptom, bug):
    with installed(folder, name, version) as library:
        # With nobody giving up it passes, so what is found is the cancellation's doing.
        explore(functools.partial(test, library, lambda call: call), runs=200, trace_dir=folder)
        program = functools.partial(test, library, ms.testing.cancellable)
        runs = list(runs_to_find(program, symptom, folder))
        real = repetitions(functools.partial(test, library, with_a_timeout), symptom)
        first = next(itertools.compress(range(1, 20 * RUNS + 1), real), None)
    detail = f"a real loop first fails at repetition {first}" if first else "**not confirmed**"
    return row(f"{name} {version}: {bug}", runs, detail, ceiling=500)


async def rows():
    # Each has a process of its own, since a first run imports whichever anyio it finds.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, max_tasks_per_child=1) as pool,
    ):
        for measure, bugs in ((measure_mended, MENDED), (measure_current, CURRENT)):
            for bug in bugs:
                yield await trio.to_thread.run_sync(pool.submit(measure, folder, *bug).result)
