"""A function gives the same in a process as on a thread, or else a clear error."""

import contextvars
import json
import logging
import os
import subprocess
import sys
import types
import urllib.error
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import millstream as ms
from support import conformance, eventually
from support.processes import LARGE, ONE, Door, holdings, processes, run_script

request_id = contextvars.ContextVar("request_id", default=None)


def local_exception(code):
    class Awkward(OSError):
        def __init__(self, *, code):
            super().__init__(code, "odd")
            self.extra = [code]

    return Awkward(code=code)


def noted(error):
    error.add_note("a note")
    return error


@st.composite
def odd_arrays(draw):
    dtypes = arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.array_dtypes()
    array = draw(arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0)))
    if array.ndim and draw(st.booleans()):
        array = np.repeat(array, 70_000 // max(array.nbytes, 1) + 1, axis=0)
    array = array.transpose(draw(st.permutations(range(array.ndim))))
    steps = [slice(None, None, draw(st.sampled_from([1, 1, 2, -1]))) for _ in array.shape]
    array = array[(*steps, ...)]
    array.flags.writeable = draw(st.booleans())
    return array


numbers = st.integers(0, 40)
exceptions = st.recursive(
    st.one_of(
        st.builds(KeyError, st.text(max_size=3)).map(noted),
        st.builds(OSError, numbers, st.just("text"), st.just("file")),
        st.builds(subprocess.CalledProcessError, returncode=numbers, cmd=st.just("ls")),
        st.builds(subprocess.TimeoutExpired, cmd=st.just("ls"), timeout=numbers),
        st.builds(json.JSONDecodeError, st.just("bad"), st.just("{}"), st.just(1)),
        st.builds(urllib.error.URLError, st.text(max_size=3)),
        st.builds(ImportError, st.just("no"), name=st.just("module")),
        st.builds(lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid")),
        st.builds(local_exception, numbers),
    ),
    lambda inner: st.builds(
        ExceptionGroup, st.just("many"), st.lists(inner, min_size=1, max_size=2)
    ),
    max_leaves=3,
)
large = st.sampled_from([bytes, bytearray, bytes.decode]).map(lambda kind: kind(b"ab" * 50_000))
values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text() | large | odd_arrays() | exceptions,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=5,
)


def portrait(value):
    """All that a program could tell of it."""
    if isinstance(value, np.ndarray):
        fields = [value[name].tobytes() for name in value.dtype.names or ()] or value.tobytes()
        order = value.copy("K").squeeze().strides if value.size else None
        return value.dtype, value.shape, fields, order, value.flags.writeable
    if isinstance(value, BaseException):
        inner = getattr(value, "exceptions", ()), getattr(value, "errno", None), value.args
        notes = [each for each in getattr(value, "__notes__", ()) if not each.startswith("in task")]
        return type(value), str(value), portrait((*inner, {**vars(value), "__notes__": notes}))
    if isinstance(value, dict):
        return {key: portrait(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [portrait(each) for each in value]
    return type(value), repr(value)


@pytest.fixture(scope="module")
def in_a_process():
    with ms.Executor(1, executor="process") as executor:
        executor.submit(int).result()
        yield executor.submit


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(values)
def test_generated_values_go_in_and_come_out_unchanged(in_a_process, value):
    args, keywords = in_a_process(
        lambda *args, **keywords: (args, keywords), value, key=value
    ).result()
    assert portrait(args[0]) == portrait(value)
    assert args[0] is keywords["key"] or not isinstance(value, list | dict | np.ndarray)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(exceptions)
def test_generated_exceptions_are_raised_unchanged(in_a_process, error):
    def fail(error):
        raise error

    assert portrait(in_a_process(fail, error).exception()) == portrait(error)


def test_an_arrow_table_travels_in_shared_memory(in_a_process):
    table = pytest.importorskip("pyarrow").table({"a": np.arange(LARGE), "b": ["x"] * LARGE})
    assert in_a_process(lambda table: table.slice(5), table).result().equals(table.slice(5))
    assert holdings()[2] >= 2


@pytest.mark.parametrize("width", [3, LARGE])
@conformance(settings=ONE)
async def test_arguments_overlap_as_they_do_on_a_thread(device, width):
    def add_shifted(first, second):
        first += 1
        second *= 3
        return first[:1], second.sum()

    outcomes = []
    for queue in (device.queue(concurrency=1), processes(device)):
        x = queue.upload(np.arange(3 * width).reshape(3, -1))
        results = [
            await queue.run(add_shifted, ms.writes(x[0]), ms.writes(x.T)),
            await queue.run(add_shifted, ms.writes(x[::-1, 1:]), ms.writes(x[1:, :2])),
            await queue.run(lambda row, whole: (row.fill(7), whole.sum()), ms.writes(x[1]), x),
            await queue.run(lambda x: x[1:], x),
        ]
        outcomes.append(portrait([*results, await x.numpy()]))
    assert outcomes[0] == outcomes[1]


@conformance(settings=ONE)
async def test_kept_arguments_hold_no_descriptor_and_a_forked_child_keeps_its_own(device, tmp_path):
    def keep(array):
        sys.__dict__.setdefault("kept", []).append(array)
        return len(os.listdir("/proc/self/fd")), [each[0] for each in sys.kept]

    def save_later(array):
        with warnings.catch_warnings(action="ignore"):
            is_child = not os.fork()
        if is_child:
            door.wait()
            (tmp_path / "draft").write_text(str(array.max()))
            (tmp_path / "draft").rename(tmp_path / "saved")
            os._exit(0)

    queue, door = processes(device), Door(tmp_path)
    counts, firsts = zip(*[await queue.run(keep, np.full(LARGE, n)) for n in range(5)], strict=True)
    assert (len(set(counts)), firsts[-1]) == (1, [0, 1, 2, 3, 4])
    await queue.run(save_later, np.full(LARGE, 1))
    await queue.run(len, np.full(LARGE, 2))
    door.open()
    await eventually((tmp_path / "saved").exists)
    assert (tmp_path / "saved").read_text() == "1"


@conformance(settings=ONE)
async def test_log_records_are_issued_here_in_the_submitters_context(device, caplog):
    def work():
        log = logging.getLogger("app.model")
        log.debug("step %d", 1, extra={"unpicklable": sys.stdin.buffer, "sizes": [1, 2]})
        try:
            divmod(1, 0)
        except ZeroDivisionError:
            log.exception("failed")

    def stamp(record):
        record.request = request_id.get()
        return True

    queue = processes(device)
    caplog.handler.addFilter(stamp)
    request_id.set(7)
    await queue.run(work)
    with caplog.at_level("DEBUG", "app"):
        request_id.set(8)
        await queue.run(work)
    await queue.run(work)
    caplog.handler.removeFilter(stamp)
    seen = [(each.getMessage(), each.request) for each in caplog.records]
    assert seen == [("failed", 7), ("step 1", 8), ("failed", 8), ("failed", 8)]
    assert caplog.records[1].sizes == [1, 2] and "divmod(1, 0)" in caplog.text


@conformance(settings=ONE)
async def test_records_from_an_initializer_and_from_an_idle_worker_arrive(device, tmp_path, caplog):
    def start():
        import threading

        logging.warning("loaded")
        threading.Thread(target=lambda: door.wait() and logging.warning("later")).start()

    door = Door(tmp_path)
    await (queue := processes(device, 1, start)).ready()
    door.open()
    await eventually(lambda: caplog.messages == ["loaded", "later"])
    assert await queue.run(int) == 0


@conformance(settings=ONE)
async def test_warnings_and_errstate_follow_the_parent(device):
    class Stale(DeprecationWarning):
        pass

    def warn():
        warnings.warn("old", Stale, stacklevel=1)

    queue = processes(device)
    with pytest.warns(Stale, match="old"):
        await queue.run(warn)
    with pytest.raises(Stale), warnings.catch_warnings(action="error", category=Stale):
        await queue.run(warn)
    with warnings.catch_warnings(action="ignore"):
        await queue.run(warn)
    with pytest.raises(FloatingPointError), np.errstate(divide="raise"):
        await queue.run(np.divide, 1.0, 0.0)
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        await queue.run(np.divide, 1.0, 0.0)


@conformance(settings=ONE, blas_threads=1)
async def test_a_limit_on_blas_holds_in_a_process(device):
    def counts():
        import threadpoolctl

        return {each["num_threads"] for each in threadpoolctl.threadpool_info()}, np.pi

    assert (await processes(device).run(counts))[0] == {1}


@conformance(settings=ONE)
async def test_a_change_of_path_or_directory_keeps_the_worker(device, tmp_path, monkeypatch):
    queue = processes(device, 1, lambda: sys.path.append("its own"))
    pid = await queue.run(os.getpid)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    seen = await queue.run(lambda: (os.getpid(), os.getcwd(), sys.path))
    assert seen == (pid, os.getcwd(), ["its own", *sys.path])


@conformance(settings=ONE)
async def test_a_module_of_a_class_of_its_own_is_imported(device, monkeypatch):
    monkeypatch.setattr(json, "__class__", type("Deprecating", (types.ModuleType,), {}))
    assert await processes(device).run(lambda: json.dumps(1)) == "1"


def test_a_worker_has_its_parents_flags_and_nothing_from_the_current_directory(tmp_path):
    (tmp_path / "linecache.py").write_text("raise SystemExit('shadowed')")
    source = """
        import asyncio, sys, millstream as ms
        def flags():
            return sys.flags[:13], sys.warnoptions, sys._xoptions["utf8"], sys.argv
        print(asyncio.run(ms.to_process(flags)) == flags())
    """
    flags = "-I", "-O", "-B", "-X", "utf8", "-W", "error::UserWarning"
    assert run_script(tmp_path, source, *flags) == "True\n"


def test_plain_calls_on_an_executor_of_the_callers_need_no_numpy_there(tmp_path):
    source = """
        import asyncio, concurrent.futures, multiprocessing, sys

        async def main(executor):
            import millstream as ms
            queue = ms.default_device().queue(concurrency=1, executor=executor)
            print(await queue.run(eval, "'numpy' in __import__('sys').modules", {}))

        if __name__ == "__main__":
            kind = getattr(concurrent.futures, "InterpreterPoolExecutor", None)
            spawn = multiprocessing.get_context("spawn")
            with kind(1) if kind else concurrent.futures.ProcessPoolExecutor(1, spawn) as executor:
                asyncio.run(main(executor))
    """
    assert run_script(tmp_path, source) == "False\n"


def test_a_script_in_a_package_with_many_arguments_and_a_library_with_its_own_logging(tmp_path):
    (package := tmp_path / "tool").mkdir()
    (package / "__init__.py").touch()
    (package / "near.py").write_text("ANSWER = 42")
    (package / "library.py").write_text(
        "import logging, sys\n"
        "log = logging.getLogger('library')\n"
        "log.addHandler(logging.StreamHandler(sys.stdout))\n"
        "log.propagate = False\n"
        "def complain(): log.warning('once')\n"
    )
    (package / "main.py").write_text(
        "import asyncio, logging, sys, warnings, millstream as ms\n"
        "from . import library\n"
        "warnings.simplefilter('ignore', (DeprecationWarning, FutureWarning))\n"
        "library.log.handlers[0].setFormatter(logging.Formatter('here %(message)s'))\n"
        "def work():\n"
        "    from .near import ANSWER\n"
        "    return library.complain() or ANSWER, len(sys.argv), sys.stdout.write_through\n"
        "print(asyncio.run(ms.to_process(work)))\n"
    )
    command = [sys.executable, "-u", "-m", "tool.main", *["a long name of a file"] * 9999]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed == "here once\n(42, 10000, True)\n"
