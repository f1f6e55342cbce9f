"""What the tests of worker processes share."""

import os
import subprocess
import sys
import textwrap
import time

import psutil

import millstream as ms
from support.control import eventually
from support.settings import SETTINGS

ONE = SETTINGS[:1]
LARGE = 100_000  # Elements, which is enough to go through shared memory.


def processes(device, concurrency=1, *args, **options):
    return device.queue(concurrency=concurrency, executor=ms.Processes(*args, **options))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def holdings():
    me = psutil.Process()
    with open("/proc/self/maps") as maps:
        arenas = maps.read().count("memfd:millstream")
    return {child.pid for child in me.children()}, me.num_fds(), arenas


def leaving_no_process():
    before = holdings()[0]
    yield
    left = [psutil.Process(pid).cmdline() for pid in holdings()[0] - before]
    assert [each for each in left if "resource_tracker" not in str(each)] == []  # A pool's.


class Stuck:
    """A call that never returns, and tells which process has it."""

    def __init__(self, folder):
        self.path = path = folder / "pid"

        def stuck(*args):
            (path.parent / "draft").write_text(str(os.getpid()))
            (path.parent / "draft").rename(path)
            while True:
                pass

        self.function = stuck

    async def pid(self):
        await eventually(self.path.exists)
        return int(self.path.read_text())


class Door:
    """A function in a process waits at it, until the test opens it."""

    def __init__(self, folder, name="door"):
        self._arrived, self._opened = arrived, opened = folder / f"{name}.in", folder / name

        def wait(*args):
            arrived.touch()
            while not opened.exists():
                time.sleep(0.002)
            return os.getpid()

        self.wait = wait

    async def arrival(self):
        await eventually(self._arrived.exists)

    def open(self):
        self._opened.touch()


def run_script(folder, source, *flags):
    """What it prints."""
    (script := folder / "script.py").write_text(textwrap.dedent(source))
    run = subprocess.run(
        [sys.executable, *flags, script], capture_output=True, text=True, cwd=folder
    )
    assert (run.returncode, run.stderr) == (0, "")
    return run.stdout
