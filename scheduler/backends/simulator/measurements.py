"""How long the tasks of a recorded run took."""

import bisect
import collections
import math
import re
import statistics
from typing import TypeAlias

from millstream.base.errors import UsageError
from millstream.tracing.trace import Trace

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

_SHAPE = re.compile(r"\[([\d, ]*)\]")  # As in `float32[4, 3]`.


class Measurements:
    """Means, by name and shapes, since it is sums of them that a prediction is made of."""

    def __init__(self, trace: Trace) -> None:
        samples: dict[tuple[str, Shapes], list[float]] = collections.defaultdict(list)
        tasks = trace.tasks()
        ends = sorted(task.end_us for task in tasks if task.end_us is not None)
        for task in tasks:
            if task.state == "ok" and task.start_us is not None and task.end_us is not None:
                # A simulation makes a collective wait for its peers by itself.
                took = task.end_us - task.start_us - task.waits_us.get("peers", 0)
                # Handing a worker from one task to the next takes time too. A gap that is longer
                # than the task itself was spent waiting for something else.
                earlier = bisect.bisect_right(ends, task.start_us)
                if earlier and task.submitted_us is not None:
                    took += min(took, task.start_us - max(ends[earlier - 1], task.submitted_us))
                samples[task.name, _parse(task.shapes)].append(max(took, 0) / 1e6)
        if not samples:
            raise UsageError(
                "The trace has no task that ran to its end, so there is no cost to take from it. "
                "Submit the tasks inside `with ms.trace()`, and wait for them."
            )
        self._means: dict[str, dict[Shapes, float]] = {}
        for (name, shapes), seconds in samples.items():
            self._means.setdefault(name, {})[shapes] = statistics.fmean(seconds)

    def seconds(self, name: str, shapes: Shapes) -> float | None:
        means = self._means.get(name)
        if means is None:
            return None
        if shapes in means:
            return means[shapes]
        nearest = min(means, key=lambda each: abs(math.log(_size(each) / _size(shapes))))
        # Without shapes on both sides, as for an output of dynamic shape, there is no ratio.
        return means[nearest] * (
            _size(shapes) / _size(nearest) if len(nearest) == len(shapes) else 1
        )


def _parse(text: str) -> Shapes:
    return tuple(tuple(map(int, re.findall(r"\d+", each))) for each in _SHAPE.findall(text))


def _size(shapes: Shapes) -> int:
    return max(1, sum(map(math.prod, shapes)))
