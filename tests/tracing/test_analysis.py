import random

import pytest

import millstream as ms
from support.traces import Script, by_name, eventful, streams_of


def test_idle_time_is_split_by_what_the_first_task_waited_for():
    script = Script()
    other, stream = script.stream("other"), script.stream("stream")
    causes = [script.task(other, "cause", start, start + 100) for start in (0, 100, 200)]
    script.task(stream, "a", 105, 150, submitted=20, after=[(causes[0], "data")])
    script.task(stream, "wait", 200, 200, category="marker", after=[(causes[1], "event")])
    script.task(stream, "b", 200, 230, submitted=30)
    script.task(stream, "c", 300, 400, submitted=40, after=[(causes[2], "pool")], meeting="m",
                joined=390)  # fmt: skip

    figures = streams_of(script.trace)["stream"]
    assert (figures.tasks, figures.busy_us, figures.idle_us) == (3, 85, 315)
    assert figures.idle_by_reason_us == {
        "host": 20, "data": 80, "worker": 5, "event": 50, "pool": 70, "peers": 90
    }  # fmt: skip


@pytest.mark.parametrize("seed", range(20))
def test_busy_time_and_overlap_are_unions_in_any_window(seed):
    generator, script = random.Random(seed), Script()
    queues = [script.stream(name, concurrent=True) for name in "abc"]
    low, high = generator.randrange(40), generator.randrange(60, 100)
    script.task(queues[0], "first", 0, 0)
    script.task(queues[0], "last", 120, 120)
    covered = {key: set() for key in ("a", "b", "c", "kernel", "copy", "collective")}
    for _ in range(25):
        queue, start = generator.choice(queues), generator.randrange(100)
        end = start + generator.randrange(15)
        category = generator.choice(["kernel", "copy", "collective"])
        script.task(queue, "task", start, end, submitted=start // 2, category=category)
        for key in (queue.name, category):
            covered[key] |= set(range(max(start, low), min(end, high)))

    [rank] = script.trace.crop(low, high).summary().ranks
    for stream in rank.streams:
        assert stream.busy_us == len(covered[stream.name])
        assert stream.busy_us + sum(stream.idle_by_reason_us.values()) == high - low
    both, talking = len(covered["kernel"] & covered["collective"]), len(covered["collective"])
    assert rank.overlap_pct == (pytest.approx(100 * both / talking) if talking else None)


def test_the_critical_path_follows_what_was_waited_for_last():
    script = Script()
    left, right, last = map(script.stream, ("left", "right", "last"))
    quick, slow = script.task(left, "quick", 0, 10), script.task(right, "slow", 0, 50)
    script.task(last, "early", 0, 20)
    script.task(last, "join", 55, 70, after=[(quick, "data"), (slow, "data")])
    script.task(left, "after an await", 80, 90, submitted=80)

    assert [task.name for task in script.trace.critical_path()] == [
        "slow",
        "join",
        "after an await",
    ]
    path = script.trace.summary().critical_path
    assert (path.work_us, path.gaps_us) == (75, {"worker": 5, "host": 10})


def test_the_critical_path_crosses_to_the_rank_that_came_last():
    script = Script()
    early, late = script.stream("s", 0), script.stream("s", 1)
    script.task(early, "quick", 0, 10)
    script.task(late, "slow", 0, 90)
    script.task(early, "all_reduce", 10, 100, joined=90, meeting="m")
    script.task(late, "all_reduce", 90, 99, joined=90, meeting="m")

    summary = script.trace.summary()
    assert [task.name for task in script.trace.critical_path()] == ["slow", "all_reduce"]
    assert summary.straggler == 1
    assert [rank.kept_waiting_us for rank in summary.ranks] == [0, 80]
    assert "Rank 1 kept the others waiting longest: 80.0 us" in str(summary)


def test_in_a_queue_the_path_goes_through_the_task_that_made_room():
    script = Script()
    queue = script.stream("io", concurrent=True)
    script.task(queue, "makes room", 0, 10)
    script.task(queue, "goes on", 0, 25)
    script.task(queue, "third", 10, 30)
    assert [task.name for task in script.trace.critical_path()] == ["makes room", "third"]


def test_a_collective_that_nobody_joins_is_waiting_not_busy():
    script = Script()
    script.task(script.stream("talk"), "barrier", 10, meeting="m")
    script.task(script.stream("other"), "work", 0, 100)
    assert streams_of(script.trace)["talk"].busy_us == 0
    assert by_name(script.trace)["barrier"].waits_us["peers"] == 90


def test_top_kernels_add_up_by_name_and_count_a_replay_once():
    top = [(each.name, each.tasks, each.total_us) for each in eventful().summary().top_kernels]
    assert top[:2] == [("slow", 1, 600), ("parse", 1, 300)]
    assert ("all_reduce", 2, 201) in top and ("replay", 1, 250) in top
    assert "relu" not in [name for name, *_ in top]


def test_a_crop_keeps_true_times_and_survives_saving(tmp_path):
    cropped = eventful().crop(150, 300)
    assert by_name(cropped)["matmul"].start_us == 110
    assert "last" not in by_name(cropped)
    assert streams_of(cropped)["compute"].busy_us == 150
    assert ms.load_trace(*cropped.save(tmp_path / "t.json")).summary() == cropped.summary()


@pytest.mark.parametrize("window", [(5, 1), (2000, None), (None, -1), (float("nan"), 5)])
def test_a_crop_must_meet_the_trace(window):
    with pytest.raises(ms.UsageError, match=r"0\.0 to 1000\.0 us"):
        eventful().crop(*window)


def test_an_empty_trace_has_a_summary():
    with ms.trace() as trace:
        pass
    [rank] = trace.summary().ranks
    assert (rank.rank, rank.overlap_pct, rank.streams) == (0, None, [])
    assert trace.critical_path() is None


def test_names_cannot_steer_the_terminal():
    script = Script()
    script.task(script.stream("a\x1b[2Jb"), "c\x9b\x07\u202e\nd", 0)
    text = str(script.trace.summary())
    assert r"a\x1b[2Jb" in text and r"c\x9b\x07\u202e\nd" in text
    assert text.replace("\n", "").isprintable()


def test_long_names_that_differ_only_in_the_middle_are_told_apart():
    script = Script()
    stream = script.stream("s")
    for start, size in (0, 128), (10, 512):
        name = f"void kernel<{'float, ' * 12}{size}>({'float const*, ' * 9}int)"
        script.task(stream, name, start, start + 10)
    for report in script.trace.summary(), Script().trace.diff(script.trace):
        assert "128>" in str(report) and "512>" in str(report)
