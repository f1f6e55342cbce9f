"""Ctrl-C, fork and interpreter exit, each in a real process."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from support import LOOPS

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX signals and fork")

PRELUDE = """
import asyncio, os, signal, sys, threading, time
import trio
import millstream as ms

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.

def run(main):
    if sys.argv[1] == "trio":
        return trio.run(main)
    return __import__(sys.argv[1]).run(woken_by_signals(main))

async def woken_by_signals(main):
    # asyncio sleeps through a signal that comes just as it goes to sleep, unless it handles one.
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, int)
    return await main()

def say(text):
    os.write(1, f"{text}\\n".encode())

def until_told():
    say("running")
    while not ms.cancel_requested():
        time.sleep(0.001)
    say("told")

def stubborn():
    until_told()
    os.read(0, 1)
    say("returned")
"""


@contextlib.contextmanager
def launched(program, loop="asyncio"):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program), loop]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def rest_of(process):
    """Its remaining output, once it has ended by itself with its input still open."""
    process.wait()
    return process.stdout.read().splitlines(), process.stderr.read()


INTERRUPTED = """
async def main():
    async with ms.open_device() as device, ms.scope(), ms.scope():
        stream = device.stream()
        stream.submit(stubborn)
        stream.submit(say, "queued")
        {}

try:
    run(main)
except KeyboardInterrupt:
    say(f"interrupted, with {{threading.active_count()}} thread")
"""


@pytest.mark.parametrize("waiting", ["await stream.synchronize()", "pass"])
@pytest.mark.parametrize("loop", LOOPS)
def test_one_ctrl_c_drops_queued_work_and_waits_for_the_function_that_it_tells(loop, waiting):
    with launched(INTERRUPTED.format(waiting), loop) as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "told\n"
        assert "Waiting for 'stubborn'" in process.stderr.readline()
        process.stdin.close()
        assert rest_of(process) == (["returned", "interrupted, with 1 thread"], "")


POLLING = """
def stubborn():
    until_told()
    while True:
        time.sleep(0.001)
"""


@pytest.mark.parametrize("stubborn", ["", POLLING], ids=["blocked", "polling"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_second_ctrl_c_stops_the_wait_in_every_scope(loop, stubborn):
    with launched(stubborn + INTERRUPTED.format("await stream.synchronize()"), loop) as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "told\n"
        assert "Ctrl-C again" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert rest_of(process) == (["interrupted, with 2 thread"], "")


@pytest.mark.parametrize("loop", LOOPS)
def test_ctrl_c_in_a_flood_of_launches_ends_cleanly(loop):
    program = """
    async def main():
        async with ms.open_device() as device:
            stream, x = device.stream(), device.zeros(16)
            for number in range(10**9):
                stream.submit(len, x + 1)
                await stream.throttle(100)
                if number == 500:
                    say("running")

    try:
        run(main)
    except KeyboardInterrupt:
        say(threading.active_count())
    """
    with launched(program, loop) as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        output, errors = rest_of(process)
    assert output == ["1"]
    assert "Traceback" not in errors


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_a_forked_child_is_refused_the_device_and_can_open_its_own(loop):
    program = """
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)  # Of forking with threads.

    async def own_device():
        async with ms.open_device() as device:
            say(await device.stream().run(str, "the child's works"))

    async def main():
        async with ms.open_device() as device, ms.scope():
            stream, x, go = device.stream(), device.zeros(4), threading.Event()
            x + x
            task = stream.submit(go.wait)
            if not (child := os.fork()):
                for use in (
                    lambda: x + x, x.numpy, task.done, device.stream, device.statistics,
                    lambda: stream.submit(int), lambda: stream.submit_threadsafe(int),
                ):
                    try:
                        use()
                    except ms.UsageError as error:
                        assert "before a fork" in str(error)
                    else:
                        say(f"{use} was allowed")
                asyncio.run(own_device())
                sys.exit(7)
            say(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            go.set()
            say(await task)

    async def guarded():
        try:
            await main()
        except SystemExit as exit:
            os._exit(exit.code)  # Winding the loop down would break the parent's too.

    run(guarded)
    """
    with launched(program, loop) as process:
        output, errors = rest_of(process)
    assert output == ["the child's works", "7", "True"], errors


@pytest.mark.parametrize("function", ["until_told", "stubborn"])
def test_exit_with_a_device_open_tells_its_functions_and_loses_no_failure(function):
    program = f"""
    import millstream.scheduler.lifetime
    millstream.scheduler.lifetime.EXIT_PATIENCE = {30 if function == "until_told" else 0.2}

    async def main():
        device = await ms.open_device()
        stream, started = device.stream(), threading.Event()
        stream.submit(int, "never retrieved")
        stream.submit(lambda: (started.set(), {function}()))
        stream.submit(say, "queued")
        await device.stream().run(started.wait)

    asyncio.new_event_loop().run_until_complete(main())
    """
    with launched(program) as process:
        output, errors = rest_of(process)
    assert process.returncode == 0
    assert "queued" not in output
    assert "interpreter is exiting" in errors and "never retrieved" in errors
    assert ("Exiting without waiting for" in errors) == (function == "stubborn")
    assert function == "stubborn" or output == ["running", "told"]
