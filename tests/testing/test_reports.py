"""A failure's report shows what matters, where it is, and no more."""

import asyncio
import importlib
import re

import anyio
import pytest

import millstream as ms
from millstream.testing import cancellable
from support.exploring import each_loop, failure_of

POOL = """
import anyio

class Pool:
    busy = False

    async def request(self):
        await self.acquire()
        await anyio.sleep(1)
        self.busy = False

    async def acquire(self):
        if self.busy:
            await anyio.sleep_forever()
        self.busy = True
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv") / "site-packages"
    (folder / "leaky_pool").mkdir(parents=True)
    (folder / "leaky_pool" / "__init__.py").write_text(POOL)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("leaky_pool")


def lines_of(failure):
    """With no numbers or moments, and without the headline and the ways to repeat it."""
    lines = str(failure).splitlines()[1:-2]
    return [
        re.sub(r"^\d+\. |(?<=\.py):\d+| as its? [a-z ]*?(?=  )", "", line.strip()) for line in lines
    ]


@each_loop
def test_it_shows_where_a_library_waits_below_the_users_line(library, loop):
    async def client(pool):
        await pool.request()

    async def program():
        pool = library.Pool()
        await cancellable(client(pool))
        await pool.request()

    assert lines_of(failure_of(program, loop=loop)) == [
        "program() waits at test_reports.py  await pool.request()",
        "in leaky_pool/__init__.py  await self.acquire()",
        "in leaky_pool/__init__.py  await anyio.sleep_forever()",
        "Each task runs as soon as it can, but for these steps:",
        "cancel client()  test_reports.py  await pool.request()",
        "in leaky_pool/__init__.py  await anyio.sleep(1)",
    ]


def test_many_tasks_that_wait_alike_take_one_line():
    async def wait(event):
        await event.wait()

    async def program():
        event = asyncio.Event()
        await asyncio.gather(*(wait(event) for _ in range(50)))

    assert lines_of(failure_of(program, loop="asyncio"))[1:3] == [
        "wait() waits at test_reports.py  await event.wait()",
        "... and 49 more like it.",
    ]


@each_loop
def test_it_tells_what_got_ahead_of_a_slow_step_and_quotes_each_line_once(loop):
    async def program():
        cache = {}
        async with ms.open_device() as device:
            device.stream("load").submit(cache.update, weights=1)
            await device.stream("compute").submit(cache.pop, "weights")

    held, ahead, *rest = lines_of(failure_of(program, loop=loop))[1:]
    assert re.match(r"hold back the \w+ of 'update' on stream 'load'  test_reports.py  dev", held)
    assert ahead.startswith("meanwhile, the body of 'pop' on stream 'compute'  test_reports.py  ")
    assert rest and not any("  " in line or "callback" in line for line in rest)


def test_a_step_that_the_clock_overtakes_is_not_also_held_back():
    async def program():
        async with ms.open_device() as device:
            device.stream().submit((log := []).append, 1)
            await anyio.sleep(0.1)
            assert log

    report = str(failure_of(program))
    overtaken = re.search(r"overtakes (the \w+ of)", report)[1]
    assert f"hold back {overtaken}" not in report and f"only now, {overtaken}" in report
