"""Measuring against a peer: in the same run, interleaved, as a median ratio."""

import gc
import inspect
import time

import attrs
import trio


@attrs.frozen
class Row:
    """One line of the results. `figure` is to be at least `floor`, or at most `ceiling`."""

    work: str
    figure: float
    unit: str
    detail: str = ""
    floor: float | None = None
    ceiling: float | None = None

    @property
    def target(self):
        if self.floor is not None:
            return f">= {self.floor:g}"
        return "" if self.ceiling is None else f"<= {self.ceiling:g}"

    @property
    def missed(self):
        below = self.floor is not None and self.figure < self.floor
        return below or (self.ceiling is not None and self.figure > self.ceiling)


async def timed(function):
    """The seconds that a plain or async function takes, or the float that it returns instead."""
    start = time.perf_counter()
    result = function()
    if inspect.isawaitable(result):
        result = await result
    return result if type(result) is float else time.perf_counter() - start


async def interleave(*functions, rounds=21):
    """Each function's seconds in each round, after one round of warm-up. They take turns first."""
    seconds = [[] for _ in functions]
    gc.collect()
    for number in range(rounds + 1):
        order = list(enumerate(functions))
        for position, function in order if number % 2 else reversed(order):
            seconds[position].append(await timed(function))
    return [each[1:] for each in seconds]


def median_round(ours, theirs):
    """The two times of the round whose ratio is the median, so that they agree with the figure."""
    pairs = sorted(zip(ours, theirs, strict=True), key=lambda pair: pair[0] / pair[1])
    return pairs[len(pairs) // 2]


async def speedup(work, ours, peer, *, peer_name, floor=None, per=1, rounds=21):
    """How many times as fast as `peer` `ours` is. Each does `per` items of work in a call."""
    mine, theirs = median_round(*await interleave(ours, peer, rounds=rounds))
    detail = f"{duration(mine, per)} against {duration(theirs, per)}"
    return Row(work, theirs / mine, f"x {peer_name}", detail, floor=floor)


async def cost(work, ours, baseline, *, baseline_name, ceiling=None, per=1, rounds=21):
    """How many times as long as `baseline` `ours` takes."""
    mine, base = median_round(*await interleave(ours, baseline, rounds=rounds))
    detail = f"{duration(mine, per)} against {duration(base, per)}"
    unit = f"x the cost {baseline_name}"
    return Row(work, mine / base, unit, detail, ceiling=ceiling)


async def lateness(go_on):
    """How late 1 ms timers fire, in milliseconds."""
    late = []
    while go_on(late):
        start = time.perf_counter()
        await trio.sleep(0.001)
        late.append((time.perf_counter() - start) * 1e3 - 1)
    return late


def duration(seconds, per=1):
    each = seconds / per
    scale, unit = (1, "s") if each >= 1 else (1e3, "ms") if each >= 1e-3 else (1e6, "µs")
    return f"{each * scale:.3g} {unit}"
