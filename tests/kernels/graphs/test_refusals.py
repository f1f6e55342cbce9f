"""What can't be recorded gets an error that names its line, and leaves the device as it was."""

import numpy as np
import pytest

import millstream as ms
from millstream import ops


@pytest.fixture
async def x():
    async with ms.open_device() as device:
        yield device.default_stream.upload(np.ones(2))


def branches(x):
    if x.sum() > 0:  # here
        return x


def converts(x):
    return np.asarray(x)  # here


def downloads(x):
    return x.numpy()  # here


def submits_a_function(x):
    return ms.current_stream().submit(print, x)  # here


def asks_a_task(x):
    return ms.current_stream().submit(ops.exp, x).result()  # here


async def awaits(x):
    doubled = x * 2
    return await doubled.numpy()  # here


@pytest.mark.parametrize(
    "function", [branches, converts, downloads, submits_a_function, asks_a_task, awaits]
)
async def test_the_error_names_the_line(x, function):
    with pytest.raises(ms.MillstreamError, match=r"test_refusals.py:\d+  .*# here") as caught:
        ms.graph(function)(x)
    assert function.__name__ in str(caught.value)
    assert (await (x + x).numpy()).tolist() == [2, 2]


async def test_a_recording_with_a_refused_step_submits_nothing(x):
    @ms.graph
    def broken(x):
        x += 1
        return x @ x.reshape(1, 2)

    with pytest.raises(ms.ShapeError):
        broken(x)
    assert (await x.numpy()).tolist() == [1, 1]


async def test_a_generator_is_refused(x):
    with pytest.raises(ms.UsageError, match="generator"):
        ms.graph(lambda x: (each + 1 for each in x))(x)


async def test_a_capture_that_the_function_frees_is_refused(x):
    with pytest.raises(ms.ClosedError):
        ms.graph(lambda: (x + 1, x.free()))()


async def test_an_event_from_outside_is_refused(x):
    stream = x.device.stream()
    event = stream.record()
    with pytest.raises(ms.UsageError, match="event from outside"):
        ms.graph(lambda x: stream.wait_event(event))(x)


async def test_work_on_another_device_is_refused(x):
    async with ms.open_device() as other:
        y = other.zeros(2)
        y + y
        for function in (lambda x: y + y, lambda x: x.to(other), lambda x: y):
            with pytest.raises(ms.UsageError):
                ms.graph(function)(x)


async def test_a_read_only_argument_is_not_written_by_a_cached_recording(x):
    bump = ms.graph(lambda x: ops.add(x, 1, out=x))
    bump(x)
    frozen = np.ones(2)
    frozen.flags.writeable = False
    with pytest.raises(ms.UsageError, match="read-only"):
        bump(x.device.wrap(frozen))


@pytest.mark.parametrize("options", [{"cache_size": 0}, {"skip": ["fuse"]}, {"skip": "select"}])
def test_bad_options_are_refused(options):
    with pytest.raises(ms.UsageError):
        ms.graph(**options)


def test_only_a_function_makes_a_graph():
    with pytest.raises(ms.DTypeError):
        ms.graph(3)
