"""`trace`, `load_trace`, and the `Trace` that both give."""

import collections
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from millstream.base.errors import UsageError
from millstream.tracing import records
from millstream.tracing.capture import capture
from millstream.tracing.formats.saving import save
from millstream.tracing.timeline import Timeline


class Trace:
    """A timeline of tasks, from `trace()` or `load_trace()`.

    A recorded trace can be read at any time and from any thread, and shows each task as it then is.
    """

    def __init__(self, read: Callable[[], Timeline]) -> None:
        self._read = read

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Writes Chrome trace JSON (`.json`, `.json.gz`) or a page (`.html`), atomically.

        With `{rank}` in the path, each rank gets a file of its own. Returns the files written.
        """
        return save(self._read(), path)


@contextlib.contextmanager
def trace(*, last: int | None = None) -> Iterator[Trace]:
    """Records the tasks that are submitted inside the block, on every device in the process.

    With `last`, only that many of the latest are kept, so that a server can record for ever.
    """
    if last is not None and (type(last) is not int or last < 1):
        raise UsageError(f"last must be a positive number of tasks or None, not {last!r}")
    # A task allocates once and frees once, as a rule.
    log = records.Log(collections.deque(maxlen=last), collections.deque(maxlen=last and 2 * last))
    opened = time.perf_counter_ns()
    records.active.append(log)
    try:
        yield Trace(lambda: capture(log, opened))
    finally:
        records.active.remove(log)
