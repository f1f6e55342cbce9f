"""Whole programs, eagerly and as graphs, against NumPy and Numba."""

import statistics
import time
import warnings

import numba
from harness import Row, duration, interleave, median_round
from programs import LARGE, SELECTING, STEPWISE

import millstream as ms

FLOORS = {"eager": 0.7, "a replay": 2, "a first call": 0.25, "Numba": None}


def on_arrays(function, given):
    def run():
        arrays = [each.copy() for each in given]
        start = time.perf_counter()
        run.result = function(*arrays)
        seconds, run.arrays = time.perf_counter() - start, arrays
        return seconds

    return run


def on_buffers(device, get_function, given):
    async def run():
        buffers = [device.default_stream.upload(each) for each in given]
        await device.synchronize()
        start = time.perf_counter()
        result = get_function()(*buffers)
        await device.synchronize()
        seconds = time.perf_counter() - start
        run.bytes = [(await each.numpy()).tobytes() for each in outputs(buffers, result)]
        return seconds

    return run


def outputs(arguments, result):
    return arguments if result is None else [result]


async def measure(device, function, given, ways=tuple(FLOORS), rounds=9):
    """For each way to run it, its seconds and NumPy's."""
    graph, plain = ms.graph(function), on_arrays(function, given)
    runs = {
        "eager": on_buffers(device, lambda: function, given),
        "a replay": on_buffers(device, lambda: graph, given),
        "a first call": on_buffers(device, lambda: ms.graph(function), given),
        "Numba": on_arrays(numba.njit(function), given),
    }
    times = {}
    for way in ways:
        try:
            with warnings.catch_warnings(action="ignore", category=numba.NumbaPerformanceWarning):
                times[way] = median_round(*await interleave(runs[way], plain, rounds=rounds))
        except numba.TypingError:
            continue
        if way != "Numba":
            expected = [each.tobytes() for each in outputs(plain.arrays, plain.result)]
            assert runs[way].bytes == expected, f"{function.__name__}, {way}"
    return times


async def rows():
    async with ms.open_device() as device:
        for group, floors, kind in ((LARGE | STEPWISE, FLOORS, ""), (SELECTING, {}, " with masks")):
            ratios = {way: [] for way in FLOORS}
            for function, make in group.items():
                yield program_row(
                    function.__name__, await measure(device, function, make()), ratios
                )
            for way, found in ratios.items():
                detail = f"{len(found)} programs, from {min(found):.2g}x to {max(found):.2g}x"
                mean = statistics.geometric_mean(found)
                yield Row(
                    f"the geometric mean{kind}, {way}", mean, "x NumPy", detail, floors.get(way)
                )


def program_row(name, times, ratios):
    """It adds the program's ratio for each way to `ratios`."""
    for way, (ours, theirs) in times.items():
        ratios[way].append(theirs / ours)
    others = [f"{way} {ratios[way][-1]:.2g}x" for way in times if way != "a replay"]
    detail = ", ".join([f"NumPy {duration(times['a replay'][1])}", *others])
    return Row(f"{name}, a replay", ratios["a replay"][-1], "x NumPy", detail, 1)
