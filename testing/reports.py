"""Where a program's tasks stand, in words."""

import textwrap
from collections.abc import Sequence

from trio.lowlevel import Task

from millstream.base.sites import Site, quote
from millstream.scheduler import statistics
from millstream.streams.engine.engine import Engine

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


def standstill(tasks: Sequence[Task], engines: Sequence[Engine]) -> str:
    places = [place for task in tasks if (place := whereabouts(task)) is not None]
    lines = [f"  {name}() waits at {quote(site)}" for name, site in places[:_MOST_TASKS]]
    if len(places) > _MOST_TASKS:
        lines.append(f"  ... and {len(places) - _MOST_TASKS} more async tasks.")
    return "\n".join([*lines, unfinished(engines) or "No task on a stream is unfinished."])


def unfinished(engines: Sequence[Engine]) -> str:
    """Each device's `describe()`, or nothing if none has an unfinished task."""
    busy = [engine for engine in engines if engine.busy_lanes()]
    lines = []
    for engine in busy[:_MOST_DEVICES]:
        rank = engine.origin.rank
        lines.append(
            f"On device {engine.origin.kind!r}{'' if rank is None else f' of rank {rank}'}:"
        )
        lines.append(textwrap.indent(statistics.describe(engine), "  "))
    if len(busy) > _MOST_DEVICES:
        lines.append(f"... and {len(busy) - _MOST_DEVICES} more devices.")
    return "\n".join(lines)
