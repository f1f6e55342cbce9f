"""A step's figures add up, on generated traces and on every real one."""

import random

import pytest

import millstream as ms
from support.traces import Script, launched, on_host, profile, shared, steps_of

END = 400


def assert_adds_up(trace):
    summary = trace.summary()
    ns = pytest.approx(0, abs=1e-4)
    for rank in summary.ranks:
        devices = max(len({stream.device for stream in rank.streams}), len(rank.threads), 1)
        for step in rank.steps:
            parts = *step.idle_by_reason_us.values(), *step.causes_us.values()
            assert all(part > 0 for part in parts) and step.busy_us >= 0, step
            assert step.busy_us + step.idle_us - step.duration_us == ns, step
            assert sum(step.idle_by_reason_us.values()) - step.idle_us == ns, step
            assert sum(step.causes_us.values()) - step.pace_us == ns, step
            times = [summary.start_us, step.start_us, step.pace_start_us]
            times += [step.pace_start_us + step.pace_us, step.start_us + step.duration_us]
            times = [round(each, 3) for each in (*times, summary.start_us + summary.duration_us)]
            assert times == sorted(times), step
            assert round(step.compute_us, 3) <= round(devices * step.busy_us, 3), step
            assert step.exposed_communication_us <= step.communication_us, step
            assert step.communication_us <= devices * step.duration_us, step
        for series in rank.series:
            assert series.median_us <= series.p99_us <= series.max_us
    assert str(summary)


def with_crops(trace, chance):
    summary = trace.summary()
    yield trace
    for _ in range(2):
        times = sorted(summary.start_us + chance.random() * summary.duration_us for _ in range(2))
        yield trace.crop(*times)


def generated_service(chance):
    """A trace, and for each request the microseconds that it lasts and those of its own work."""
    script = Script()
    streams = [script.stream("serial"), script.stream("pool", concurrent=True)]
    free, tasks, expected, spans = dict.fromkeys(streams, 0), [], {}, []
    for number in range(chance.randint(1, 8)):
        opened = chance.randrange(100)
        closed = opened + chance.randint(1, 100)
        spans.append(script.span(f"request {number}", opened, closed))
        expected[spans[-1].name] = set(range(opened, closed)), set()

    submits = [
        (chance.randrange(span.opened, span.closed, 1000) // 1000, span)
        for span in spans
        for _ in range(chance.randrange(3))
    ]
    for submitted, span in sorted(submits, key=lambda each: each[0]):
        stream = chance.choice(streams)
        causes = [task for task in tasks[-1:] if task.track is not stream and chance.random() < 0.3]
        earliest = max([submitted, free[stream], *(task.ended // 1000 for task in causes)])
        start = earliest + chance.randrange(5)
        end = start + chance.randrange(20)
        free[stream] = 0 if stream.concurrent else end
        more = {"submitted": submitted, "after": [(cause, "data") for cause in causes]}
        if chance.random() < 0.3:
            served = [each for each in spans if each.opened <= 1000 * submitted < each.closed]
            items = [script.item(each, each.opened // 1000, submitted) for each in served]
            script.batch(stream, "batch", start, end, items, **more)
        else:
            served = [span]
            tasks.append(script.task(stream, "task", start, end, span=span, **more))
        for lasts, works in (expected[each.name] for each in served):
            lasts.update(range(min(lasts), end))
            works.update(range(start, end))
    for since in chance.sample(range(0, END, 40), chance.randrange(4)):
        script.stall(since, since + chance.randint(1, 39))
    return script.trace, expected


@pytest.mark.parametrize("seed", range(4))
def test_on_generated_services(seed, tmp_path):
    chance = random.Random(seed)
    for _ in range(15):
        trace, expected = generated_service(chance)
        assert {step.name: (step.duration_us, step.busy_us) for step in steps_of(trace)} == {
            name: (len(lasts), len(works)) for name, (lasts, works) in expected.items()
        }
        assert ms.load_trace(*trace.save(tmp_path / "t.json")).summary() == trace.summary()
        predicted = [trace.what_if({"": chance.choice([0, 0.5, 3])})] if trace.tasks() else []
        for each in (*with_crops(trace, chance), *predicted):
            assert_adds_up(each)


@pytest.mark.parametrize("seed", range(4))
def test_on_generated_profiles(seed, tmp_path):
    chance = random.Random(seed)
    for _ in range(10):
        events, free, now = [], dict.fromkeys([7, 8, 9], 0), 1
        for number in range(chance.randint(1, 5)):
            opened = now
            for _ in range(chance.randrange(5)):
                now += chance.randint(1, 10)
                stream, length = chance.choice(list(free)), chance.randint(1, 40)
                start = max(now + chance.randrange(5), free[stream])
                name = chance.choice(["gemm", "gemm", "ncclAllReduce", "Memcpy HtoD"])
                events.append(launched(name, now, start, length, stream=stream))
                free[stream] = start + length
            now += chance.randint(2, 30)
            events.append(
                on_host(f"ProfilerStep#{number}", opened, now - opened, "user_annotation")
            )
        for each in with_crops(profile(tmp_path, *events), chance):
            assert_adds_up(each)


@pytest.mark.filterwarnings("ignore::millstream.TraceWarning")
def test_on_every_real_trace():
    paths = [
        path for path in sorted(shared("traces").glob("*.[js]*")) if "expected" not in path.name
    ]
    with_steps = 0
    for path in paths:
        trace = ms.load_trace(path)
        if not steps_of(trace):
            trace = trace.with_steps("")
        with_steps += bool(steps_of(trace))
        for each in with_crops(trace, random.Random(0)):
            assert_adds_up(each)
    assert with_steps >= 10
