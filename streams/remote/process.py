"""A worker process, as its parent holds it.

It is started as a plain subprocess. Each of multiprocessing's own ways would either fork a process
that has threads, or import the main module again and leave a helper process behind.
"""

import contextlib
import os
import signal
import subprocess
import sys
import weakref
from multiprocessing import connection

from millstream.base.errors import DeviceError
from millstream.streams.remote.channel import Channel

_START = (
    "import sys; ends = map(int, sys.argv[1:3]); sys.path[:] = sys.argv[3:]; del sys.argv[1:]"
    "\nfrom millstream.streams.remote.child import serve; serve(*ends)"
)
_GRACE = 0.5  # The seconds that an idle process has to run its exit handlers.

_live: "weakref.WeakSet[Process]" = weakref.WeakSet()


class Process:
    """One thread at a time uses it, but any may `kill` it until `end` is called."""

    def __init__(self) -> None:
        self.path = sys.path.copy()
        try:
            with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
                near, far = map(theirs.enter_context, connection.Pipe())
                watched, self._lifeline = connection.Pipe(duplex=False)
                theirs.enter_context(watched)
                ours.enter_context(self._lifeline)
                self.channel = Channel(os.dup(near.fileno()))
                ours.callback(self.channel.close)
                passed = far.fileno(), watched.fileno()
                command = [sys.executable, "-X", "faulthandler", "-c", _START]
                self._child = subprocess.Popen(
                    [*command, *map(str, (*passed, *self.path))],
                    stdin=subprocess.DEVNULL,
                    pass_fds=passed,
                    start_new_session=True,  # So Ctrl-C misses it, and a kill takes its children.
                )
                ours.pop_all()
        except OSError as error:
            raise DeviceError(
                f"No worker process could be started ({error}). Lower the queue's concurrency, or "
                "raise the system's limit on processes or on open files."
            ) from error
        _live.add(self)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)

    def dismiss(self) -> None:
        """Have it exit, if it is idle."""
        self.channel.close()

    def end(self) -> int:
        """Returns its exit status, which is minus the signal if one ended it."""
        self.dismiss()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_GRACE)
        if self._child.returncode is None:
            self.kill()
        status = self._child.wait()
        self.kill()  # Whatever it has started. Their group keeps its number from being reused.
        self._lifeline.close()
        return status

    def _disown(self) -> None:
        self.channel.close()
        self._lifeline.close()
        self._child.returncode = 0  # It is not this process's child.


def _after_fork() -> None:
    for process in list(_live):
        process._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
