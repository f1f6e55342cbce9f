"""Where a program's tasks stand, in words."""

import textwrap
from collections.abc import Sequence

from trio.lowlevel import Task

from millstream.base.sites import Site, quote
from millstream.scheduler import statistics
from millstream.streams.core import Core

_NOT_THE_PROGRAM = ("trio", "millstream", "contextlib")
_MOST_TASKS = 20
_MOST_DEVICES = 8


def whereabouts(task: Task) -> tuple[str, Site] | None:
    """The name of the program's function that the task runs, and the line where it is."""
    frames = [
        frame
        for frame, _ in task.iter_await_frames()
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_PROGRAM
    ]
    return (frames[0].f_code.co_name, (frames[-1].f_code, frames[-1].f_lasti)) if frames else None


def standstill(tasks: Sequence[Task], cores: Sequence[Core]) -> str:
    places = [place for task in tasks if (place := whereabouts(task)) is not None]
    lines = [f"  {name}() waits at {quote(site)}" for name, site in places[:_MOST_TASKS]]
    if len(places) > _MOST_TASKS:
        lines.append(f"  ... and {len(places) - _MOST_TASKS} more async tasks.")
    return "\n".join([*lines, unfinished(cores) or "No task on a stream is unfinished."])


def unfinished(cores: Sequence[Core]) -> str:
    """Each device's `describe()`, or nothing if none has an unfinished task."""
    busy = [core for core in cores if next(core.unfinished(), None) is not None]
    lines = []
    for core in busy[:_MOST_DEVICES]:
        rank = core.origin.rank
        lines.append(f"On device {core.origin.kind!r}{'' if rank is None else f' of rank {rank}'}:")
        lines.append(textwrap.indent(statistics.describe(core), "  "))
    if len(busy) > _MOST_DEVICES:
        lines.append(f"... and {len(busy) - _MOST_DEVICES} more devices.")
    return "\n".join(lines)
