"""Queues whose functions run in processes of their own."""

import ctypes
import dataclasses
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
import pytest
import trio

import millstream as ms
from support import background, conformance, eventually, on_each_loop
from support.processes import LARGE, ONE, Stuck, holdings, is_gone, processes


@conformance
async def test_it_is_ordered_by_data_and_honours_writes(device):
    def add_into(total, more, *, times):
        total += times * more
        return total

    queue, stream = processes(device), device.stream()
    for size in (4, LARGE):
        total = stream.upload(np.ones((2, size)))
        times = queue.submit(lambda: 3)
        seen = queue.submit(add_into, ms.writes(total.T[::2]), (total * 2).T[1::2], times=times)
        doubled = total * 2
        assert (await doubled.numpy() == np.tile([14, 2], (2, size // 2))).all()
        assert (await seen == 7).all()


@on_each_loop
async def test_calls_run_in_other_processes_which_are_reused():
    async def here():
        return os.getpid()

    async with ms.open_device() as device:
        queue = processes(device, 3)
        pids = {await queue.run(os.getpid) for _ in range(20)}
        assert len(pids) == 1 and os.getpid() not in pids
        assert await queue.run(here) == os.getpid()
        assert device.statistics().workers.started == 1
    assert is_gone(pids.pop())


@conformance(settings=ONE)
async def test_as_many_run_at_once_as_the_concurrency(device, tmp_path):
    def meet(folder):
        (folder / str(os.getpid())).touch()
        while len(list(folder.iterdir())) < 2:
            time.sleep(0.001)
        return os.getpid()

    queue = processes(device, 2)
    tasks = [queue.submit(meet, tmp_path) for _ in range(6)]
    assert len({await task for task in tasks}) == 2


@conformance(settings=ONE)
async def test_arrays_keep_their_form_and_never_change_afterwards(device):
    def keep_first(array):
        return sys.__dict__.setdefault("kept", array)[0]

    queue = processes(device)
    grid = np.arange(2.0 * LARGE).reshape(2, -1)
    records = np.zeros(LARGE, [("when", "M8[s]"), ("name", "U3")])
    given = [grid, grid.T, grid[:, ::-2], records, np.array([None] * LARGE), np.empty((0, 3))]
    results = [await queue.run(lambda value: {"in": [value]}, each) for each in given]
    for array, result in zip(given, results, strict=True):
        np.testing.assert_array_equal(result["in"][0], array, strict=True)
    assert [await queue.run(keep_first, np.full(LARGE, n)) for n in (1, 2, 3)] == [1, 1, 1]
    with pytest.raises(ValueError, match="read-only"):
        await queue.run(lambda x: x.fill(1), device.zeros(LARGE))


@conformance(settings=ONE)
async def test_an_arena_too_large_to_keep_serves_one_call(device, monkeypatch):
    monkeypatch.setattr("millstream.streams.remote.channel._MOST_KEPT", LARGE)
    queue, buffer, before = processes(device), device.zeros(LARGE), holdings()[2]
    for _ in range(3):
        await queue.run(lambda x: np.add(x, 1, out=x)[0], ms.writes(buffer))
        assert holdings()[2] == before
    assert (await buffer.numpy() == 3).all()


@pytest.mark.parametrize(
    ("crash", "words"),
    [
        (lambda: ctypes.string_at(0), r"killed by SIGSEGV \(signal 11\)"),
        (lambda: os._exit(7), "exited with status 7"),
        (lambda: os._exit(0), "exited with status 0"),
        (lambda: os._exit(3) if os.fork() else time.sleep(600), "exited with status 3"),
    ],
)
@conformance(settings=ONE)
async def test_a_crash_fails_its_task_alone(device, crash, words):
    queue, buffer = processes(device), device.zeros(3)
    before = queue.submit(os.getpid)
    crashing = queue.submit(lambda *args: crash(), ms.writes(buffer), before)
    after = queue.submit(lambda pid: os.getpid(), before)
    with pytest.raises(ms.WorkerDied, match=words) as caught:
        await crashing
    assert isinstance(caught.value, RuntimeError)
    assert await after != await before
    with pytest.raises(ms.WorkerDied):
        await buffer.numpy()


@conformance(settings=ONE)
async def test_a_process_that_is_killed_from_outside_is_replaced(device, tmp_path):
    queue, stuck = processes(device), Stuck(tmp_path)
    task = queue.submit(stuck.function)
    os.kill(await stuck.pid(), signal.SIGKILL)
    with pytest.raises(ms.WorkerDied, match="SIGKILL"):
        await task
    idle = await queue.run(os.getpid)
    os.kill(idle, signal.SIGKILL)
    await eventually(lambda: is_gone(idle))
    assert await queue.run(os.getpid) != idle


@on_each_loop
async def test_cancelling_a_call_kills_its_process_and_what_that_started(tmp_path):
    async with ms.open_device() as device:
        queue, stuck = processes(device), Stuck(tmp_path)
        grandchild = await queue.run(os.posix_spawnp, "sleep", ["sleep", "600"], {})
        async with background(queue.run, stuck.function) as job:
            pid = await stuck.pid()
            assert "is running in a process" in device.describe()
            job.cancel()
        assert await queue.run(abs, -1) == 1
        await eventually(lambda: is_gone(pid) and is_gone(grandchild))
        assert device.statistics().tasks.cancelled == 1


@on_each_loop
async def test_a_close_that_times_out_kills_them(tmp_path):
    device, stuck = await ms.open_device(), Stuck(tmp_path)
    idle = await (other := processes(device)).run(os.getpid)
    task = processes(device).submit(stuck.function)
    pid = await stuck.pid()
    with pytest.raises(TimeoutError, match=r"'stuck' on stream .* test_processes.py:\d+"):
        await device.aclose(timeout=0)
    await eventually(lambda: task.cancelled() and is_gone(pid) and is_gone(idle))
    await eventually(lambda: not (psutil.pid_exists(pid) or psutil.pid_exists(idle)))
    del other


@conformance(settings=ONE)
async def test_a_queue_that_is_dropped_ends_its_processes_after_its_tasks(device):
    pid = await processes(device).submit(os.getpid)
    await eventually(lambda: not psutil.pid_exists(pid))


@conformance(settings=ONE)
async def test_an_exception_keeps_its_type_and_shows_where_it_was_raised(device):
    class Awkward(Exception):
        def __init__(self, code, *, reason):
            super().__init__(f"{code}: {reason}")
            self.code = code

    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def deep_inside(make):
        raise make()

    queue = processes(device)
    for make in (
        lambda: KeyError("k"),
        lambda: FileNotFoundError(2, "No", "file"),
        lambda: Awkward(4, reason="odd"),
        lambda: Frozen(4),
        lambda: SystemExit(2),
        lambda: ExceptionGroup("both", [ValueError(1)]),
    ):
        task = queue.submit(deep_inside, make)
        await queue.record()
        error, expected = task.exception(), make()
        assert (type(error), str(error)) == (type(expected), str(expected))
        assert getattr(error, "code", None) == getattr(expected, "code", None)
        assert "in deep_inside" in str(error.__cause__)


@conformance(settings=ONE)
async def test_what_cannot_be_pickled_fails_its_task_and_spares_the_process(device):
    class Poison:
        def __reduce__(self):
            return int, ("no number",)

    def raise_a_lock():
        raise ValueError("with a lock", threading.Lock())

    queue = processes(device)
    pid = await queue.run(os.getpid)
    for call, words in [
        ((id, threading.Lock()), "call of 'id' can't be pickled .*lock"),
        ((id, Poison()), "can't unpickle the call of 'id' .*no number"),
        ((lambda: threading.Lock(),), "result of '<lambda>' can't be pickled .*lock"),
        ((lambda: Poison(),), "can't be unpickled here .*no number"),
        ((lambda _: trio.sleep(0), 0), "returned a coroutine in another process"),
        ((raise_a_lock,), "exception that can't be pickled .*ValueError.*with a lock"),
    ]:
        with pytest.raises(ms.DTypeError, match=words):
            await queue.run(*call)
    assert await queue.run(os.getpid) == pid


@conformance(settings=ONE)
async def test_a_module_that_is_put_on_the_path_later_is_found(device, tmp_path, monkeypatch):
    queue = processes(device)
    await queue.run(int)
    (tmp_path / "added_later.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    assert await queue.run(lambda: __import__("added_later").ANSWER) == 42
    monkeypatch.chdir(tmp_path)
    assert await queue.run(os.getcwd) == os.getcwd()


@conformance(settings=ONE)
async def test_a_process_that_cannot_start_fails_its_task(device, monkeypatch):
    queue, before = processes(device), holdings()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/no/such/python")
        with pytest.raises(ms.DeviceError, match="No worker process could be started"):
            await queue.run(int)
    assert holdings()[1] <= before[1]
    assert await queue.run(int) == 0


async def test_many_kills_leave_no_process_descriptor_or_segment():
    array = np.zeros(LARGE)

    async def kill_some(count):
        async with ms.open_device() as device:
            queue = processes(device)
            for _ in range(count):
                task = queue.submit(lambda array: time.sleep(600), array)
                await eventually(lambda: queue.statistics().running)
                assert task.cancel()
                await queue.record()
        gc.collect()
        return holdings()

    assert await kill_some(1) == await kill_some(15)


@conformance(settings=ONE)
async def test_a_function_of_the_main_script_sees_its_globals_as_they_are_at_each_call(device):
    queue, script = processes(device), {"__name__": "__main__"}
    exec("def read(extra=0): return [value for _ in 'x'][0], extra", script)
    for script["value"] in (1, 1, 2, changing := [3], changing):
        changing.append(4)
        assert await queue.run(script["read"]) == (script["value"], 0)
    script["value"], script["read"].__defaults__ = 2, (5,)
    assert await queue.run(script["read"]) == (2, 5)


SCRIPT = """
RATE, MODEL = 1, None
class Row:
    def rate(self): return RATE
class Refusal(Exception): pass
def load():
    global MODEL
    MODEL = 42
def predict(): return MODEL
def job(): return load() or predict()
def after(first): return first() or MODEL
def refuse(): raise Refusal
"""


@pytest.mark.parametrize("kind", ["process", "pool"])
async def test_a_scripts_functions_share_globals_and_its_classes_come_back_unharmed(kind):
    exec(SCRIPT, script := {"__name__": "__main__"})
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        async with ms.open_device() as device:
            queue = device.queue(concurrency=1, executor=pool if kind == "pool" else kind)
            assert await queue.run(script["job"]) == 42
            assert await queue.run(script["after"], script["load"]) == 42
            row = await queue.run(script["Row"])
            with pytest.raises(script["Refusal"]):
                await queue.run(script["refuse"])
    script["RATE"] = 2
    assert (type(row), row.rate()) == (script["Row"], 2)


PARENT = """
    import asyncio, os, re, signal, trio, millstream as ms

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

    def stuck():
        print(os.getpid(), flush=True)
        re.match("(a*)*b", "a" * 99)  # It never lets go of the GIL.

    async def main():
        async with ms.open_device() as device:
            queue = device.queue(concurrency=1, executor="process")
            await queue.run(stuck)

    RUN
"""


@pytest.mark.parametrize("run", ["trio.run(main)", "asyncio.run(main())"])
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
async def test_no_process_outlives_a_script_with_no_main_guard(tmp_path, run, ending):
    (script := tmp_path / "parent.py").write_text(textwrap.dedent(PARENT).replace("RUN", run))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], start_new_session=True, **pipes) as parent:
        pid = int(await trio.to_thread.run_sync(parent.stdout.readline))
        os.killpg(parent.pid, ending)  # As a terminal does.
        try:
            errors = parent.communicate(timeout=30)[1]
        finally:
            parent.kill()
    await eventually(lambda: is_gone(pid))
    assert ("KeyboardInterrupt" in errors) == (ending == signal.SIGINT)
    assert "WorkerDied" not in errors


async def test_its_tasks_are_traced():
    with ms.trace() as trace:
        async with ms.open_device() as device:
            await device.queue("pool", concurrency=1, executor="process").run(os.getpid)
    assert [(task.name, task.stream) for task in trace.tasks()] == [("getpid", "pool")]
