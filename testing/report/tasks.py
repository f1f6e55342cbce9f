"""Where a program's tasks stand, in words."""

import collections
import itertools
import textwrap
from collections.abc import Sequence

from millstream.scheduler import statistics
from millstream.streams.engine.engine import Engine
from millstream.testing.loops.protocol import Loop
from millstream.testing.places import cite, whereabouts

_MOST_TASKS = 20
_MOST_DEVICES = 8


def standstill(loop: Loop, engines: Sequence[Engine]) -> str:
    places = [place for task in loop.tasks() if (place := whereabouts(loop.coroutine(task)))]
    alike = collections.Counter(f"  {place.name}() waits at {place}" for place in places)
    lines = []
    for line, count in itertools.islice(alike.items(), _MOST_TASKS):
        text = line.replace("\n", "\n    ")
        lines += [text] * count if count <= 2 else [text, f"  ... and {count - 1} more like it."]
    if rest := sum(itertools.islice(alike.values(), _MOST_TASKS, None)):
        lines.append(f"  ... and {rest} more async tasks.")
    lines += [f"  A thread waits at {cite(site)}" for site in loop.blocked_threads()[:_MOST_TASKS]]
    if engines:
        lines.append(unfinished(engines) or "No task on a stream is unfinished.")
    return "\n".join(lines)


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
