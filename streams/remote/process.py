"""A worker process, as the operating system has it.

It is started as a plain subprocess. Each of multiprocessing's own ways would either fork a process
that has threads, or import the main module again and leave a helper process behind.
"""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping

import psutil

from millstream.base.errors import DeviceError
from millstream.base.native import Lock
from millstream.streams.remote.channel import Channel
from millstream.streams.remote.child import SIGNALS, UNWIND

# It leaves no name in `__main__`, which is to hold the globals of the parent's script.
_START = """(lambda sys: (
    sys.path.__init__({path!r}),
    __import__("millstream.streams.remote.child", fromlist=["serve"]).serve({end}, {lifeline}),
))(__import__("sys"))"""

# A fork during a start would copy descriptors whose closing someone is waiting for.
_starting = threading.RLock()
_live: "weakref.WeakSet[Process]" = weakref.WeakSet()


class Process:
    """One thread starts it and ends it. Any may `ring`."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._family: list[psutil.Process] = []
        self._lock = Lock()  # For the bell, which must not be closed as it is rung.
        try:
            with _starting:
                self._spawn(environment)
                _live.add(self)
        except OSError as error:
            raise DeviceError(
                f"No worker process could be started ({error}). Lower the queue's concurrency, or "
                "raise the system's limit on processes or on open files."
            ) from error
        self._poller = select.poll()
        self._poller.register(self.channel.descriptor, select.POLLIN)
        self._poller.register(self._bell, select.POLLIN)

    def _spawn(self, environment: Mapping[str, str]) -> None:
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            near, far = socket.socketpair()
            ours.enter_context(near)
            theirs.enter_context(far)
            watched, self._lifeline = os.pipe()
            theirs.callback(os.close, watched)
            ours.callback(os.close, self._lifeline)
            self._bell, self._ringer = map(ours.enter_context, socket.socketpair())
            self._ringer.setblocking(False)
            path = [each for each in sys.path if isinstance(each, str)]
            start = _START.format(path=path, end=far.fileno(), lifeline=watched)
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            theirs.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self._child = subprocess.Popen(
                [sys.executable, *_interpreter_flags(), "-c", start],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **environment},
                pass_fds=(far.fileno(), watched),
                start_new_session=True,  # So Ctrl-C misses it, and a kill takes its children.
            )
            self.channel = Channel(near)
            ours.pop_all()

    def wait_for_news(self, seconds: float) -> bool:
        """Whether the channel can be read. False after that long, or after a `ring`."""
        ready = dict(self._poller.poll(min(max(seconds, 0), 1e6) * 1e3))
        if self._bell.fileno() in ready:
            self._bell.recv(4096)
        return self.channel.descriptor in ready

    def ring(self) -> None:
        with contextlib.suppress(OSError):  # It is full of rings, or closed.
            self._lock.call(self._ringer.send, b"\0")

    def memory(self) -> int:
        """The bytes that it holds."""
        try:
            return int(psutil.Process(self._child.pid).memory_info().rss)
        except (psutil.Error, OSError):
            return 0

    def unwind(self) -> None:
        """Have its call raise, and then have it exit."""
        self._child.send_signal(UNWIND)

    def find_family(self) -> None:
        """Note all that it has started, for `end`. Orphans can be told only by their session."""
        pid = self._child.pid
        with contextlib.suppress(psutil.Error, OSError):
            self._family += psutil.Process(pid).children(recursive=True)
        with contextlib.suppress(OSError):
            for other in psutil.pids():
                with contextlib.suppress(psutil.Error, OSError):
                    if other != pid and os.getsid(other) == pid:
                        self._family.append(psutil.Process(other))

    def exits_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(max(seconds, 0))
        return self._child.returncode is not None

    def end(self) -> int:
        """Kill what is left. Returns its exit status, which is minus the signal if one ended it."""
        group = self._child.pid  # While it has members, its number can't be reused.
        if self._child.returncode is None:
            self._child.send_signal(signal.SIGSTOP)  # So that it starts no more.
            self.find_family()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
        killed = [each for each in self._family if _kill(each)]
        status = self._child.wait()
        # In a container's first process, the orphans are now this one's children.
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-group, 0)
        for each in killed:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(each.pid, 0)
        with _starting:
            _live.discard(self)
            self._lock.call(self._close)
        return status

    def disown(self) -> None:
        """In a forked child."""
        self._close()
        self.channel.close()
        self._child.returncode = 0

    def _close(self) -> None:
        os.close(self._lifeline)
        self._bell.close()
        self._ringer.close()


def _interpreter_flags() -> list[str]:
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    for name, value in {**sys._xoptions, "faulthandler": True}.items():
        flags += ["-X", name if value is True else f"{name}={value}"]
    if getattr(sys.__stdout__, "write_through", False):
        flags.append("-u")
    return [*flags, "-P"]  # Or `-c` would put the current directory on its path as it starts.


def _kill(process: psutil.Process) -> bool:
    try:
        process.kill()  # It checks that the number is still that process's.
    except (psutil.Error, OSError):
        return False
    return True


def _after_fork_in_child() -> None:
    global _starting
    _starting = threading.RLock()
    for process in list(_live):
        process.disown()
    _live.clear()


os.register_at_fork(
    before=lambda: _starting.acquire(),
    after_in_parent=lambda: _starting.release(),
    after_in_child=_after_fork_in_child,
)
