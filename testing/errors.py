"""The errors of testing."""

import re
from pathlib import Path

from millstream.base.errors import MillstreamError


class ScheduleFailure(MillstreamError, AssertionError):
    """A program failed under some schedule. Its error is the `__cause__`."""

    schedule: str
    """What `replay` takes."""
    run: int
    """Which run found it, counting from 1."""
    trace_path: Path | None
    """Where the failing run's trace is, unless it could not be written."""

    def replay_with(self, command: str) -> None:
        """Put another way to replay it in the message."""
        self.args = (re.sub(r"(?m)^(Replay it with:).*", lambda m: f"{m[1]} {command}", str(self)),)


class ReplayDiverged(MillstreamError, RuntimeError):
    """A program took other steps than it did before under the same choices."""


class LeakError(MillstreamError, AssertionError):
    """A program or a test ended and left tasks or memory behind."""


class InjectedFault(MillstreamError, RuntimeError):
    """What a task fails with when `explore(faults=...)` picks it."""
