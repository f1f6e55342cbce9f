import re

import pytest

SUITE = """
import numpy as np, pytest, trio, millstream as ms
from millstream.testing import fixtures

fixtures._GRACE = 0.05
kept, runs = [], []

@pytest.fixture
def ones(device):
    return device.default_stream.upload(np.ones(4))

async def test_clean(device, ones):
    assert device.kind == "cpu" and (await ones.numpy()).sum() == 4

async def test_leaks_a_task(device):
    device.stream("io").submit(ms.deferred(lambda done: None))

async def test_leaks_a_buffer(device):
    kept.append(device.empty(4))

async def test_fails_by_itself(device):
    x = device.empty(4)
    assert x is None

@pytest.mark.explore(runs=7)
@pytest.mark.parametrize("number", [-1])
async def test_explored(device, number):
    runs.append(device)
    assert await device.default_stream.submit(abs, number) == 1

def test_each_run_had_its_own_device():
    assert len(set(runs)) == 12  # The option overrides the marker.

class TestMethod:
    @pytest.mark.explore
    async def test_order_bug(self):
        log = []
        async with ms.open_device() as device:
            for name in "ab":
                device.stream().submit(log.append, name)
        assert log == ["a", "b"], log

@pytest.mark.explore
async def test_skips():
    pytest.skip()

@pytest.mark.explore
async def test_takes_an_async_fixture(nursery, ones):
    nursery.start_soon(trio.sleep_forever)
    assert (await ones.numpy()).sum() == 4
"""


def test_the_fixture_the_marker_and_the_options_work_beside_pytest_trio(project):
    options = "--millstream-runs=12", "--millstream-seed=5"
    outcomes, output = project({"test_it.py": SUITE}, "-p", "trio", *options)
    assert outcomes == [
        ("test_clean", "PASSED"),
        ("test_leaks_a_task", "FAILED"),
        ("test_leaks_a_buffer", "PASSED"),
        ("test_leaks_a_buffer", "ERROR"),
        ("test_fails_by_itself", "FAILED"),
        ("test_explored", "PASSED"),
        ("test_each_run_had_its_own_device", "PASSED"),
        ("test_order_bug", "FAILED"),
        ("test_skips", "SKIPPED"),
        ("test_takes_an_async_fixture", "PASSED"),
    ], output
    assert "'<lambda>' on stream 'io'" in output, output
    assert "kept.append(device.empty(4))" in output

    arguments = re.search(r"Replay it with: pytest (.*)", output)[1].split()
    outcomes, output = project({}, *arguments, "-p", "trio")
    assert outcomes == [("test_order_bug", "FAILED")]
    assert "AssertionError: ['b', 'a']" in output and "ScheduleFailure" not in output


ASYNCIO_SUITE = """
import asyncio, numpy as np, pytest, sniffio, millstream as ms
from millstream.testing import fixtures

fixtures._GRACE = 0.05
kept, loops = [], []
pytestmark = pytest.mark.{mark}

@pytest.fixture
def anyio_backend():
    return "asyncio"

@pytest.fixture
def ones(device):
    return device.default_stream.upload(np.ones(4))

@{fixture}
async def connection():
    yield

async def test_clean(device, ones):
    assert (await (ones + ms.ops.ones(4)).numpy()).sum() == 8

async def test_leaks_a_task(device):
    device.stream("io").submit(ms.deferred(lambda done: None))

async def test_leaks_a_buffer(device):
    kept.append(device.empty(4))

@pytest.mark.explore(runs=7, loop="asyncio")
async def test_explored(device):
    loops.append(asyncio.get_running_loop())
    await asyncio.sleep(3600)
    assert await device.default_stream.submit(abs, -1) == 1

@pytest.mark.explore(runs=2)
async def test_default_loop():
    assert len(set(loops)) == 7 and sniffio.current_async_library() == "asyncio"

@pytest.mark.explore(loop="asyncio", jitter=True)
async def test_order_bug():
    slow, quick = [asyncio.create_task(asyncio.sleep(seconds)) for seconds in (2, 1)]
    await slow
    assert quick.done()

@pytest.mark.explore(loop="asyncio")
async def test_takes_an_async_fixture(connection):
    pass
"""


@pytest.mark.parametrize(
    ("plugin", "setting", "mark"),
    [
        ("asyncio", "asyncio_mode = strict", "asyncio"),
        ("asyncio", "asyncio_mode = strict", "asyncio(loop_scope='module')"),
        ("asyncio", "asyncio_mode = auto", "filterwarnings('error')"),
        ("anyio", "", "anyio"),
    ],
    ids=["strict", "module loop", "auto", "anyio"],
)
def test_they_work_beside_pytest_asyncio_and_anyio(project, plugin, setting, mark):
    fixture = "__import__('pytest_asyncio').fixture" if plugin == "asyncio" else "pytest.fixture"
    files = {
        "pytest.ini": f"[pytest]\n{setting}",
        "test_it.py": ASYNCIO_SUITE.format(mark=mark, fixture=fixture),
    }
    outcomes, output = project(files, "-p", plugin, "-p", "trio", "-Werror::RuntimeWarning")
    assert outcomes == [
        ("test_clean", "PASSED"),
        ("test_leaks_a_task", "PASSED"),
        ("test_leaks_a_task", "ERROR"),
        ("test_leaks_a_buffer", "PASSED"),
        ("test_leaks_a_buffer", "ERROR"),
        ("test_explored", "PASSED"),
        ("test_default_loop", "PASSED"),
        ("test_order_bug", "FAILED"),
        ("test_takes_an_async_fixture", "PASSED"),
    ], output
    assert "'<lambda>' on stream 'io'" in output and "kept.append(device.empty(4))" in output
    assert "--millstream-replay=v4-" in output


@pytest.mark.parametrize("home", ["conftest", "another_plugin"])
def test_a_project_that_does_not_use_it_keeps_its_own_device_and_loads_nothing(project, home):
    files = {
        f"{home}.py": """
            import pytest

            @pytest.fixture(name="device")
            def their_device():
                return "theirs"
            """,
        "test_it.py": """
            import sys

            def test_it(device):
                assert device == "theirs"
                assert not {"numpy", "trio", "millstream._public"} & set(sys.modules)
                assert "millstream.testing.plugin" in sys.modules
            """,
    }
    plugin = [] if home == "conftest" else ["-p", home]
    outcomes, output = project(files, *plugin)
    assert outcomes == [("test_it", "PASSED")], output
