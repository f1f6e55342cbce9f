import collections

import pytest
import trio

import millstream as ms
from support import conformance
from support.traces import Script, findings, kernel, launched, on_host, profile, shared, steps_of


def profiler_step(number, start, length):
    return on_host(f"ProfilerStep#{number}", start, length, "user_annotation")


@conformance
async def test_a_step_is_an_outermost_span(device):
    stream = device.stream()
    with ms.trace() as trace:
        for number in range(2):
            with ms.span(f"step {number}"):
                stream.submit(abs, 1)
                with ms.span("inner"):
                    stream.submit(abs, 1)
        await stream.submit(abs, 1)

    assert [(step.name, step.tasks) for step in steps_of(trace)] == [("step 0", 2), ("step 1", 2)]
    assert [task.step for task in trace.tasks()] == ["step 0", "step 0", "step 1", "step 1", ""]
    inner = steps_of(trace.with_steps("^inner$"))
    assert [(step.name, step.tasks) for step in inner] == [("step 0/inner", 1), ("step 1/inner", 1)]


def as_recorded_and_saved(trace, folder):
    return trace, ms.load_trace(*trace.save(folder / "saved.json"))


@conformance
async def test_a_loop_of_spans_with_one_name_gives_separate_steps(device, tmp_path):
    stream = device.stream()
    with ms.trace() as recorded:
        for _ in range(2):
            with ms.span("epoch"):
                for tasks in (1, 2):
                    with ms.span("batch"):
                        for _ in range(tasks):
                            await stream.submit(abs, 1)

    for trace in as_recorded_and_saved(recorded, tmp_path):
        assert [(step.name, step.tasks) for step in steps_of(trace)] == [("epoch", 3)] * 2
        assert steps_of(trace.with_steps("epoch")) == steps_of(trace)
        batches = steps_of(trace.with_steps("batch"))
        assert [(step.name, step.tasks) for step in batches] == [
            ("epoch/batch", tasks) for tasks in (1, 2, 1, 2)
        ]


@conformance
async def test_a_slash_in_a_spans_name_is_not_nesting(device, tmp_path):
    stream = device.stream()
    with ms.trace() as recorded, ms.span("GET /embed"), ms.span("read a/b"):
        await stream.submit(abs, 1)

    for trace in as_recorded_and_saved(recorded, tmp_path):
        assert [(task.step, task.span) for task in trace.tasks()] == [
            ("GET /embed", "GET /embed/read a/b")
        ]
        for pattern, name in ("GET", "GET /embed"), ("^read a/b$", "GET /embed/read a/b"):
            assert [step.name for step in steps_of(trace.with_steps(pattern))] == [name]
        assert steps_of(trace.with_steps("^embed$")) == []


def test_a_step_lasts_while_its_span_is_open_also_before_and_after_all_tasks():
    async def main():
        async with ms.open_device() as device:
            for _ in range(3):
                with ms.span("step"):
                    await trio.sleep(1)
                    await device.default_stream.submit(abs, 1)
                    await trio.sleep(2)

    trace = ms.testing.simulate(main, cost=lambda task: 4).trace
    assert [(step.duration_us, step.idle_by_reason_us) for step in steps_of(trace)] == [
        (7e6, {"host": 3e6})
    ] * 3


def test_each_entry_into_a_span_is_a_step_from_its_opening_to_its_close():
    script = Script()
    stream = script.stream("s")
    script.task(script.stream("other"), "around both", 0, 200)
    for opened in (10, 100):
        outer = script.span("GET /embed", opened, opened + 60)
        inner = script.span("model", opened + 20, opened + 55, outer)
        when = {"submitted": opened + 30, "span": inner}
        script.task(stream, "work", opened + 30, opened + 50, **when)
    steps = [
        (s.name, s.start_us, s.duration_us, s.idle_by_reason_us) for s in steps_of(script.trace)
    ]
    assert steps == [("GET /embed", start, 60, {"host": 40}) for start in (10, 100)]


def test_work_belongs_to_the_step_that_launched_it_from_any_thread(tmp_path):
    trace = profile(
        tmp_path,
        profiler_step(1, 0, 20),
        profiler_step(2, 20, 20),
        kernel("ProfilerStep#1", 10, 190, category="gpu_user_annotation"),
        kernel("from before the profile", 2, 8),
        launched("forward", 5, 10, 90),
        launched("backward", 15, 100, 100, thread=100),
        launched("forward", 25, 200, 50),
        launched("after the steps", 45, 250, 50),
    )
    steps = [(s.name, s.tasks, s.busy_us, s.start_us, s.duration_us) for s in steps_of(trace)]
    assert steps == [("ProfilerStep#1", 2, 190, 10, 190), ("ProfilerStep#2", 1, 50, 200, 50)]


def test_a_steps_time_is_split_into_compute_exposed_communication_and_idling(tmp_path):
    trace = profile(
        tmp_path,
        profiler_step(1, 0, 100),
        profiler_step(2, 100, 100),
        launched("gemm", 9, 10, 50),
        launched("ncclAllReduce", 39, 40, 100, stream=8),
        launched("gemm", 119, 120, 50),
    )
    first, second = steps_of(trace)
    assert (first.compute_us, first.communication_us, first.busy_us) == (50, 100, 130)
    assert first.exposed_communication_us == 60  # The next step's compute hides some too.
    assert (first.duration_us, first.idle_by_reason_us) == (140, {"host": 10})
    assert (second.duration_us, second.idle_by_reason_us) == (100, {"host": 50})
    assert trace.summary().ranks[0].exposed_communication_us == 60


def test_a_step_idles_for_the_reason_that_is_nearest_to_work():
    script = Script()
    main, side, other = map(script.stream, ("main", "side", "other"))
    outside = script.task(other, "outside", 0, 20)
    script.task(side, "outside", 0, 30)
    first = script.task(side, "first", 35, 40, span="step")
    script.task(main, "sum", 40, 100, after=[(first, "data")], joined=50, meeting="m", span="step")
    script.task(other, "late", 110, 120, submitted=110, after=[(outside, "data")], span="step")
    [step] = steps_of(script.trace)
    assert step.idle_by_reason_us == {"data": 30, "worker": 5, "peers": 10, "host": 10}
    assert step.busy_us + step.idle_us == step.duration_us == 120


def test_ranges_of_one_name_are_separate_steps_and_nested_ones_are_not(tmp_path):
    ranges = [on_host("decode", *times, "user_annotation") for times in [(0, 50), (5, 9), (50, 50)]]
    trace = profile(tmp_path, *ranges, launched("a", 6, 7, 3), launched("a", 60, 61, 4))
    assert steps_of(trace) == []
    assert [step.busy_us for step in steps_of(trace.with_steps("dec"))] == [3, 4]
    assert "No steps: no span or range matches 'x'." in trace.with_steps("x").summary().notes


def test_a_crop_keeps_the_step_of_work_that_was_launched_before_it(tmp_path):
    trace = profile(tmp_path, profiler_step(1, 0, 10), launched("a", 5, 50, 100))
    assert [(step.name, step.busy_us) for step in steps_of(trace.crop(100))] == [
        ("ProfilerStep#1", 50)
    ]


def run_ahead(*lengths, names=None):
    """A host that submits all its steps at once, each with an upload that runs right away."""
    script, now = Script(), 10
    copy, compute = script.stream("copy"), script.stream("compute")
    for number, length in enumerate(lengths):
        span = names[number] if names else f"step {number}"
        script.task(copy, "upload", number, number + 1, category="copy", span=span)
        script.task(compute, "work", now, now + length, span=span)
        now += length
    return script.trace


def test_the_step_that_stands_out_is_named_with_the_cause():
    trace = run_ahead(100, 100, 300, 100, 100)
    finding = findings(trace)["slow_step"]
    assert finding.text.startswith("step 2 stands out: it had a pace of 300.0 us, 3.0 times the")
    assert finding.text.endswith("200.0 us more of compute, above all in work on compute.")
    assert finding.step == steps_of(trace)[2].id
    assert "step 2  *" in str(trace.summary())


def test_steps_of_another_kind_do_not_stand_out():
    trace = run_ahead(900, 100, 105, 100, names=["warm up", "step 1", "step 2", "step 3"])
    assert list(findings(trace)) == ["steps"]
    assert "The slowest of 3 is step 2" in findings(trace)["steps"].text


def test_of_ranks_that_are_slow_together_the_one_that_worked_is_named():
    script, now = Script(), 0
    streams = script.stream("s", 0), script.stream("s", 1)
    for number, length in enumerate([10, 90, 10]):
        common = {"span": f"step {number}", "submitted": now}
        for stream, own in zip(streams, (10, length), strict=True):
            script.task(stream, "work", now, now + own, **common)
            meeting = {"joined": now + length, "meeting": str(number)}
            script.task(stream, "sum", now + own, now + length + 5, **meeting, **common)
        now += length + 5
    assert findings(script.trace)["slow_step"].text.startswith("step 1 of rank 1 stands out")


def test_steps_that_prefetch_last_from_their_first_work_and_are_compared_by_their_pace(tmp_path):
    events = []
    for number, (fetched, length) in enumerate([(5, 100), (15, 100), (190, 110), (200, 100)]):
        start = 10 + 100 * number + 10 * (number == 3)
        events += [
            profiler_step(number, number, 1),
            launched("Memcpy HtoD", number, fetched, 5, taking=0.1, stream=8),
            launched("gemm", number + 0.5, start, length, taking=0.1),
        ]
    trace = profile(tmp_path, *events)
    assert [(step.duration_us, step.busy_us, step.pace_us) for step in steps_of(trace)][1:] == [
        (195, 105, 100),
        (130, 115, 110),
        (220, 105, 100),
    ]


def test_the_slowest_step_of_a_real_run_that_prefetches():
    summary = ms.load_trace(shared("traces/kineto_diff_after.json.gz")).summary()
    paces = [step.pace_us / 1000 for step in summary.ranks[0].steps]
    # The main stream waited 1.5 ms for the first kernel of the fourth, which then took 121.6.
    assert paces == pytest.approx([118.1, 117.1, 114.8, 123.1, 116.7, 116.1], abs=0.05)
    assert "The slowest of 6 is ProfilerStep#1012" in summary.findings[0].text


def test_a_loop_that_runs_ahead_does_not_blame_the_step_that_awaits_them_all():
    script = Script()
    stream = script.stream("compute")
    for number in range(5):
        span = script.span(f"step {number}", number, 500 if number == 4 else number + 1)
        script.task(stream, "work", 100 * number, 100 * number + 100, submitted=number, span=span)
    assert [step.pace_us for step in steps_of(script.trace)] == [100] * 5
    assert list(findings(script.trace)) == ["steps"]


def test_the_empty_step_that_a_profiler_opens_as_it_stops_is_not_compared(tmp_path):
    steps = profiler_step(1, 0, 500), profiler_step(2, 500, 4)
    trace = profile(tmp_path, *steps, launched("gemm", 1, 2, 490))
    assert (len(steps_of(trace)), findings(trace)) == (2, {})


def test_work_on_another_stream_that_the_next_step_waits_for_counts_towards_the_pace():
    script, now = Script(), 0
    compute, talk = script.stream("compute"), script.stream("talk")
    for number, exchange in enumerate([10, 10, 60, 10]):
        more = {"submitted": now, "span": script.span(f"step {number}", now, now + 1)}
        script.task(compute, "work", now, now + 70, **more)
        script.task(talk, "sum", now + 70, now + 70 + exchange, meeting=str(number), **more)
        now += 70 + exchange
    assert [step.pace_us for step in steps_of(script.trace)] == [80, 80, 130, 80]
    assert "50.0 us more of exposed communication" in findings(script.trace)["slow_step"].text


def test_a_slow_load_that_prefetching_hides_does_not_change_the_pace():
    script, loaded = Script(), 0
    loader, trainer = script.stream("loader"), script.stream("trainer")
    for number, length in enumerate([1, 1, 1, 20, 1]):
        more = {"submitted": 0, "span": f"step {number}"}
        load = script.task(loader, "load", loaded, loaded := loaded + length, **more)
        start = 1 + 10 * number
        script.task(trainer, "train", start, start + 10, after=[(load, "data")], **more)
    assert [step.pace_us for step in steps_of(script.trace)] == [11, 10, 10, 10, 10]


@pytest.mark.parametrize(
    ("seconds", "awaited_every", "slow"),
    [((4, 10), 4, "train"), ((4, 10), 99, "load"), ((30, 10), 99, "train")],
    ids=["reads its loss", "slow load", "bound by its loader"],
)
def test_the_slow_step_of_a_pipeline_is_found_with_its_task(seconds, awaited_every, slow):
    def load():
        pass

    def train(_):
        with ms.span("forward"):
            pass

    async def program():
        async with ms.open_device() as device:
            loader, trainer = device.stream("loader"), device.stream("trainer")
            for number in range(12):
                with ms.span(f"step {number}"):
                    task = trainer.submit(train, loader.submit(load))
                    if (number + 1) % awaited_every == 0:
                        await task

    def cost(task):
        calls[task.name] += 1
        return 100 if (task.name, calls[task.name]) == (slow, 6) else seconds[task.name == "train"]

    calls = collections.Counter()
    trace = ms.testing.simulate(program, cost=cost).trace
    text = findings(trace)["slow_step"].text
    assert text.startswith("step 5 stands out") and f"above all in {slow} on" in text
    assert len(steps_of(trace)) == 12
