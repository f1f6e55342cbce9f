"""Traces that a release wrote load whole."""

import collections
from pathlib import Path

import millstream as ms

FIXTURES = Path(__file__).parent / "fixtures"


def test_version_1_with_ranks_and_graphs():
    tasks = ms.load_trace(FIXTURES / "version-1-ranks.json").tasks()
    each_rank = {"upload": 1, "step": 1, "reduced": 2, "all_reduce": 2, "download": 3}
    for rank in (0, 1):
        assert collections.Counter(task.name for task in tasks if task.rank == rank) == each_rank
    assert {(task.state, task.span) for task in tasks} == {("ok", "step")}
    assert (tasks[0].shapes, tasks[0].end_us) == ("float64[8, 8]", 63.749)


def test_version_1_with_a_failure_and_unfinished_tasks():
    failed, *others = ms.load_trace(FIXTURES / "version-1-unfinished.json").tasks()
    assert failed.error.startswith("ValueError: invalid literal")
    assert failed.source == 'pin.py:57  bad = a.submit(int, "x")'
    assert sorted(task.state for task in others) == ["queued", "queued", "running", "skipped"]


def test_version_3_with_requests_batches_and_a_stall():
    trace = ms.load_trace(FIXTURES / "version-3.json")
    [rank] = trace.summary().ranks
    assert [item.error for item in trace.tasks()[-1].items] == ["", "ValueError: empty"]
    assert {step.name: step.causes_us for step in rank.steps}["request 9"] == {
        "awaits": 15_000,
        "batch": 20_000,
        "queue": 5_000,
        "work": 800_000,
        "loop_blocked": 60_000,
    }
    [stall] = rank.stalls
    assert stall.total_us == 60_000 and stall.stack[0].endswith("def _submitting_line():")
