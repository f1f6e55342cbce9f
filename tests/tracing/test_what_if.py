import random

import pytest
import trio

import millstream as ms
from support.traces import Script, by_name, call, eventful, findings, launched, on_host, profile


def duration(trace):
    return trace.summary().duration_us


def times(trace):
    return {task.name: (task.start_us, task.end_us) for task in trace.tasks()}


def heavy(*_):
    pass


def light(*_):
    pass


async def pipeline(device):
    first, second = device.stream(), device.stream()
    for _ in range(6):
        second.submit(heavy, first.submit(light))
    await device.synchronize()


async def fork_and_join(device):
    first, second = device.stream(), device.stream()
    for _ in range(6):
        first.submit(heavy)
        second.submit(light)
        await device.synchronize()


async def throttled(device):
    first, second = device.stream(), device.stream()
    for _ in range(20):
        await second.throttle(3)
        second.submit(heavy, first.submit(light))
    await device.synchronize()


async def queued(device):
    queue = device.queue(concurrency=2)
    for _ in range(8):
        queue.submit(heavy)
    await device.synchronize()


async def busy_host(device):
    stream = device.stream()
    for _ in range(6):
        stream.submit(heavy)
        await trio.sleep(0.02)  # The task is done by then, but the host never waited for it.
    await stream.submit(light)


async def one_step_behind(device):
    first, second = device.stream(), device.stream()
    previous = first.submit(light)
    for _ in range(8):
        latest = second.submit(heavy, first.submit(light))
        await previous
        await trio.sleep(0.002)
        previous = latest


async def awaiting_what_is_done(device):
    stream = device.stream()
    for _ in range(6):
        task = stream.submit(heavy)
        await trio.sleep(0.02)
        await task


def simulated(program, factor):
    async def main():
        async with ms.open_device() as device:
            await program(device)

    def cost(info):
        return 0.015 * factor if info.name == "heavy" else 0.01

    return ms.testing.simulate(main, cost=cost).trace


@pytest.mark.parametrize("factor", [0.25, 1, 3])
@pytest.mark.parametrize(
    "program",
    [pipeline, fork_and_join, throttled, queued, busy_host, one_step_behind, awaiting_what_is_done],
)
def test_it_predicts_the_changed_run(program, factor):
    predicted = simulated(program, 1).what_if({"heavy": factor})
    assert duration(predicted) == pytest.approx(duration(simulated(program, factor)), rel=0.01)


@pytest.mark.parametrize("seed", range(10))
def test_factors_of_one_change_no_time_and_others_break_no_dependency(seed):
    generator, script = random.Random(seed), Script()
    streams = [script.stream(name, concurrent=name == "q") for name in "abq"]
    records, free, now = [], dict.fromkeys(streams, 0), 0
    for number in range(80):
        stream, now = generator.choice(streams), now + generator.choice([0, 0, 1, 40])
        causes = generator.sample(records[-4:], min(len(records), generator.randrange(2)))
        start = max([now, free[stream], *(cause.ended // 1000 for cause in causes)])
        start += generator.choice([0, 0, 2])
        end = start + generator.choice([0, 1, 30])
        free[stream] = 0 if stream.concurrent else end
        after = [(cause, "data") for cause in causes]
        records.append(script.task(stream, f"t{number}", start, end, submitted=now, after=after))

    assert times(script.trace.what_if({"t": 1})) == times(script.trace)
    tasks = script.trace.what_if({"[0-4]$": 3, "[56]$": 0}).tasks()
    for task in tasks:
        before = [other for other in tasks[: task.id] if other.stream == task.stream != "q"]
        before += [tasks[cause] for cause in task.after]
        assert task.start_us >= max([task.submitted_us, *(other.end_us for other in before)])


def host_loop(*, awaits):
    """Three tasks of 10, each of which the host follows with a pause of 30."""
    script = Script()
    stream = script.stream("s")
    for start in (0, 40, 80):
        script.task(stream, "work", start, start + 10, submitted=start)
        if start in awaits:
            script.awaited(stream, start, start + 10)
    return script.trace


@pytest.mark.parametrize(("awaits", "expected"), [([0, 40, 80], 75), ([80], 85), ([], 85)])
def test_the_hosts_own_delays_are_kept_and_its_awaits_are_not(awaits, expected):
    predicted = host_loop(awaits=awaits).what_if({"work": 0.5})
    assert duration(predicted) == expected
    assert predicted.summary().notes == []


def test_the_awaits_of_a_file_that_lacks_them_are_guessed(tmp_path):
    [path] = host_loop(awaits=[]).save(tmp_path / "old.json")
    path.write_text(path.read_text().replace('"has_awaits": true, ', ""))
    [again] = ms.load_trace(path).save(tmp_path / "again.json")
    predicted = ms.load_trace(again).what_if({"work": 0.5})
    assert duration(predicted) == 75
    assert "doesn't record awaits" in str(predicted.summary())


def test_a_collective_waits_for_whichever_rank_is_now_last():
    script = Script()
    for rank, length in (0, 40), (1, 100):
        stream = script.stream("s", rank)
        script.task(stream, f"work {rank}", 0, length)
        script.task(stream, f"sum {rank}", length, 110, joined=100, meeting="m")
    predicted = script.trace.what_if({"work 1": 0.1, "collective": 2})
    assert times(predicted)["sum 1"] == (10, 60)
    assert by_name(predicted)["sum 1"].waits_us == {"peers": 30}
    assert predicted.summary().straggler == 0


def test_tasks_that_shared_one_worker_still_do():
    script = Script()
    first, second = script.stream("first"), script.stream("second")
    script.task(first, "a", 0, 100)
    script.task(second, "b", 101, 150)
    assert times(script.trace.what_if({"a": 0.5}))["b"] == (51, 100)


def test_a_kernel_inside_a_replay_changes_the_replay():
    script = Script()
    script.task(script.stream("s"), "replay", 0, 100, parts=[("add", 0, 40), ("exp", 40, 90)])
    assert duration(script.trace.what_if({"add": 0.5})) == 80
    assert duration(script.trace.what_if({"replay": 2})) == 200


def test_a_profiles_host_goes_on_sooner_after_synchronizing(tmp_path):
    trace = profile(
        tmp_path,
        on_host("ProfilerStep#1", 0, 150, "user_annotation"),
        launched("gemm", 0, 1, 100),
        launched("ncclSum", 2, 103, 20, stream=8),
        call("cudaDeviceSynchronize", 10, 115),
        launched("next", 139, 140, 5),
    )
    predicted = trace.what_if({"gemm": 0.5})
    assert times(predicted) == {"gemm": (1, 51), "ncclSum": (53, 73), "next": (90, 95)}
    assert [step.duration_us for step in predicted.summary().ranks[0].steps] == [100]


def test_another_threads_calls_during_a_wait_do_not_prolong_it(tmp_path):
    polling = call("cudaEventQuery", 90, thread=100)
    trace = profile(
        tmp_path, launched("k", 0, 1, 100), call("cudaDeviceSynchronize", 2, 100), polling
    )
    assert duration(trace.what_if({"k": 0.5})) == 52


def test_only_the_work_inside_the_window_changes():
    script = Script()
    script.task(script.stream("s"), "work", 0, 100)
    assert duration(script.trace.crop(60, 80).what_if({"work": 0.5})) == 10


def test_a_host_that_a_full_launch_queue_held_up_is_not_slow_itself(tmp_path):
    events, now = [], 0
    for number in range(2000):
        returned = max(now + 1, 10 + 100 * (number - 599))  # There is room for 600.
        events.append(launched("k", now, 10 + 100 * number, 100, taking=returned - now))
        now = returned
    assert duration(profile(tmp_path, *events).what_if({"k": 0.5})) == 10 + 100_000


def test_a_host_without_a_device_waits_for_its_ops_and_collectives(tmp_path):
    trace = profile(
        tmp_path,
        on_host("ProfilerStep#1", 0, 120, "user_annotation"),
        on_host("aten::mm", 0, 40),
        on_host("gloo:all_reduce", 42, 50, "user_annotation", thread=100),
        on_host("aten::add_", 100, 10),
    )
    assert duration(trace.what_if({"mm": 0.5})) == 100
    assert duration(trace.what_if({"gloo": 0.2})) == 80


def test_predictions_add_up_and_leave_the_recording_alone():
    trace = host_loop(awaits=[0, 40, 80])
    twice = trace.what_if({"work": 2}).what_if({"work": 2})
    assert findings(twice)["what_if"].text == (
        "With work=4, the run would take 180.0 us instead of the recorded 90.0 us (+100.0%)."
    )
    assert duration(trace) == 90


def test_unfinished_and_absent_tasks_can_be_predicted():
    assert eventful().what_if({}).tasks() == eventful().tasks()
    assert duration(Script().trace.what_if({"a": 2})) == 0


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ({"a": -1}, "from 0 up"),
        ({"a": float("nan")}, "from 0 up"),
        ({"a": "2"}, "from 0 up"),
        ({"a": 1e300, "m": 1e300}, "smaller factors"),
        ({"(": 2}, "not a regular expression"),
        ({3: 2}, "as a string"),
        ("a=2", "factors by pattern"),
    ],
)
def test_bad_factors_are_refused(factors, message):
    with pytest.raises(ms.UsageError, match=message):
        eventful().what_if(factors)


@pytest.mark.parametrize(
    ("pattern", "offer"),
    [
        ("NCCL", r"'\(\?i\)NCCL'\. The nearest names are 'ncclDevKernel_AllReduce',"),
        ("all-reduce", "nearest names are 'ncclDevKernel_AllReduce',"),
        ("sotfmax", "nearest names are 'at::native::softmax_forward',"),
        ("communication", "categories are collective, kernel"),
        ("scale(float*)", r"is written scale\\\(float\\\*\\\)"),
        ("aten::mm", "only slices that are not work"),
    ],
)
def test_a_pattern_that_matches_no_task_is_refused_with_the_nearest_names(tmp_path, pattern, offer):
    names = (
        "gemm",
        "scale(float*)",
        "ncclDevKernel_AllReduce",
        "void at::native::softmax_forward<8>()",
    )
    kernels = (launched(name, n, 10 * n + 5, 10) for n, name in enumerate(names))
    trace = profile(tmp_path, on_host("aten::mm", 0, 9), *kernels)
    with pytest.raises(ms.UsageError, match=offer):
        trace.what_if({"gemm": 2, pattern: 0.5})


def test_only_the_work_of_a_profile_without_a_device_can_be_changed(tmp_path):
    trace = profile(tmp_path, on_host("aten::linear", 0, 9), on_host("aten::addmm", 1, 5))
    with pytest.raises(ms.UsageError, match="nearest names are 'aten::linear'"):
        trace.what_if({"addmm": 0.5})
    with pytest.raises(ms.UsageError, match="has no kernels, functions or copies"):
        profile(tmp_path, on_host("paint", 0, 9, "browser")).what_if({"paint": 0.5})
