"""A kernel that adds to its output never runs unless the clean before it has."""

import contextlib

import pytest

import millstream as ms
from support import Hold, eventually, on_each_loop
from support.calls import values


def scatter(indices, out):
    ms.ops.scatter_add(1, indices, out=out)


async def abandon_a_reader(device, buffer):
    """Until the hold that this returns is released, a task that writes the buffer is skipped."""
    with contextlib.suppress(KeyError):
        async with ms.scope():
            hold = Hold(device.stream(), buffer)
            await hold.started()
            raise KeyError
    return hold


@pytest.mark.parametrize("part", [slice(None), slice(0, 3)], ids=["whole", "view"])
@pytest.mark.parametrize("kind", ["stream", "queue"])
@pytest.mark.parametrize("launch", [scatter, ms.graph(scatter)], ids=["kernel", "graph"])
@on_each_loop
async def test_the_bytes_become_writable_between_the_two(launch, kind, part):
    async with ms.open_device(on_error=lambda error: None) as device:
        stream = device.stream() if kind == "stream" else device.queue(concurrency=2)
        out = stream.upload([50] * (3 if part.stop is None else 5))
        indices = stream.upload([1, 1, 2])
        reader = await abandon_a_reader(device, out)
        late = Hold(device.stream(), ms.writes(indices))
        with stream:
            launch(indices, out[part] if part.stop else out)
        if launch is scatter:  # A replay is one task, so all of it waits for the indices.
            await eventually(lambda: device.statistics().tasks.skipped)
        reader.release()
        late.release()
        if launch is scatter:
            with pytest.raises(ms.TaskCancelled, match="abandoned"):
                await out[part].numpy()
            with stream:
                launch(indices, out[part])
        assert await values(out[part]) == [0, 2, 1]


@on_each_loop
async def test_a_clean_that_is_dropped_takes_its_kernel_along():
    async with ms.open_device(on_error=lambda error: None) as device:
        stream = device.default_stream
        out, indices = stream.upload([50, 50, 50]), stream.upload([1, 1, 2])
        hold = Hold(stream)
        task = stream.submit(ms.ops.scatter_add, 1, indices, out=out)
        (clean,) = [node for node in stream.lane.unfinished() if "clean" in node.label.name]
        device.engine.cancel(clean)
        hold.release()
        with pytest.raises(ms.TaskCancelled):
            await task
        with pytest.raises(ms.TaskCancelled):
            await out.numpy()
