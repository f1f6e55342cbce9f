import json

import pytest

import millstream as ms
from support.traces import Script, eventful, kernel, write_events


def rank_file(path, rank, arrivals, clock_error_us):
    """Collectives that all ranks have joined at 100, 200 and so on, seen a microsecond later."""
    script = Script()
    stream = script.stream("talk", rank)
    for number, arrival in enumerate(arrivals, 1):
        joined = 100 * number + 1
        script.task(stream, "sum", arrival, joined + 5, joined=joined, meeting=str(number))
    document = json.loads(script.trace.save(path)[0].read_text())
    document["millstream"]["epoch_ns"] = 10**18 + round(clock_error_us * 1000)
    path.write_text(json.dumps(document))
    return path


@pytest.mark.parametrize("error", [0, 0.5, 40, -3e6, 7e9])
def test_collectives_correct_the_ranks_wall_clocks(tmp_path, error):
    late_first = rank_file(tmp_path / "1.json", 1, [100, 180], error)
    late_second = rank_file(tmp_path / "0.json", 0, [30, 200], 0)
    trace = ms.load_trace(late_first, late_second)
    starts = [task.start_us for task in trace.tasks()]
    assert starts == pytest.approx([30, 200, 100, 180], abs=1)
    assert trace.summary().straggler == 1
    assert [list(task.after.values()) for task in trace.tasks()] == [["peers"], [], [], ["peers"]]


def test_a_file_for_each_rank_merges_back(tmp_path):
    trace = eventful()
    paths = trace.save(tmp_path / "{other}-{rank}.json")
    assert [path.name for path in paths] == ["{other}-0.json", "{other}-1.json"]
    assert [rank.rank for rank in ms.load_trace(paths[1]).summary().ranks] == [1]
    assert ms.load_trace(*paths).summary().ranks == trace.summary().ranks


def test_the_launcher_names_the_rank_of_a_process_without_one(tmp_path, monkeypatch):
    monkeypatch.setenv("PMI_RANK", "3")
    with ms.trace() as trace:
        pass
    assert trace.save(tmp_path / "{rank}.json") == [tmp_path / "3.json"]


def torch_rank(folder, rank, events, **fields):
    return write_events(folder / f"{rank}.json", events, distributedInfo={"rank": rank}, **fields)


def test_foreign_collectives_are_matched_by_name_and_order(tmp_path):
    early = torch_rank(tmp_path, 4, [kernel("ncclSum", 1000, 100)], baseTimeNanoseconds=0)
    late = torch_rank(tmp_path, 9, [kernel("ncclSum", 70, 30)], baseTimeNanoseconds=1_000_000)
    summary = ms.load_trace(late, early).summary()
    assert [(rank.rank, rank.kept_waiting_us) for rank in summary.ranks] == [(4, 0), (9, 70)]


@pytest.mark.parametrize("starts", [[50, 70], [200]], ids=["more often", "at another time"])
def test_foreign_collectives_that_do_not_evidently_meet_name_no_straggler(tmp_path, starts):
    one = torch_rank(tmp_path, 0, [kernel("ncclSum", 0, 100), kernel("work", 100, 200)])
    other = torch_rank(tmp_path, 1, [kernel("ncclSum", start, 10) for start in starts])
    summary = ms.load_trace(one, other).summary()
    assert summary.straggler is None
    assert any("No straggler" in note for note in summary.notes)


def test_files_without_ranks_get_free_ones_and_unrelated_clocks_are_reported(tmp_path):
    named = torch_rank(tmp_path, 0, [kernel("a", 0, 10)])
    unnamed = write_events(tmp_path / "x.json", [kernel("b", 1.7e15, 20)])
    summary = ms.load_trace(unnamed, named).summary()
    assert [(rank.rank, rank.streams[0].busy_us) for rank in summary.ranks] == [(0, 10), (1, 20)]
    assert summary.duration_us == 20
    assert any("share no time" in note for note in summary.notes)


def test_successive_files_of_one_rank_continue_its_streams(tmp_path):
    paths = [
        write_events(tmp_path / f"{ts}.json", [kernel("a", ts, 10)], distributedInfo={"rank": 2})
        for ts in (0, 500)
    ]
    summary = ms.load_trace(*paths).summary()
    [stream] = summary.ranks[0].streams
    assert (stream.tasks, stream.busy_us, summary.duration_us) == (2, 20, 510)
