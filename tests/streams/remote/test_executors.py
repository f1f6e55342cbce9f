"""Queues whose functions run on an executor that is the caller's."""

import contextvars
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import millstream as ms
from millstream.streams.checks import deadlock
from support import Blocker, conformance, eventually

colour = contextvars.ContextVar("colour")


@pytest.fixture
def threads():
    with ThreadPoolExecutor(1, "theirs") as executor:
        yield executor


async def check_a_remote_queue(queue):
    def scale(values, by, *, key):
        values *= by
        return key, os.getpid()

    values = queue.upload(np.arange(4.0))
    task = queue.submit(scale, ms.writes(values[1:]), queue.submit(lambda: 2), key="no option")
    assert (await (values + 1).numpy()).tolist() == [1, 3, 5, 7]
    assert (await task)[0] == "no option" and (await task)[1] != os.getpid()
    twins = [queue.submit(uuid.uuid4) for _ in range(2)]
    assert await twins[0] != await twins[1]
    with pytest.raises(ZeroDivisionError):
        await queue.run(divmod, 1, 0)
    with pytest.raises(ms.DTypeError, match="call of 'id' can't be pickled"):
        await queue.run(id, threading.Lock())


@conformance
async def test_it_is_ordered_by_data_and_shares_failures(device, threads):
    queue, x = device.queue(concurrency=2, executor=threads), device.zeros(3)
    queue.submit(lambda x: x.fill(2), ms.writes(x))
    view = await queue.run(lambda x: x[1:], x)
    x += 1
    assert ((await x.numpy()).tolist(), view.tolist()) == ([3, 3, 3], [2, 2])
    with pytest.raises(ZeroDivisionError):
        await queue.submit(abs, queue.submit(divmod, 1, 0))


@conformance(threads=True)
async def test_functions_run_there_in_their_context_and_the_executor_stays_open(device, threads):
    async def inner():
        return threading.current_thread()

    def decorated(*args):
        return inner()

    colour.set("red")
    queue = device.queue(concurrency=1, executor=threads)
    name, seen = await queue.run(lambda: (threading.current_thread().name, colour.get()))
    assert (name, seen) == ("theirs_0", "red")
    assert await queue.run(decorated) is await queue.run(inner) is threading.current_thread()
    await device.aclose()
    assert threads.submit(int).result() == 0


@conformance(threads=True, workers=1)
async def test_a_call_that_is_waiting_there_can_be_cancelled_and_one_that_runs_is_told(
    device, threads
):
    queue, blocker, ran = device.queue(concurrency=2, executor=threads), Blocker(), []
    running, waiting = queue.submit(blocker), queue.submit(ran.append, 1)
    await blocker.started()
    await eventually(lambda: device.describe().count("is with its ThreadPoolExecutor") == 2)
    assert await device.stream().run(int) == 0  # Neither holds the one worker.
    assert (waiting.cancel(), running.cancel()) == (True, False)
    blocker.release()
    await queue.synchronize()
    assert (waiting.cancelled(), blocker.was_told, ran) == (True, True, [])


@conformance(threads=True)
async def test_an_executor_that_was_shut_down_fails_the_task(device, threads):
    threads.shutdown()
    with pytest.raises(RuntimeError, match="after shutdown"):
        await device.queue(concurrency=1, executor=threads).run(int)


@conformance
async def test_anything_else_is_refused(device):
    for wrong in ("thread", 3, ThreadPoolExecutor):
        with pytest.raises(ms.UsageError, match='"process" or a concurrent'):
            device.queue(concurrency=1, executor=wrong)


async def test_on_a_process_pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        async with ms.open_device() as device:
            await check_a_remote_queue(device.queue(concurrency=2, executor=pool))


SCRIPT = """
import sys, trio
import millstream as ms
sys.path[:0] = [{here!r}, {tests!r}]
from test_executors import check_a_remote_queue

async def main(executor):
    async with ms.open_device() as device:
        await check_a_remote_queue(device.queue(concurrency=2, executor=executor))
    print("checked")

if __name__ == "__main__":
"""
ON_DASK = """
    from distributed import Client, LocalCluster
    options = dict(n_workers=1, host="127.0.0.1", dashboard_address=None)
    with LocalCluster(**options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as cluster:
        with Client(cluster) as client:
            trio.run(main, client.get_executor())
"""
ON_MPI = """
    from mpi4py.futures import MPICommExecutor
    with MPICommExecutor() as executor:
        if executor is not None:
            trio.run(main, executor)
"""


def run_script(folder, body, *launcher):
    here = Path(__file__).parent
    script = folder / "cluster.py"
    script.write_text(SCRIPT.format(here=str(here), tests=str(here.parent.parent)) + body)
    run = subprocess.run([*launcher, sys.executable, script], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "checked\n"), run.stderr


def test_on_a_dask_cluster(tmp_path):
    pytest.importorskip("distributed")
    run_script(tmp_path, ON_DASK)


def test_on_mpi4py_futures(tmp_path):
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
    run_script(tmp_path, ON_MPI, mpiexec or "mpiexec", "-n", "2")


@pytest.mark.parametrize("concurrency", [1, 3])
async def test_blocking_its_only_thread_on_more_of_its_work_is_a_deadlock(threads, concurrency):
    async with ms.open_device() as device:
        queue = device.queue(concurrency=concurrency, executor=threads)
        with pytest.raises(ms.DeadlockError):
            await queue.run(lambda: queue.submit_threadsafe(int).result())
        assert await queue.run(abs, -1) == 1


async def test_blocking_one_of_its_threads_is_no_deadlock_while_another_will_be_free():
    with ThreadPoolExecutor(2) as threads:
        async with ms.open_device() as device:
            queue, blocker = device.queue(concurrency=3, executor=threads), Blocker()
            queue.submit(blocker)
            await blocker.started()
            outer = queue.submit(lambda: queue.submit_threadsafe(abs, -1).result())
            await eventually(deadlock.any_awaits)
            blocker.release()
            assert await outer == 1
