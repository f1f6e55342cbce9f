"""How a worker process starts, is cancelled, is replaced and ends."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import millstream as ms
from millstream.streams.remote.worker import Worker
from support import background, conformance, eventually, on_each_loop
from support.processes import LARGE, ONE, Door, Stuck, is_gone, processes, run_script


@on_each_loop
async def test_ready_starts_every_worker_with_its_initializer_and_its_environment(tmp_path):
    def note(folder):
        (folder / os.environ["NUMBER"]).write_text(str(os.getpid()))
        return threading.Lock()  # What it returns needs no pickling.

    async with ms.open_device() as device:
        queue = processes(device, 2, note, (tmp_path,), env=lambda n: {"NUMBER": str(n)})
        await queue.ready()
        assert sorted(os.listdir(tmp_path)) == ["0", "1"]
        os.kill(int((tmp_path / "1").read_text()), signal.SIGKILL)
        (tmp_path / "1").unlink()
        await eventually((tmp_path / "1").exists)  # With no call to ask for it.
        await queue.ready()
        assert queue.statistics().restarts == 1


@conformance(settings=ONE)
async def test_cancelling_never_cuts_a_start_short(device, tmp_path, monkeypatch):
    door = Door(tmp_path)
    (tmp_path / "slow_to_import.py").write_text(
        "import os, pathlib, time\n"
        "if 'IN_WORKER' in os.environ:\n"
        f"    pathlib.Path({str(tmp_path / 'import.in')!r}).touch()\n"
        f"    while not os.path.exists({str(tmp_path / 'import')!r}): time.sleep(0.002)\n"
        "def pid(): return os.getpid()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    function = __import__("slow_to_import").pid
    queue = processes(device, 1, door.wait, env={"IN_WORKER": ""})
    with ms.trace() as trace:
        for stage in (door, Door(tmp_path, "import")):
            task = queue.submit(function)
            await stage.arrival()
            assert (queue.statistics().waiting, queue.statistics().running) == (1, 0)
            assert task.cancel()
            await queue.record()
            stage.open()
        await queue.run(function)
    del sys.modules["slow_to_import"]
    assert (queue.statistics().restarts, queue.statistics().cancelled) == (0, 2)
    assert len(trace.tasks()) == 3


@conformance(settings=ONE)
async def test_an_initializer_that_keeps_failing_fails_the_calls_and_does_not_spin(
    device, tmp_path
):
    def load(folder):
        (folder / str(os.getpid())).touch()
        if not (folder / "mended").exists():
            raise KeyError("weights")

    queue = processes(device, 1, load, (tmp_path,))
    with pytest.raises(KeyError, match="in the initializer of worker process 0"):
        await queue.ready()
    for task in [queue.submit(int) for _ in range(20)]:
        with pytest.raises(KeyError, match="weights"):
            await task
    assert len(os.listdir(tmp_path)) == 2 and device.statistics().workers.started == 0
    (tmp_path / "mended").touch()
    assert await queue.run(int) == 0


@conformance(settings=ONE)
async def test_a_worker_that_dies_as_it_starts_says_so(device):
    with pytest.raises(ms.WorkerDied, match="status 5 as it started"):
        await processes(device, 1, os._exit, (5,)).run(int)


@conformance(settings=ONE)
async def test_one_worker_that_cannot_start_leaves_the_calls_to_the_others(device, caplog):
    def check():
        assert os.environ["GPU"] == "1"

    queue = processes(device, 2, check, env=lambda number: {"GPU": str(number)})
    assert [await task for task in [queue.submit(abs, -n) for n in range(6)]] == [*range(6)]
    await eventually(lambda: "failed to start" in caplog.text)


@on_each_loop
async def test_a_cancelled_call_that_returns_within_its_grace_keeps_its_worker(tmp_path):
    door = Door(tmp_path)

    def polite():
        assert not ms.cancel_requested()
        (tmp_path / "began").touch()
        while not ms.cancel_requested():
            time.sleep(0.002)
        door.wait()

    async with ms.open_device() as device:
        queue = processes(device, grace=60)
        pid = await queue.run(os.getpid)
        async with ms.scope():
            task = queue.submit(polite)
            await eventually((tmp_path / "began").exists)
            assert task.cancel()
        await door.arrival()  # The scope has not waited for it.
        door.open()
        assert await queue.run(lambda: (os.getpid(), ms.cancel_requested())) == (pid, False)


@pytest.mark.parametrize("yields", [True, False])
@conformance(settings=ONE)
async def test_after_its_grace_it_is_unwound_or_else_killed(device, tmp_path, yields):
    door = Door(tmp_path)

    def stubborn():
        tool = subprocess.Popen(["sleep", "600"], start_new_session=True)
        (tmp_path / "tool").write_text(str(tool.pid))
        try:
            door.wait()
        finally:
            (tmp_path / "unwound").write_text(str(ms.cancel_requested()))
            while not yields:
                time.sleep(1)

    queue = processes(device)
    pid = await queue.run(os.getpid)
    async with background(queue.run, stubborn) as job:
        await door.arrival()
        job.cancel()
    assert await queue.run(os.getpid) != pid
    assert (tmp_path / "unwound").read_text() == "True"
    assert is_gone(pid) and is_gone(int((tmp_path / "tool").read_text()))


async def test_what_a_worker_has_started_goes_with_it_when_it_exits():
    def start(**options):
        sys.tools = [*getattr(sys, "tools", ()), subprocess.Popen(["sleep", "600"], **options)]
        return sys.tools[-1].pid

    async with ms.open_device() as device:
        run = processes(device).run
        pids = [
            await run(start, **options)
            for options in ({}, {"process_group": 0}, {"start_new_session": True})
        ]
    await eventually(lambda: all(map(is_gone, pids)))


async def test_a_close_waits_for_the_thread_of_a_worker_that_has_left_its_pool(monkeypatch):
    release, live = threading.Event(), Worker._live

    def linger(*args):
        live(*args)
        release.wait()

    def join(thread, *args, join=threading.Thread.join):
        if thread.name.startswith("millstream-process"):
            release.set()
        join(thread, *args)

    monkeypatch.setattr(Worker, "_live", linger)
    monkeypatch.setattr(threading.Thread, "join", join)
    async with ms.open_device() as device:
        with pytest.raises(ms.WorkerDied):
            await processes(device, 1, os._exit, (5,)).run(int)
    was_joined = release.is_set()
    release.set()
    assert was_joined


@conformance(settings=ONE)
async def test_a_cancelled_call_writes_nothing_back_later(device, tmp_path):
    door, x = Door(tmp_path), device.zeros(4)
    queue = processes(device, grace=60)
    task = queue.submit(lambda x: (x.fill(7), door.wait()), ms.writes(x))
    await door.arrival()
    task.cancel()
    x[:] = 1
    assert (await x.numpy() == 1).all()
    door.open()
    await queue.run(int)
    assert (await x.numpy() == 1).all()


@conformance(settings=ONE)
async def test_a_worker_is_replaced_after_so_many_calls_or_bytes(device):
    queue = processes(device, max_tasks=2)
    pids = [await queue.run(os.getpid) for _ in range(5)]
    assert [pids.index(pid) for pid in pids] == [0, 0, 2, 2, 4]
    assert queue.statistics().restarts == 2

    def hoard(size):
        sys.kept = b"x" * size
        return os.getpid()

    queue = processes(device, max_memory=150 << 20)
    pids = [await queue.run(hoard, size) for size in (1, 1, 160 << 20, 1)]
    assert [pids.index(pid) for pid in pids] == [0, 0, 0, 3]


@conformance(settings=ONE)
async def test_a_supervisors_signals_are_left_to_the_parent(device, tmp_path):
    queue, door = processes(device), Door(tmp_path)
    pid = await queue.run(os.getpid)
    task = queue.submit(door.wait)
    await door.arrival()
    os.kill(pid, signal.SIGTERM)
    os.kill(pid, signal.SIGINT)
    door.open()
    assert await task == pid
    tool = ["sh", "-c", "kill -TERM $$; sleep 5"]
    assert await queue.run(subprocess.call, tool) == -signal.SIGTERM


@on_each_loop
async def test_closing_waits_for_exit_handlers_while_the_loop_runs(tmp_path):
    door, device = Door(tmp_path), await ms.open_device()
    await processes(device).run(lambda: __import__("atexit").register(door.wait) and None)
    async with background(device.aclose) as closing:
        await door.arrival()
        assert not closing.finished
        door.open()


@on_each_loop
async def test_a_worker_that_outlasts_the_closes_timeout_is_killed_and_that_is_logged(
    tmp_path, caplog
):
    device = await ms.open_device()
    queue = processes(device)
    await queue.run(lambda: threading.Thread(target=time.sleep, args=(600,)).start())
    pid = await queue.run(os.getpid)
    await device.aclose(timeout=0)
    assert not psutil.pid_exists(pid) and "took too long to exit" in caplog.text


@conformance(settings=ONE)
async def test_at_the_limit_of_open_files_a_large_value_fails_and_the_worker_goes_on(device):
    queue, limits = processes(device), resource.getrlimit(resource.RLIMIT_NOFILE)
    await queue.run(np.ones, 3)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        tasks = [queue.submit(np.ones, LARGE), queue.submit(len, np.ones(LARGE))]
        await queue.record()
    assert [type(task.exception()) for task in tasks] == [ms.DeviceError] * 2
    assert (await queue.run(np.negative, np.ones(LARGE)) == -1).all()
    assert queue.statistics().restarts == 0


@conformance(settings=ONE)
async def test_the_statistics_count_processes(device, tmp_path):
    queue, stuck = processes(device), Stuck(tmp_path)
    tasks = [queue.submit(stuck.function) for _ in range(3)]
    await stuck.pid()
    workers, own = device.statistics().workers, queue.statistics()
    assert (workers.started, workers.busy, own.running, own.waiting) == (1, 1, 1, 2)
    for task in reversed(tasks):
        task.cancel()


def test_as_a_containers_first_process_it_reaps_what_a_killed_call_started(tmp_path):
    source = """
        import asyncio, ctypes, os, subprocess, psutil, millstream as ms
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # Orphans come here.

        def work():
            tools = [subprocess.Popen(["sleep", "600"], start_new_session=n) for n in (0, 1)]
            open("began", "w").close()
            tools[0].wait()

        async def main():
            async with ms.open_device() as device:
                task = device.queue(concurrency=1, executor="process").submit(work)
                while not os.path.exists("began"):
                    await asyncio.sleep(0.005)
                task.cancel()
            print(psutil.Process().children(recursive=True))

        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == "[]\n"


@conformance(settings=ONE)
async def test_a_frozen_app_is_refused(device, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(ms.UsageError, match="frozen app"):
        processes(device)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"initializer": 4}, "queue's concurrency"),
        ({"initializer": print, "initargs": "model"}, "must be a tuple"),
        ({"initargs": (1,)}, "needs an initializer"),
        ({"grace": -1}, "grace must be"),
        ({"max_tasks": 0}, "max_tasks must be"),
        ({"max_memory": "1 GB"}, "max_memory, in bytes"),
        ({"env": {"GPU": 0}}, r"write str\(number\)"),
    ],
)
def test_a_bad_option_says_what_to_do(options, words):
    with pytest.raises(ms.UsageError, match=words):
        ms.Processes(**options)


@on_each_loop
async def test_a_close_leaves_a_cancelled_call_its_grace(tmp_path):
    door, device = Door(tmp_path), await ms.open_device()
    task = processes(device, grace=60).submit(lambda: door.wait() and (tmp_path / "saved").touch())
    await door.arrival()
    task.cancel()
    async with background(device.aclose):
        await eventually(lambda: "closed" in repr(device))
        door.open()
    assert (tmp_path / "saved").exists()
