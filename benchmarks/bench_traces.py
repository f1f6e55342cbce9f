"""Recording, summarising and viewing traces."""

import functools
import itertools
import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import trio
from harness import Row, cost, duration, interleave, median_round
from small_adds import hold

import millstream as ms
from millstream import ops

LAUNCHES = 2000
MILLION = 1_000_000
LARGE = 100_000_000
READ_WITH_JSON = "import json, sys; json.load(open(sys.argv[1], 'rb'))"

# A child's peak memory starts from its parent's, so a small process stands between.
REPORT_USAGE = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
assert status == 0
print(time.perf_counter() - start, usage.ru_maxrss)
"""

FRAME_MILLISECONDS = """() => {
    const times = [];
    for (let frame = 0; frame < 40; frame++) {
        const start = performance.now();
        page.view.zoom(0.75);
        page.draw();
        page.painter.context.getImageData(0, 0, 1, 1);  // Waits until it is really drawn.
        times.push(performance.now() - start);
    }
    return times;
}"""


async def rows():
    async for row in recording():
        yield row
    with tempfile.TemporaryDirectory() as folder:
        writers = {
            "PyTorch": write_pytorch,
            "PyTorch with steps and stacks": write_with_stacks,
            "bare": write_bare,
            "own": write_own,
        }
        for name, write in writers.items():
            async for row in summarising(Path(folder), name, write):
                yield row
        async for row in predicting(Path(folder)):
            yield row
        if shutil.which("chromium"):
            path = Path(folder, "million.json")
            write_events(path, itertools.islice(bare_events(), MILLION), math.inf)
            million = Path(folder), ms.load_trace(path), "a million tasks"
            for row in await trio.to_thread.run_sync(viewing, *million):
                yield row


async def recording():
    async with ms.open_device() as device:
        stream = device.default_stream
        x = stream.upload(np.ones(16, "float32"))
        out = device.empty((16,), "float32")
        launches = {
            "out=": lambda: ops.add(x, x, out=out),
            "a pooled output": lambda: ops.add(x, x),
        }
        for (name, launch), queued in itertools.product(launches.items(), (True, False)):

            async def plain(launch=launch, queued=queued):
                release = hold(stream) if queued else lambda: None
                for _ in range(LAUNCHES):
                    launch()
                release()
                await stream.synchronize()

            async def traced(plain=plain):
                with ms.trace():
                    await plain()

            work = f"recording a tiny launch with {name}, {'queued' if queued else 'on the spot'}"
            yield await cost(work, traced, plain, baseline_name="off", ceiling=1.5, per=LAUNCHES)


async def summarising(folder, name, write):
    small, large = folder / "small.json", folder / "large.json"
    await write(small, LARGE // 10)
    await write(large, LARGE)
    peaks = {}

    def measured(key, *arguments):
        def run():
            command = [sys.executable, "-c", REPORT_USAGE, sys.executable, *arguments]
            seconds, peaks[key] = map(float, subprocess.check_output(command).split())
            return seconds

        return run

    ours, theirs, tenth = await interleave(
        measured("ours", "-m", "millstream", "summary", large),
        measured("theirs", "-c", READ_WITH_JSON, large),
        measured("tenth", "-m", "millstream", "summary", small),
        rounds=3,
    )
    work = f"summary of {os.path.getsize(large) / 1e6:.0f} MB, {name}"
    mine, other = median_round(ours, theirs)
    detail = f"{duration(mine)} against {duration(other)}"
    yield Row(work, mine / other, "x the time of json.load", detail, ceiling=1)
    detail = f"{peaks['ours'] / 1024:.0f} MiB against {peaks['theirs'] / 1024:.0f} MiB"
    share = peaks["ours"] / peaks["theirs"]
    yield Row(work, share, "x the memory of json.load", detail, ceiling=0.6)
    mine, other = median_round(ours, tenth)
    detail = f"{duration(mine)} against {duration(other)}"
    yield Row(work, mine / other, "x the time for a tenth", detail, ceiling=10)


async def predicting(folder):
    write_events(
        folder / "launched.json", itertools.islice(launched_events(), 2 * MILLION), math.inf
    )
    traces = {"PyTorch's": ms.load_trace(folder / "launched.json"), "own": await own(MILLION // 2)}
    for name, trace in traces.items():
        predict = functools.partial(trace.what_if, {"kernel_1|add": 0.5})
        work = f"what_if on a million tasks, {name}"
        yield await cost(
            work, predict, trace.summary, baseline_name="of summary", ceiling=3, rounds=3
        )


def viewing(folder, trace, what):
    from playwright.sync_api import sync_playwright

    [page_file] = trace.save(folder / "page.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1440, "height": 900})
        start = time.perf_counter()
        tab.goto(page_file.as_uri())
        tab.wait_for_selector("body[data-ready]")
        opened = time.perf_counter() - start
        frames = tab.evaluate(FRAME_MILLISECONDS)
    size = f"a page of {page_file.stat().st_size / 1e6:.1f} MB"
    slowest = f"the slowest took {max(frames):.0f} ms"
    return [
        Row(f"opening {what} in Chromium", opened, "s", size, ceiling=5),
        Row("a frame while zooming into them", float(np.median(frames)), "ms", slowest, ceiling=33),
    ]


def write_events(path, events, size):
    with open(path, "w") as file:
        written = file.write('{"traceEvents": [\n' + json.dumps(next(events)))
        for event in events:
            written += file.write(",\n" + json.dumps(event))
            if written >= size:
                break
        file.write("\n]}")


def bare_events():
    """Kernels with next to nothing else, which is the most tasks that a file's size allows."""
    generator, now = random.Random(0), 0
    while True:
        stream, length = generator.randrange(8), generator.randrange(1000, 9000)
        name = "ncclKernel_AllReduce" if stream == 7 else f"kernel_{generator.randrange(50)}"
        times = {"ts": now / 1000, "dur": length / 1000}
        place = {"pid": 0, "tid": stream, "args": {"stream": stream}}
        yield {"ph": "X", "cat": "kernel", "name": name, **times, **place}
        now += length + 100


def pytorch_events():
    """For each kernel, as PyTorch writes them: an operator, a launch, and a flow."""
    for number, kernel in enumerate(bare_events(), 1):
        start = round(6_500_000_000_000 + kernel["ts"], 3)
        host = {"ph": "X", "pid": 4037, "tid": 4037, "ts": start - 9}
        shapes = {"External id": number, "Input Dims": [[64, 512], [512, 512]], "Ev Idx": number}
        yield {**host, "cat": "cpu_op", "name": "aten::mm", "dur": 0.9, "args": shapes}
        call = {"External id": number, "cbid": 211, "correlation": number}
        yield {**host, "cat": "cuda_runtime", "name": "cudaLaunchKernel", "dur": 0.5, "args": call}
        yield {**host, "ph": "s", "cat": "ac2g", "name": "ac2g", "id": number}
        launch = {"registers per thread": 96, "grid": [8, 16, 5], "block": [128, 1, 1]}
        yield {**kernel, "ts": start, "args": kernel["args"] | call | launch}


def launched_events():
    """Each kernel with only its launch."""
    return (event for event in pytorch_events() if event["cat"] in ("kernel", "cuda_runtime"))


def events_with_stacks():
    """The same as `pytorch_events`, with a module and a frame around each op, in steps of 100."""
    ops = itertools.count()
    for event in pytorch_events():
        if event["cat"] == "cpu_op":
            step, place = divmod(next(ops), 100)
            around = {"ph": "X", "pid": event["pid"], "tid": event["tid"], "ts": event["ts"]}
            if place == 0:
                yield {
                    **around,
                    "cat": "user_annotation",
                    "name": f"ProfilerStep#{step}",
                    "dur": 400,
                }
            frame = {**around, "cat": "python_function", "args": {"Python id": 100 * step + place}}
            yield {**frame, "name": f"nn.Module: Linear_{place}", "dur": 1}
            yield {**frame, "name": f"model.py({place}): forward", "dur": 0.95}
        yield event


async def write_with_stacks(path, size):
    write_events(path, events_with_stacks(), size)


async def write_bare(path, size):
    write_events(path, bare_events(), size)


async def write_pytorch(path, size):
    write_events(path, pytorch_events(), size)


async def write_own(path, size):
    (await own(5000)).save(path)
    (await own(5000 * size // path.stat().st_size)).save(path)


async def own(pairs):
    """A recording of so many pairs of tasks, in steps of 50 pairs."""
    async with ms.open_device() as device:
        first, second = device.stream("first"), device.stream("second")
        x = first.upload(np.ones(16, "float32"))
        with ms.trace() as trace:
            for pair in range(pairs):
                with ms.span(f"step {pair // 50}"):
                    x = ops.add(ops.multiply(x, 0.5, stream=first), 1, stream=second)
                await second.throttle(1000)
    return trace
