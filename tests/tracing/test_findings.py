import json
import re
import subprocess
import sys

import pytest
import trio

import millstream as ms
from support import eventually
from support.traces import Script, by_name, eventful, findings


async def hang(size, submit, waiting, path):
    """Saves a trace once so many of the collectives that `submit` makes are stuck."""

    async def worker(comm):
        await comm.device.default_stream.submit(comm.barrier)
        if (task := submit(comm, comm.device.default_stream)) is not None:
            await task
        await trio.sleep_forever()

    def is_stuck():
        return sum(bool(task.missing_ranks) for task in trace.tasks()[size:]) == waiting and all(
            task.state == "ok" for task in trace.tasks()[:size]
        )

    with ms.trace() as trace:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: ms.run_ranks(worker, size=size))
            await eventually(is_stuck)
            saved = ms.load_trace(*trace.save(path))
            nursery.cancel_scope.cancel()
    return saved


@pytest.mark.parametrize("name", ["hang.json", "{rank}.json"])
async def test_a_hung_collective_names_the_rank_that_never_came(tmp_path, name):
    def submit(comm, stream):
        return None if comm.rank == 2 else stream.submit(comm.barrier)

    saved = await hang(4, submit, 3, tmp_path / name)
    summary = saved.summary()
    assert [(task.missing_ranks, task.after) for task in summary.unfinished] == [([2], {})] * 3
    assert summary.straggler == 2
    assert summary.findings[0].text.startswith("barrier on ranks 0, 1 and 3 waits for rank 2,")
    assert "barrier is running, and waits for rank 2" in str(summary)


async def test_only_the_members_of_a_group_can_be_missing_from_it(tmp_path):
    def submit(comm, stream):
        group = comm.subgroup([5, 1, 2, 3, 4])
        return stream.submit(group.barrier) if comm.rank in (1, 2, 4) else None

    saved = await hang(6, submit, 3, tmp_path / "t.json")
    assert [task.missing_ranks for task in saved.summary().unfinished] == [[3, 5]] * 3


async def test_a_receive_waits_only_for_its_sender(tmp_path):
    def submit(comm, stream):
        group = comm.subgroup([2, 0])
        out = comm.device.empty((1,), "float32")
        return stream.submit(group.recv, src=0, out=out) if comm.rank == 0 else None

    saved = await hang(3, submit, 1, tmp_path / "t.json")
    assert [task.missing_ranks for task in saved.summary().unfinished] == [[2]]


def abandoned(state, end):
    script = Script()
    for rank, start in (0, 10), (2, 20):
        script.task(script.stream("s", rank), "sum", start, end, meeting="world#0", state=state)
    script.task(script.stream("other", 0), "work", 0, 100)
    return script.trace


def test_a_collective_that_timed_out_blames_the_rank_that_did_nothing():
    summary = abandoned("failed", 100).summary()
    assert [rank.kept_waiting_us for rank in summary.ranks] == [0, 170, 0]
    assert summary.findings[0].text == (
        "sum on ranks 0 and 2 waited 90.0 us for rank 1, which never came."
    )


def test_the_wrong_blame_in_a_file_of_version_1_is_dropped(tmp_path):
    [path] = abandoned("running", None).save(tmp_path / "t.json")
    document = json.loads(path.read_text())
    document["millstream"]["version"] = 1
    document["traceEvents"].append({"ph": "f", "name": "peers", "args": {"after": 1, "id": 0}})
    path.write_text(json.dumps(document))
    assert [task.after for task in ms.load_trace(path).tasks()] == [{}, {}, {}]


def test_a_task_that_holds_everything_up_is_a_hang_but_work_in_progress_is_not():
    def stuck_since(start):
        script = Script()
        stream = script.stream("io")
        script.task(stream, "earlier", 0, start)
        script.task(stream, "read", start)
        script.task(stream, "parse", submitted=1000)
        return findings(script.trace)

    assert stuck_since(100)["hang"].text == (
        "read on io is still running after 900.0 us, with 1 task queued."
    )
    assert stuck_since(990) == {}


def test_findings_point_at_the_failure_and_at_the_stragglers_late_arrival():
    trace = eventful()
    failure, straggler = findings(trace)["failure"], findings(trace)["straggler"]
    assert failure.text == "parse on io of rank 0 failed: KeyError: 'é'."
    assert failure.task == by_name(trace)["parse"].id
    [late] = [task for task in trace.tasks() if task.id == straggler.task]
    assert (late.name, late.rank) == ("all_reduce", 1)


def test_long_names_keep_their_ends_and_lose_what_all_kernels_share():
    script = Script()
    for ending in ("Add", "Mul"):
        script.task(script.stream(ending), f"void at::{'long_' * 30}<{ending}>", 0, 10)
    text = str(script.trace.summary())
    assert "<Add>" in text and "<Mul>" in text and "void" not in text


async def test_the_rank_that_raised_is_named_with_its_error_and_its_peers_are_not(tmp_path):
    async def worker(comm):
        if comm.rank == 2:
            await eventually(lambda: sum(bool(task.missing_ranks) for task in trace.tasks()) == 3)
            raise ValueError("bad shard")
        await comm.device.default_stream.submit(comm.barrier)

    with ms.trace() as trace, pytest.raises(ValueError, match="bad shard"):
        await ms.run_ranks(worker, size=4)
    for each in trace, ms.load_trace(*trace.save(tmp_path / "{rank}.json")):
        failure, *others = each.summary().findings
        assert "failure" not in [found.kind for found in others]
        assert re.fullmatch(
            r"Rank 2 failed at test_findings.py:\d+: ValueError: bad shard\.", failure.text
        )
        assert failure.rank == 2


@pytest.mark.parametrize(
    ("statement", "text"),
    [
        ("1 / 0", "The script failed at script.py:3: ZeroDivisionError: division by zero."),
        ("raise ExceptionGroup('all', [KeyError(1)])", "The script failed: KeyError: 1."),
        ("await ms.to_thread(int, 'x')", "int on .* failed: ValueError: invalid literal"),
    ],
)
def test_the_error_that_ended_a_script_is_told_once(tmp_path, statement, text):
    script = tmp_path / "script.py"
    script.write_text(
        f"import asyncio, millstream as ms\nasync def main():\n {statement}\nasyncio.run(main())"
    )
    command = [sys.executable, "-m", "millstream", "run", script]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1
    found = ms.load_trace(tmp_path / "trace.json").summary().findings
    [failure] = [each.text for each in found if each.kind == "failure"]
    assert re.match(text, failure)


def test_a_rank_that_came_after_another_gave_up_is_not_said_never_to_have_come():
    script = Script()
    for rank, start in (1, 0), (0, 20), (3, 5):
        stream = script.stream("s", rank)
        script.task(stream, "sum", start, start + 10, meeting="world#0", state="failed")
    assert findings(script.trace)["hang"].text == (
        "sum on ranks 0, 1 and 3 waited 10.0 us for rank 2, which never came."
    )


def test_a_stall_that_made_a_straggler_comes_before_it_and_names_its_rank():
    script = Script()
    spans = [script.span("step", 0, 100_000, rank=rank) for rank in (0, 1)]
    for rank, start in enumerate([90_000, 0]):
        more = {"joined": 90_000, "meeting": "m", "span": spans[rank]}
        script.task(script.stream("s", rank), "sum", start, 100_000, **more)
    script.stall(0, 90_000, span=spans[1])
    first, second = script.trace.summary().findings
    assert (first.kind, first.rank, second.kind) == ("loop_blocked", 1, "straggler")
    assert "by step of rank 1" in first.text
