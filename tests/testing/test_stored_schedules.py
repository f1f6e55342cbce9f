"""Schedule strings that a release wrote take the very same steps today."""

import functools
import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest

import millstream as ms
from millstream.testing.run.stage import leaves

HERE = Path(__file__).parent
GALLERY = json.loads((HERE / "fixtures/gallery-version-1.json").read_text())
CORE = json.loads((HERE / "fixtures/core-version-1.json").read_text())
PROCESSES = json.loads((HERE / "fixtures/processes-version-3.json").read_text())
OPS = json.loads((HERE / "fixtures/ops-version-3.json").read_text())
OPS_PROGRAMS = runpy.run_path(str(HERE / "fixtures/ops_programs.py"))
OPTIONS = json.loads((HERE / "fixtures/options-version-4.json").read_text())


@pytest.mark.parametrize("name", GALLERY)
def test_a_gallery_bug_fails_as_it_did_and_its_twin_passes(name):
    example = runpy.run_path(str(HERE.parents[1] / f"examples/gallery/{name}.py"))
    for schedule in GALLERY[name]["buggy"]:
        with pytest.raises(Exception) as caught:
            ms.testing.replay(example["buggy"], schedule)
        assert not isinstance(caught.value, ms.testing.ReplayDiverged)
        assert isinstance(leaves(caught.value)[0], example["SYMPTOM"])
    for schedule in GALLERY[name]["mended"]:
        ms.testing.replay(example["mended"], schedule)


@pytest.mark.parametrize("name", CORE)
def test_a_program_that_uses_everything_does_not_diverge(name):
    programs = runpy.run_path(str(HERE / "test_the_core.py"))
    program = {
        "collectives": lambda: ms.run_ranks(programs["mixed_collectives"], size=3),
        "graphs": programs["graph_replays"],
        "devices": programs["borrowed_and_copied"],
    }.get(name) or functools.partial(programs["generated"], int(name.rpartition("-")[2]))
    for schedule in CORE[name]:
        ms.testing.replay(program, schedule)


def test_a_running_call_in_a_process_is_still_not_cancelled():
    async def program():
        async with ms.open_device() as device:
            queue = device.queue(concurrency=1, executor="process")
            tasks = [queue.submit(abs, -number) for number in range(2)]
            await ms.testing.pause()
            log = [tasks[0].cancel()]
            with anyio.move_on_after(0.1):
                log.append(await queue.run(abs, -2))
            log.append(await tasks[1])
        return " ".join(map(str, log))

    assert {each: ms.testing.replay(program, each) for each in PROCESSES} == PROCESSES


@pytest.mark.parametrize("name", OPS_PROGRAMS["CALLS"])
def test_a_call_that_is_now_other_tasks_fails_as_it_did(name):
    program = functools.partial(OPS_PROGRAMS["racing"], OPS_PROGRAMS["CALLS"][name])
    for schedule in OPS[name]:
        with pytest.raises(AssertionError, match="overtaken"):
            ms.testing.replay(program, schedule)


def test_a_change_from_one_op_to_another_still_diverges():
    program = functools.partial(OPS_PROGRAMS["racing"], lambda x: ms.ops.square(x))
    with pytest.raises(ms.testing.ReplayDiverged):
        ms.testing.replay(program, OPS["square"][0])


def test_only_the_replay_gets_the_old_ops():
    async def flatten_is_a_view():
        async with ms.open_device() as device:
            x = device.zeros(1)
            x.flatten().fill(1)
            return bool(await x.numpy())

    def call(x):
        with ThreadPoolExecutor(1) as outside:
            found.append(outside.submit(anyio.run, flatten_is_a_view).result())
        return x.flatten()

    found = []
    with pytest.raises(AssertionError, match="overtaken"):
        ms.testing.replay(functools.partial(OPS_PROGRAMS["racing"], call), OPS["flatten"][0])
    assert [*found, anyio.run(flatten_is_a_view)] == [False, False]


@pytest.mark.parametrize("key", OPTIONS)
def test_options_are_taken_again_whether_they_are_listed_or_seeded(key):
    program = runpy.run_path(str(HERE / "fixtures/options_programs.py"))[key.split()[0]]
    for schedule in OPTIONS[key]:
        with pytest.raises(AssertionError):
            ms.testing.replay(program, schedule)
