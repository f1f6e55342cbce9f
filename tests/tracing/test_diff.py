import pytest

import millstream as ms
from support.traces import Script, eventful


def run(*steps):
    """Each step is a name, a pause before it, and the lengths of its kernels by name."""
    script, now = Script(), 0
    stream = script.stream("s")
    for span, pause, kernels in steps:
        now += pause
        for name, length in kernels.items():
            script.task(stream, name, now, now + length, submitted=now, span=span)
            now += length
    return script.trace


def test_changes_are_given_by_kernel_step_and_wait_reason_with_the_largest_first():
    before = run(("1", 0, {"same": 50, "gone": 30}), ("2", 5, {"slower": 10}))
    after = run(
        ("1", 0, {"same": 50, "new": 5}), ("2", 20, {"slower": 25}), ("3", 0, {"slower": 1})
    )
    changes = before.diff(after).to_dict()
    assert changes["duration_us"] == [95, 101]
    assert changes["kernels"] == [
        {"name": "gone", "tasks": [1, 0], "total_us": [30, 0]},
        {"name": "slower", "tasks": [1, 2], "total_us": [10, 26]},
        {"name": "new", "tasks": [0, 1], "total_us": [0, 5]},
        {"name": "same", "tasks": [1, 1], "total_us": [50, 50]},
    ]
    steps = [(step["name"], step["duration_us"]) for step in changes["steps"]]
    assert steps == [("1", [80, 55]), ("2", [10, 25]), ("3", [0, 1])]
    assert changes["waits"] == [{"reason": "host", "idle_us": [5, 20]}]
    assert "+16.0 us  +160%  slower (1 -> 2)" in str(before.diff(after))


def test_steps_of_other_iterations_are_compared_in_order():
    before, after = run(("step 4", 0, {"k": 10})), run(("step 90", 0, {"k": 20}))
    [step] = before.diff(after).steps
    assert (step.name, step.busy_us) == ("step 4 -> step 90", [10, 20])


def test_names_cannot_steer_the_terminal():
    text = str(run(("a\x1b[2J", 0, {"b\x07": 1})).diff(Script().trace))
    assert text.replace("\n", "").isprintable() and r"b\x07" in text


def test_diff_wants_a_trace():
    with pytest.raises(ms.UsageError, match="load_trace"):
        eventful().diff("after.json")
