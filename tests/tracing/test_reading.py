import gzip
import json
import random
import warnings

import pytest

import millstream as ms
from millstream.tracing.formats import document, source
from support.traces import eventful, kernel

# Each of these looks like the end of an event, or of a string, to a careless reader.
NAMES = ["plain", 'a"},{"b', "back\\", '\\"]}', "é😀", '"traceEvents": [']
EVENTS = [
    kernel(name, 10 * number, 5, nested=[{"a": 1}, {"b": [{}, {}]}])
    for number, name in enumerate(NAMES)
]
DECOY = {"metadata": {"traceEvents": [kernel("decoy", 0, 1)]}}
DOCUMENT = {**DECOY, "traceEvents": EVENTS, "after": [{}, {}], "distributedInfo": {"rank": 5}}
TEXT = json.dumps(DOCUMENT, ensure_ascii=False)
ARRAY = json.dumps(EVENTS)


@pytest.fixture
def load(tmp_path):
    def load(data, **options):
        path = tmp_path / "odd näme [1].txt"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return ms.load_trace(path, **options)

    return load


def names(trace):
    return [task.name for task in trace.tasks()]


@pytest.mark.parametrize("chunk", [4, 61, 400, source.CHUNK])
@pytest.mark.parametrize(
    "data",
    [
        pytest.param(TEXT.encode(), id="plain"),
        pytest.param(TEXT.encode("utf-8-sig"), id="bom"),
        pytest.param(TEXT.encode("utf-16"), id="utf-16"),
        pytest.param(TEXT.encode("utf-16-be"), id="utf-16 without a bom"),
        pytest.param(json.dumps(DOCUMENT, indent=1).replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(TEXT[:-1].encode(), id="no closing brace"),
        pytest.param(gzip.compress(TEXT.encode("utf-16"), mtime=0), id="gzip"),
    ],
)
def test_encodings_and_chunk_boundaries_change_nothing(load, monkeypatch, data, chunk):
    monkeypatch.setattr(source, "CHUNK", chunk)
    monkeypatch.setattr(source, "_PACKED_CHUNK", 100 + chunk)
    trace = load(data)
    assert names(trace) == NAMES
    assert trace.tasks()[0].rank == 5


@pytest.mark.parametrize("ending", ["]", "", ",", ",\n", ",]", ", {}]"])
def test_an_array_may_go_unclosed(load, ending):
    assert names(load(ARRAY[:-1] + ending)) == NAMES


def test_joined_gzip_members_are_one_file(load):
    halves = ARRAY[:100].encode(), ARRAY[100:].encode()
    assert names(load(b"".join(map(gzip.compress, halves)) + bytes(10))) == NAMES


def test_a_file_cut_anywhere_gives_its_whole_events_and_a_warning(load):
    pieces = [json.dumps(event) for event in EVENTS]
    text = '{"traceEvents": [' + ",".join(pieces)
    ends = [text.index(piece) + len(piece) for piece in pieces]
    for length in range(ends[0], len(text), 11):
        with pytest.warns(ms.TraceWarning, match="odd näme.*truncated"):
            assert names(load(text[:length])) == NAMES[: sum(end <= length for end in ends)]


def test_a_truncated_gzip_file_gives_what_it_holds(load):
    packed = gzip.compress(json.dumps([kernel(f"k{n}", n, 1) for n in range(3000)]).encode())
    with pytest.warns(ms.TraceWarning, match="truncated"):
        trace = load(packed[: len(packed) // 2])
    assert 1000 < len(trace.tasks()) < 2000
    assert any("truncated" in note for note in trace.summary().notes)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        (b'"name": "a\x01b\nc"', "a b c"),
        (b'"name": "a\xffb"', "a\ufffdb"),
        (rb'"name": "C:\Users\\x"', r"C:\Users\x"),
        (rb'"name": "\ud800 \ud83d\ude00"', "\ufffd 😀"),
        (b'"name": "NaN", "args": {"rate": NaN, "other": -inf}', "NaN"),
        (b'"name": "k", "args": {"stream": [1], "type": {}}', "k"),
        (b'"name": "k", "args": null', "k"),
        (b'"name": 12', "12"),
    ],
)
def test_faults_that_profilers_are_known_for_are_mended(load, fields, name):
    event = b'{"ph": "X", "cat": "kernel", "ts": 99, "dur": 1, %b}' % fields
    assert names(load(ARRAY[:-1].encode() + b"," + event + b"]")) == [*NAMES, name]


def with_raw_names(*raw_names):
    event = '{"ph": "X", "cat": "kernel", "name": "%s", "ts": 99, "dur": 1, "args": {"stream": 7}}'
    return [event % name for name in raw_names]


@pytest.mark.parametrize("chunk", [7, 300, source.CHUNK])
@pytest.mark.parametrize("place", [0, 3, len(EVENTS)], ids=["first", "middle", "last"])
@pytest.mark.parametrize(
    "name", ['a 3" disk', '"""doc', 'find("]")', 'find("[")', '{"a": "b"}', "E:\\out\\"]
)
def test_a_name_that_was_not_escaped_is_read_as_it_stands(load, monkeypatch, name, place, chunk):
    monkeypatch.setattr(source, "CHUNK", chunk)
    pieces = [json.dumps(event) for event in EVENTS]
    pieces[place:place] = with_raw_names(name)
    tail = '"devices": [{"id": 0}, {"id": 1}], "distributedInfo": {"rank": 5}'
    trace = load(f'{{"traceEvents": [{",".join(pieces)}], {tail}}}')
    assert names(trace) == [*NAMES[:place], name, *NAMES[place:]]
    assert trace.tasks()[0].rank == 5


@pytest.mark.parametrize(
    "fields", ['"ts: 1', 'ts": 1', '"args": {"note": "6" tall"}', '"args": {', '"name": "x"}]"']
)
def test_an_event_beyond_repair_costs_only_itself(load, fields):
    pieces = [json.dumps(event) for event in EVENTS]
    pieces.insert(2, f'{{"ph": "X", {fields}, "pid": 0}}')
    with pytest.warns(ms.TraceWarning, match=r"skipped \d unreadable"):
        assert names(load(f"[{','.join(pieces)}]")) == NAMES


def test_a_list_of_objects_in_the_arguments_is_not_a_list_of_events(load):
    nested = kernel("outer", 0, 1, inner=[kernel("inner", 0, 1)] * 50)
    assert names(load(json.dumps([nested]))) == ["outer"]


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("my run.nsys-rep", "nsys export --type sqlite '.*my run.nsys-rep'"),
        ("host.xplane.pb", "pip install xprof.*trace_viewer.*host.xplane.pb > trace.json"),
        # Only double quotes hold a program together in cmd.exe.
        ("a.xplane.pb", 'python -c "[^"]*TF_PROFILER_TRACE_VIEWER_MAX_EVENTS[^"]*" '),
        ("7_results.pftrace", "rocprofv3 .*--output-format rocpd"),
    ],
)
def test_a_format_that_needs_converting_gets_the_command(tmp_path, name, command):
    (tmp_path / name).write_bytes(bytes(range(10, 200)))
    with pytest.raises(ms.TraceError, match=command):
        ms.load_trace(tmp_path / name)


def test_unreadable_events_are_counted(load):
    odd = [None, kernel("k", "soon", 1), kernel("k", 1e300, 1), kernel("k", [1], 1), {"pid": []}]
    with pytest.warns(ms.TraceWarning, match="skipped 5 unreadable"):
        assert names(load(json.dumps(EVENTS[:2] + odd + EVENTS[2:]))) == NAMES


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b" \n", "is empty"),
        (b"a,b\n1,2\n", "is not a trace"),
        (bytes(range(256)), "is not a trace"),
        (b'{"name": "package"}', "traceEvents"),
        (b'{"traceEvents": 3}', "traceEvents"),
        (b"[1, 2, 3]", "not events"),
        (b'[{"id": 1}]', "not events"),
        (b'{"traceEvents": [{"ph": "X", "na', "truncated"),
        (b"\x1f\x8b" + bytes(20), "damaged gzip"),
        (b"[" * 100_000, "nested"),
        (b'[{"ph": "X", "args": ' + b'{"a":' * 50_000 + b"1" + b"}" * 50_001 + b"]", "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_trace_gets_one_line_naming_the_file(load, data, message):
    with pytest.raises(ms.TraceError, match=f"^[^\n]*odd näme .1..txt: [^\n]*{message}[^\n]*$"):
        load(data)


def test_a_file_may_unpack_only_to_the_limit(load):
    packed = gzip.compress(b"[" + b" " * 3_000_000 + ARRAY[1:].encode())
    with pytest.raises(ms.TraceError, match=r"2,000,000 bytes.*--max-bytes"):
        load(packed, max_bytes=2_000_000)
    assert names(load(packed)) == NAMES


def test_a_file_that_looks_too_big_is_measured_before_it_is_parsed(load, monkeypatch):
    monkeypatch.setattr(source, "_PACKED_CHUNK", 500)
    padded = b"[" + b" " * 2_000_000 + json.dumps(EVENTS * 200)[1:].encode()
    assert len(load(gzip.compress(padded), max_bytes=len(padded)).tasks()) == 1200

    monkeypatch.setattr(source, "_BOMB_SAMPLE", 100_000)
    with pytest.raises(ms.TraceError, match=r"on course.*limit"):
        load(gzip.compress(padded), max_bytes=len(padded) // 2)


def test_an_event_without_end_is_not_held_for_ever(load, monkeypatch):
    monkeypatch.setattr(document, "MAX_PIECE", 1 << 20)
    with pytest.raises(ms.TraceError, match="no event ends"):
        load(gzip.compress(b'[{"name": "' + b"a" * 5_000_000))


@pytest.mark.parametrize("ours", [True, False])
def test_a_corrupted_file_is_read_or_refused_but_never_crashes(load, tmp_path, ours):
    text = eventful().save(tmp_path / "t.json")[0].read_bytes() if ours else TEXT.encode()
    generator = random.Random(0)
    junk = [b"", b'"', b"}", b"]", b"-", b"9" * 13, b"9" * 25, b"e99", b"null", b"\\", b"\xff"]
    loaded = 0
    for _ in range(120):
        data = bytearray(text)
        for _ in range(3):
            place = generator.randrange(len(data))
            data[place : place + generator.randrange(3)] = generator.choice(junk)
        try:
            with warnings.catch_warnings(action="ignore", category=ms.TraceWarning):
                trace = load(bytes(data))
        except ms.TraceError:
            continue
        loaded += 1
        assert str(trace.summary()) and trace._repr_html_()
        assert str(trace.diff(trace.what_if({".": 0.5})))
    assert loaded > 40


@pytest.mark.parametrize("paths", [(), (["a.json"],), (3,)])
def test_load_trace_wants_paths(paths):
    with pytest.raises(ms.UsageError, match="paths"):
        ms.load_trace(*paths)
