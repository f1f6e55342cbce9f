import contextlib
import gzip
import sqlite3

import pytest

import millstream as ms
from support.traces import by_name

SCHEMA = """
    CREATE TABLE rocpd_metadata_0001 (tag, value);
    CREATE TABLE dispatches (pid, stack_id, start, end, name,
                             agent_type_index, stream_id, queue_id);
    CREATE VIEW kernels AS SELECT * FROM dispatches;
    CREATE TABLE memory_copies (pid, stack_id, start, end, name, stream_id,
                                src_agent_type, src_agent_type_index, dst_agent_type_index);
    CREATE TABLE regions (pid, tid, stack_id, start, end, name, category, extdata);
"""
ROWS = """
    INSERT INTO dispatches VALUES
        (50, 2, 10000, 50000, 'gemm', 1, 3, 1),
        (50, 3, 40000, 60000, 'ncclDevKernel_Generic', 1, 0, 2),
        (60, 2, 20000, 30000, 'other process', 0, 3, 1);
    INSERT INTO memory_copies VALUES (50, 4, 50000, 55000, 'HOST_TO_DEVICE', 3, 'CPU', 0, 1);
    INSERT INTO regions VALUES
        (50, 51, 1, 1000, 9000, 'roctxRange', 'MARKER_CORE_RANGE_API', '{"message": "forward"}'),
        (50, 51, 2, 3000, 4000, 'hipLaunchKernel', 'HIP_RUNTIME_API', '{}');
"""


def database(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


def test_kernels_copies_launches_and_ranges_are_read_for_each_process(tmp_path):
    trace = ms.load_trace(database(tmp_path / "50_results.db", SCHEMA + ROWS))
    tasks = by_name(trace)
    assert {name: (t.rank, t.device, t.stream, t.category) for name, t in tasks.items()} == {
        "gemm": (0, "GPU 1", "stream 3", "kernel"),
        "ncclDevKernel_Generic": (0, "GPU 1", "queue 2", "collective"),
        "HOST_TO_DEVICE": (0, "GPU 1", "stream 3", "copy"),
        "other process": (1, "GPU 0", "stream 3", "kernel"),
    }
    gemm = tasks["gemm"]
    assert (gemm.submitted_us, gemm.start_us, gemm.end_us, gemm.span) == (2, 9, 49, "forward")
    assert trace.summary().ranks[0].exposed_communication_us == 10


def test_an_empty_or_damaged_database_says_how_to_record(tmp_path):
    path = database(tmp_path / "50_results.db", SCHEMA)
    with pytest.raises(ms.TraceError, match=r"without kernels.*--runtime-trace"):
        ms.load_trace(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ms.TraceError, match="damaged or unknown rocprofv3 database"):
        ms.load_trace(path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "text",
    [
        b'{\n "rocprofiler-sdk-tool": [{"buffer_records": {"kernel_dispatch": []}}]}',
        b'"Kind","Agent_Id","Kernel_Name","Correlation_Id","Start_Timestamp"\n',
    ],
)
def test_its_other_formats_name_the_option_for_the_database(tmp_path, text, pack):
    (tmp_path / "renamed").write_bytes(pack(text))
    with pytest.raises(ms.TraceError, match=r"rocprofv3 .*--output-format rocpd"):
        ms.load_trace(tmp_path / "renamed")
