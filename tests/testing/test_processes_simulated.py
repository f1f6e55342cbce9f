"""A simulated process queue does what a real one does."""

import asyncio
import concurrent.futures
import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import millstream as ms
from millstream.testing import ScheduleFailure, explore, replay, simulate
from support.exploring import some_outcomes


def outcomes(program, **options):
    async def on_a_device():
        async with ms.open_device() as device:
            return await program(device)

    return some_outcomes(on_a_device, **{"strategy": "exhaustive", "loop": "asyncio", **options})


async def attempt(call):
    try:
        return repr(await call)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


async def what_travels(device, executor):
    pool, log, seen = device.queue(concurrency=1, executor=executor), [], []

    class Local(Exception):
        def note(self):
            log.append("method")

    def fail():
        raise Local(log)

    for call in [
        (list.append, log, "argument"),
        (lambda: log.append("closure"),),
        (Local().note,),
        (id, threading.Lock()),
        (threading.Lock,),
        (asyncio.get_running_loop,),
    ]:
        seen.append(await attempt(pool.run(*call)))
    with pytest.raises(Local) as raised:
        await pool.run(fail)
    Local().note()
    x = device.zeros(10_000)
    await pool.run(np.add, x, 1, out=ms.writes(x))
    return *seen, *log, raised.value.args[0] is log, float((await x.numpy()).sum())


@pytest.mark.parametrize("kind", ["own", "standard"])
def test_calls_results_and_errors_are_copied_or_refused_as_they_really_are(kind):
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn) as standard:

        def program(device):
            return what_travels(device, "process" if kind == "own" else standard)

        async def really():
            async with ms.open_device() as device:
                return await program(device)

        simulated, real = outcomes(program, runs=2), asyncio.run(really())
    assert simulated == {real} and real[-3:] == ("method", False, 10_000)


SCRIPT = """
import asyncio, pickle, millstream as ms
log, model = [], None

class Model:
    def predict(self):
        log.append(1)
        return model is self, len(log)

def load():
    global model
    model = Model()

def predict():
    pickle.dumps(model)
    return model.predict(), model

async def program():
    async with ms.open_device() as device:
        pool = device.queue(concurrency=1, executor=ms.Processes(load, max_tasks=2))
        for calls in (1, 2, 1):
            answer, theirs = await pool.run(predict)
            assert answer == (True, calls) and type(theirs) is Model
    assert (log, model) == ([], None) and Model.predict.__globals__ is globals()

asyncio.run(program())
ms.testing.explore(program, runs=3)
"""


def test_each_worker_has_its_own_copy_of_the_script():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


def test_calls_take_every_order():
    async def program(device):
        pool, order = device.queue(concurrency=2, executor="process"), []
        for number in range(2):
            pool.submit(int, number).add_done_callback(lambda task: order.append(task.result()))
        await pool.synchronize()
        return tuple(order)

    assert outcomes(program, strategy="mixed", runs=20) == {(0, 1), (1, 0)}


def test_a_running_call_can_be_cancelled():
    async def program(device):
        task = device.queue(concurrency=1, executor="process").submit(int)
        await ms.testing.pause()
        return task.done() or task.cancel()

    assert outcomes(program) == {True}


def test_a_dead_worker_is_replaced_and_initialized(tmp_path):
    def note(word):
        with (tmp_path / "log").open("a") as file:
            file.write(f"{word}{os.environ['NUMBER']} ")

    async def program(device):
        (tmp_path / "log").write_text("")
        workers = ms.Processes(note, ("start",), env=lambda number: {"NUMBER": str(number)})
        pool = device.queue(concurrency=1, executor=workers)
        try:
            await pool.run(note, "call")
        except ms.WorkerDied as error:
            assert "'note' was killed by SIGKILL" in str(error)
        return (tmp_path / "log").read_text(), pool.statistics().restarts

    assert outcomes(program, faults=["die"]) == {
        ("start0 call0 ", 0),
        ("start0 start0 ", 1),
        ("start0 call0 start0 ", 1),
    }


def test_a_death_may_be_passed_on_but_must_break_nothing_else():
    async def program(release=True):
        lock = asyncio.Lock()
        async with ms.open_device() as device:
            await lock.acquire()
            with contextlib.suppress(*() if release else (ms.WorkerDied,)):
                await device.queue(concurrency=1, executor="process").run(int)
                lock.release()
            await lock.acquire()

    explore(program, loop="asyncio", faults=["die"], runs=10)
    with pytest.raises(ScheduleFailure, match=r"kill the process .* 'int'") as failure:
        explore(lambda: program(False), loop="asyncio", faults=["die"])
    with pytest.raises(ms.DeadlockError):
        replay(lambda: program(False), failure.value.schedule)


def test_an_iteration_runs_in_one_worker_and_ends_with_it():
    async def program(device):
        pool, source, got = device.queue(concurrency=1, executor="process"), [1, 2], []
        with contextlib.suppress(ms.WorkerDied):
            async with pool.iterate(lambda: iter(source.pop, 1), ahead=0) as items:
                got += [item async for item in items]
                got.append("end")
        return *got, len(source)

    assert outcomes(program, faults=["die"]) == {(2, "end", 2), (2,)}


def test_ready_raises_what_the_initializer_did():
    async def program(device):
        with pytest.raises(ZeroDivisionError, match="initializer of worker process 0"):
            await device.queue(concurrency=2, executor=ms.Processes(divmod, (1, 0))).ready()

    outcomes(program)


def test_a_call_takes_its_cost_and_no_shape_is_copied():
    async def program():
        async with ms.open_device() as device:
            pool = device.queue(concurrency=1, executor="process")
            assert await pool.run(len, device.empty(1 << 33, "uint8")) == 1 << 33

    run = simulate(program, cost=lambda info: 2, shapes_only=True)
    assert run.elapsed == 2 and [task.end_us - task.start_us for task in run.trace.tasks()] == [2e6]
