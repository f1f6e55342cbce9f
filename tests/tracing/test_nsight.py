import contextlib
import os
import sqlite3

import pytest

import millstream as ms
from support.traces import by_name

STRINGS = {1: "gemm", 2: "ncclDevKernel_AllReduce", 3: "cudaLaunchKernel_v7000", 4: "iteration"}
STRINGS[5] = "cudaStreamWaitEvent_v3020"


def process(pid):
    return 1 << 48 | pid << 24


def on_gpu(start, end, call, pid=50, gpu=0, stream=7, **more):
    place = {"globalPid": process(pid), "deviceId": gpu, "streamId": stream}
    return {"start": start * 1000, "end": end * 1000, "correlationId": call, **place, **more}


def on_thread(start, end, pid=50, **more):
    return {
        "start": start * 1000,
        "end": end and end * 1000,
        "globalTid": process(pid) | 51,
        **more,
    }


def export(path, **tables):
    """A name in lower case stands for one of CUPTI's tables."""
    tables.setdefault("StringIds", [{"id": key, "value": text} for key, text in STRINGS.items()])
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        for name, rows in tables.items():
            table = f"CUPTI_ACTIVITY_KIND_{name.upper()}" if name.islower() else name
            columns = list({column: None for row in rows for column in row})
            database.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
            values = [[row.get(column) for column in columns] for row in rows]
            database.executemany(
                f"INSERT INTO {table} VALUES ({','.join('?' * len(columns))})", values
            )
    return path


@pytest.fixture
def run(tmp_path):
    return export(
        tmp_path / "a run?#.sqlite",
        kernel=[
            on_gpu(10, 50, 1, demangledName=1),
            on_gpu(52, 80, 4, stream=8, demangledName=2),
        ],
        memcpy=[on_gpu(80, 90, 5, copyKind=2)],
        memset=[on_gpu(90, 91, 6)],
        graph_trace=[on_gpu(91, 100, 7, graphId=3)],
        cuda_event=[on_gpu(0, 0, 2, eventId=9)],
        synchronization=[on_gpu(6, 7, 3, stream=8, eventId=9, syncType=2)],
        runtime=[
            on_thread(2, 4, correlationId=1, nameId=3),
            on_thread(8, 9, correlationId=4, nameId=3),
        ],
        NVTX_EVENTS=[
            on_thread(0, 20, textId=4),
            on_thread(1, 5, text="aten::mm, seq = 0, op_id = 7, sizes = [[2, 3], [3, 4]]"),
            on_thread(3, None, text="a mark"),
        ],
    )


def test_kernels_copies_launches_and_ranges_are_read(run):
    trace = ms.load_trace(run)
    tasks = by_name(trace)
    assert {name: task.category for name, task in tasks.items()} == {
        "gemm": "kernel",
        "ncclDevKernel_AllReduce": "collective",
        "Memcpy DtoH": "copy",
        "Memset": "copy",
        "CUDA graph 3": "kernel",
    }
    gemm, reduce = tasks["gemm"], tasks["ncclDevKernel_AllReduce"]
    assert (gemm.submitted_us, gemm.start_us, gemm.end_us) == (2, 10, 50)
    assert (gemm.span, gemm.shapes) == ("iteration/aten::mm", "[2, 3], [3, 4]")
    assert (reduce.after, reduce.inferred) == ({gemm.id: "event"}, [])
    [step] = trace.with_steps("iteration").summary().ranks[0].steps
    assert (step.tasks, step.busy_us, step.exposed_communication_us) == (2, 68, 28)


@pytest.mark.parametrize(
    "waits",
    [
        {"synchronization": [on_gpu(6, 7, 3, stream=8, eventId=9, syncType=2)]},
        {"runtime": [on_thread(6, 7, correlationId=3, nameId=5)]},
    ],
)
def test_waits_without_event_records_get_a_note_that_names_the_option(run, tmp_path, waits):
    path = export(tmp_path / "t.sqlite", kernel=[on_gpu(10, 50, 1, demangledName=1)], **waits)
    assert "--cuda-event-trace=true" in str(ms.load_trace(path).summary())
    assert "--cuda-event-trace" not in str(ms.load_trace(run).summary())


def test_a_kernel_without_times_is_left_out_with_a_note(tmp_path):
    kernels = [on_gpu(900, 950, 1, demangledName=1), on_gpu(0, 0, 2, demangledName=1)]
    summary = ms.load_trace(export(tmp_path / "t.sqlite", kernel=kernels)).summary()
    assert summary.duration_us == 50 and "failed to record" in str(summary)


def test_the_file_is_only_read(run):
    before = run.read_bytes(), run.stat().st_mtime_ns
    ms.load_trace(run)
    assert (run.read_bytes(), run.stat().st_mtime_ns) == before
    assert os.listdir(run.parent) == [run.name]


def test_each_process_is_a_rank_with_correlations_of_its_own(tmp_path):
    path = export(
        tmp_path / "t.sqlite",
        kernel=[on_gpu(30, 50, 1, 40, gpu=1, demangledName=2), on_gpu(10, 50, 1, demangledName=2)],
        runtime=[
            on_thread(start, start + 1, pid, correlationId=1, nameId=3)
            for pid, start in [(40, 25), (50, 0), (60, 5)]
        ],
    )
    trace = ms.load_trace(path)
    tasks = [(task.rank, task.device, task.submitted_us) for task in trace.tasks()]
    assert tasks == [(0, "GPU 0", 0), (1, "GPU 1", 25)]
    assert trace.summary().straggler == 1


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({}, "has no CUDA or NVTX events"),
        ({"kernel": [{"start": "soon", "end": 5}]}, "damaged or unknown"),
    ],
)
def test_an_export_without_usable_events_says_what_to_do(tmp_path, tables, message):
    with pytest.raises(ms.TraceError, match=rf"t\.sqlite: .*{message}.*`nsys "):
        ms.load_trace(export(tmp_path / "t.sqlite", **tables))


def test_a_truncated_export_and_another_database_are_refused(run, tmp_path):
    run.write_bytes(run.read_bytes()[:5000])
    with pytest.raises(ms.TraceError, match=r"damaged.*--force-overwrite true"):
        ms.load_trace(run)
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.execute("CREATE TABLE orders (id)")
    with pytest.raises(ms.TraceError, match="not an export of Nsight Systems"):
        ms.load_trace(tmp_path / "shop.db")
