"""Streams whose functions all run on one thread of their own."""

import sqlite3
import threading

import pytest

import millstream as ms
from support import Blocker, Hold, conformance, eventually


@conformance
async def test_sqlite_works_among_busy_streams(device):
    pinned, others = device.stream(pinned=True), [device.stream() for _ in range(4)]
    database = pinned.submit(sqlite3.connect, ":memory:")
    pinned.submit(sqlite3.Connection.execute, database, "create table numbers (n)")
    for number in range(100):
        row = others[number % 4].submit(tuple, [number])
        pinned.submit(
            lambda db, row: db.execute("insert into numbers values (?)", row).rowcount,
            database,
            row,
        )
    total = pinned.submit(lambda db: db.execute("select sum(n) from numbers").fetchone(), database)
    await pinned.run(sqlite3.Connection.close, database)
    assert await total == (4950,)


@pytest.mark.parametrize("debug", [False, True])
@conformance(threads=True)
async def test_its_thread_runs_all_its_functions_and_no_others(device, debug):
    async def on_the_loop(*args):
        pass

    def ident(*args):
        return threading.get_ident()

    async with ms.open_device(device.kind, debug=debug) as device:
        pinned, other, x = device.stream(pinned=True), device.stream(), device.zeros(2)
        ours, theirs = [], []
        for _ in range(30):
            ours.append(pinned.submit(ident, ms.writes(x)))
            theirs.append(other.submit(ident, ms.writes(x)))
            pinned.submit(on_the_loop)
            ours.append(pinned.submit(ms.deferred(lambda done: done(ident()))))
            pinned.submit(ms.ops.add, x, 1, out=x)
        async with pinned.iterate(ident() for _ in range(3)) as steps:
            threads = {each async for each in steps} | {await task for task in ours}
        assert len(threads) == 1
        assert threads.isdisjoint([ident(), *[await task for task in theirs]])


@conformance(threads=True, workers=1)
async def test_it_neither_needs_nor_takes_one_of_the_workers(device):
    blockers = Blocker(), Blocker()
    device.stream().submit(blockers[0])
    device.stream(pinned=True).submit(blockers[1])
    for blocker in blockers:
        await blocker.started()
    for blocker in blockers:
        blocker.release()


@conformance(threads=True)
async def test_its_thread_ends_once_it_is_dropped_and_its_tasks_are_over(device):
    hold, late = Hold(device.stream()), Hold(device.stream())
    pinned = device.stream(pinned=True)
    thread = await pinned.run(threading.current_thread)
    last = pinned.submit(lambda _: threading.current_thread(), hold.task)
    pinned.wait_event(late.task)
    end = pinned.record()
    del pinned
    hold.release()
    assert await last is thread
    await eventually(lambda: not thread.is_alive())
    late.release()
    await end
