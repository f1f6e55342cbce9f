import functools
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import millstream as ms
from millstream.testing.run.stage import leaves

GALLERY = Path(__file__).parents[2] / "examples/gallery"
EXAMPLES = {path.stem: runpy.run_path(str(path)) for path in sorted(GALLERY.glob("[a-z]*.py"))}
each_example = pytest.mark.parametrize("name", EXAMPLES)

REPLAY_ALL = """
import json, runpy, sys
import millstream as ms
from millstream.testing.run.stage import leaves

raised = {}
for path, schedule in json.loads(sys.argv[1]).items():
    try:
        ms.testing.replay(runpy.run_path(path)["buggy"], schedule)
    except Exception as error:
        raised[path] = type(leaves(error)[0]).__name__
print(json.dumps(raised))
"""


@functools.cache
def find(name):
    """The schedule, and the types of the error and of its first leaf."""
    example = EXAMPLES[name]
    with pytest.raises(ms.testing.ScheduleFailure) as caught:
        ms.testing.explore(example["buggy"], **example.get("OPTIONS", {}))
    cause = caught.value.__cause__
    return caught.value.schedule, type(cause), type(leaves(cause)[0])


@each_example
def test_the_bug_is_found_and_replays_every_time(name):
    example, (schedule, error, leaf) = EXAMPLES[name], find(name)
    assert issubclass(leaf, example["SYMPTOM"])
    assert len(schedule) < 40
    for _ in range(10):
        with pytest.raises(error):
            ms.testing.replay(example["buggy"], schedule)


@each_example
def test_the_mended_twin_passes(name):
    example = EXAMPLES[name]
    assert ms.testing.explore(example["mended"], runs=50, **example.get("OPTIONS", {})).runs == 50


def test_every_bug_replays_in_a_new_process():
    paths = {name: str(GALLERY / f"{name}.py") for name in EXAMPLES}
    schedules = {path: find(name)[0] for name, path in paths.items()}
    output = subprocess.check_output(
        [sys.executable, "-c", REPLAY_ALL, json.dumps(schedules)],
        env={**os.environ, "PYTHONHASHSEED": "12345"},
    )
    expected = {path: EXAMPLES[name]["SYMPTOM"].__name__ for name, path in paths.items()}
    assert json.loads(output) == expected


def test_the_gallery_runs_as_a_script():
    output = subprocess.check_output([sys.executable, GALLERY, "--runs", "5", "lost_slot"])
    assert b"DeadlockError" in output and b"Mended: Runs that passed: 5." in output
