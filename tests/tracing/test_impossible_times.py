"""Times that can't be true are left out of the figures, with a note."""

import pytest

from support.traces import by_name, call, kernel, launched, on_host, profile

NOW = 1_700_000_000_000_000


def steady(origin):
    """Ten kernels of 80 us, which end 990 us after the first launch."""
    return [launched("gemm", origin + 100 * n, origin + 100 * n + 10, 80) for n in range(10)]


def left_out(trace):
    return [note for note in trace.summary().notes if note.startswith("Left out")]


@pytest.mark.parametrize(
    ("origin", "start", "length", "fault"),
    [
        (NOW, 0, 0, "failed to record"),
        (NOW, 0, NOW + 500, "failed to record"),
        (NOW, -1, 5, "failed to record"),
        (50_000, 0, 5, "failed to record"),
        (0, 0, 0, "failed to record"),
        (NOW, NOW + 95, -NOW, "end is before the start"),
        (NOW, 2 * NOW, 5, "days off"),
        (NOW, 1234, 5, "days off"),
        (NOW, NOW + 995, NOW, "days off"),
        (NOW, NOW + 95, 50_000, "spans later tasks"),
        (0, 95, 600, "spans later tasks"),
    ],
)
def test_a_task_with_such_times_changes_no_figure(tmp_path, origin, start, length, fault):
    trace = profile(
        tmp_path,
        *steady(origin),
        call("cudaMemcpyAsync", origin + 50, correlation=5),
        kernel("Memcpy DtoH", start, length, category="gpu_memcpy", correlation=5),
    )
    summary = trace.summary()
    assert (summary.duration_us, summary.ranks[0].streams[0].busy_us) == (990, 800)
    assert [each.name for each in summary.top_kernels] == ["gemm"]
    [note] = left_out(trace)
    assert "1 slice (Memcpy DtoH)" in note and fault in note


def test_a_range_that_such_a_task_has_stretched_does_not_stretch_the_run(tmp_path):
    around = kernel("forward", 9, 50_087, category="gpu_user_annotation")
    trace = profile(tmp_path, *steady(0), kernel("wrong", 95, 50_000), around)
    assert trace.summary().duration_us == 990


def test_a_host_slice_without_a_time_is_left_out_too(tmp_path):
    trace = profile(tmp_path, *steady(NOW), on_host("aten::mm", 0, 0))
    assert trace.summary().duration_us == 990 and left_out(trace)


@pytest.mark.parametrize(
    "events",
    [
        [kernel(f"k{n}", 10 * n, 55) for n in range(10)],
        [kernel("long", 0, 100), kernel("short", 10, 5), kernel("shorter", 20, 1)],
        [kernel(f"k{n}", n, 1 if n else 100, correlation=5) for n in range(10)],
        [kernel(f"k{n}", n, 1 if n else 100, stream=8 if n else 7) for n in range(10)],
        [kernel("empty", 0, 0), kernel("next", 1, 10)],
        [kernel("early", 0, 10), kernel("ten minutes later", 600_000_000, 10)],
        [on_host("aten::mm", NOW, 10), kernel("on another clock", 500, 10)],
    ],
    ids=["overlap", "few inside", "graph", "other stream", "from zero", "pause", "two clocks"],
)
def test_times_that_can_be_true_are_kept(tmp_path, events):
    trace = profile(tmp_path, *events)
    assert set(by_name(trace)) == {event["name"] for event in events if event["cat"] == "kernel"}
    assert left_out(trace) == []
