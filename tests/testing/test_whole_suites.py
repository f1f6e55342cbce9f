"""`--millstream-explore-all`, and the fixtures of explored tests."""

import re
import shlex

import pytest

ALL = "--millstream-explore-all", "--millstream-runs=8"

FIXTURES = """
import logging, os, anyio, pytest, sniffio, millstream as ms
events = []
{mark}

@pytest.fixture(scope="module")
def shared():
    events.append("shared")

@pytest.fixture
def log(request, shared):
    anyio.run(anyio.sleep, 0)  # No loop is running yet.
    request.addfinalizer(lambda: events.append("-log"))
    return []

@{fixture}(scope="{scope}", params=["a"])
async def server(request):
    await anyio.sleep(3600)
    request.addfinalizer(lambda: events.append("-server"))
    yield [request.param]
    await anyio.sleep(3600)
    events.append("stop")

@pytest.fixture
def client(server, log):
    yield server
    events.append("-client")

@pytest.fixture
def chosen(request):
    return request.getfixturevalue("spare")

@{fixture}
async def spare():
    return sniffio.current_async_library()

@pytest.fixture(params=[{{"items": [1]}}])
def given(request):
    return request.param["items"].pop()

async def test_fresh(client, log, chosen, given, request, tmp_path, monkeypatch, caplog, capsys):
    assert given == 1 and request.getfixturevalue("server") is client
    assert (client, log, chosen) == (["a"], [], "{loop}") and "RUN" not in os.environ
    assert not (caplog.records or capsys.readouterr().out or os.listdir(tmp_path))
    client.append(1), log.append(1), monkeypatch.setenv("RUN", "1"), (tmp_path / "file").touch()
    logging.error("logged"), print("printed")

def test_each_run_was_torn_down_in_order():
    assert events == ["shared", *["-client", "stop", "-server", "-log"] * 8]

class TestClass:
    @{fixture}
    async def server(self, server):
        self.server = [*server, *vars(self)]

    @pytest.mark.parametrize("server", ["b"], indirect=True)
    async def test_overrides(self, server):
        assert self.server == ["b"]

@pytest.fixture
def in_order():
    yield (log := [])
    assert log == [0, 1]

async def test_order_bug(in_order):
    async def fetch(number):
        await ms.testing.pause()
        in_order.append(number)

    print("One run's output.")
    async with anyio.create_task_group() as group:
        group.start_soon(fetch, 0), group.start_soon(fetch, 1)

async def test_skips():
    pytest.skip()

@pytest.mark.xfail(raises=KeyError, strict=True)
async def test_xfails():
    raise KeyError
"""

ASYNCIO = {"loop": "asyncio", "scope": "module", "fixture": "pytest.fixture", "mark": ""}
PLUGINS = {
    "asyncio_mode = auto": ("asyncio", ASYNCIO),
    "asyncio_mode = strict": (
        "asyncio",
        ASYNCIO
        | {
            "fixture": "pytest_asyncio.fixture",
            "mark": "import pytest_asyncio; pytestmark = pytest.mark.asyncio",
        },
    ),
    "anyio_mode = auto": (
        "anyio",
        ASYNCIO | {"mark": "anyio_backend = pytest.fixture(lambda: 'asyncio')"},
    ),
    "trio_mode = true": ("trio", ASYNCIO | {"loop": "trio", "scope": "function"}),
}


@pytest.mark.parametrize("setting", PLUGINS)
def test_every_test_is_explored_with_fixtures_of_each_runs_own(project, setting):
    plugin, blanks = PLUGINS[setting]
    pytest.importorskip("pytest_asyncio" if plugin == "asyncio" else plugin)
    files = {"pytest.ini": f"[pytest]\n{setting}", "test_it.py": FIXTURES.format(**blanks)}
    outcomes, output = project(files, "-p", plugin, *ALL)
    assert outcomes == [
        ("test_fresh", "PASSED"),
        ("test_each_run_was_torn_down_in_order", "PASSED"),
        ("test_overrides", "PASSED"),
        ("test_order_bug", "FAILED"),
        ("test_skips", "SKIPPED"),
        ("test_xfails", "XFAIL"),
    ], output
    assert output.count("\nOne run's output.") == 1
    if plugin == "anyio":
        arguments = shlex.split(re.search(r"Replay it with: pytest (.*)", output)[1])
        assert "--millstream-explore-all" in arguments
        mended = files["test_it.py"].replace("assert log == [0, 1]", "assert sorted(log) == [0, 1]")
        outcomes, output = project({"test_it.py": mended}, *arguments, "-p", plugin)
        assert outcomes == [("test_order_bug", "PASSED")], output


CASES = """
import asyncio, socket, sys, threading, unittest, pytest, trio, millstream as ms
events = []

async def race():
    log = []
    async def fetch(number):
        await ms.testing.pause()
        log.append(number)
    await asyncio.gather(fetch(0), fetch(1))
    return log

class TestCase(unittest.IsolatedAsyncioTestCase):
    def setUp(self):
        assert not hasattr(self, "loop")
        self.loop = asyncio.get_event_loop()
        self.addCleanup(self.note, "last")

    async def asyncSetUp(self):
        self.addAsyncCleanup(asyncio.to_thread, self.note, "first")

    async def asyncTearDown(self):
        self.note("async")

    def tearDown(self):
        self.note("plain")

    def note(self, event):
        events.append(event)

    async def test_a_passes(self):
        self.assertIs(self.loop, asyncio.get_running_loop())
        self.assertCountEqual(await race(), [0, 1])

    def test_b_was_cleaned_up(self):
        self.assertEqual(events, ["async", "plain", "first", "last"] * 8)

    @pytest.mark.explore
    async def test_c_order_bug(self):
        with self.subTest():
            self.assertEqual(await race(), [0, 1])

    @unittest.expectedFailure
    async def test_d_expected(self):
        self.assertEqual(await race(), [0, 1])

    async def test_e_skips(self):
        self.skipTest("No.")

timers = set()

@pytest.mark.timeout(100, method="thread")
async def test_one_order(subtests):
    with subtests.test():
        (timer,) = [each for each in threading.enumerate() if "pytest_timeout" in each.name][-1:]
        assert timer not in timers and not timers.add(timer)

@pytest.mark.trio
async def test_steers_the_clock(mock_clock, nursery):
    mock_clock.jump(5)
    nursery.start_soon(trio.sleep_forever)
    assert trio.current_time() == 5

class TestProcess(unittest.IsolatedAsyncioTestCase):
    async def test_starts_one(self):
        await (await asyncio.create_subprocess_exec(sys.executable, "-ISc", "")).wait()

    async def test_uses_a_real_server(self):
        (await asyncio.open_connection(*LISTENER.getsockname()))[1].close()

LISTENER = socket.create_server(("127.0.0.1", 0))
"""


def test_cases_are_explored_and_the_summary_tells_what_was_not_even_under_xdist(project):
    files = {"pytest.ini": "[pytest]", "test_it.py": CASES}
    _, output = project(files, "-p", "trio", "-p", "timeout", "-p", "xdist", "-n1", *ALL)
    assert re.findall(r"\] ([A-Z]+) \S+::test_(\w+)", output) == [
        ("PASSED", "a_passes"),
        ("PASSED", "b_was_cleaned_up"),
        ("FAILED", "c_order_bug"),
        ("XFAIL", "d_expected"),
        ("SKIPPED", "e_skips"),
        ("PASSED", "one_order"),
        ("PASSED", "steers_the_clock"),
        ("PASSED", "starts_one"),
        ("PASSED", "uses_a_real_server"),
    ], output
    assert "test_c_order_bug --millstream-replay=" in output
    assert re.search(r"1 test had only one order =+\ntest_it.py::test_one_order\nNothing", output)
    assert re.search(r"3 tests ran once.*\n.*'mock_clock'.*\n.*subprocess.*\n.*outside the", output)
