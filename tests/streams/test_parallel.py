"""Sharing a running task's blocks with the free workers."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import millstream as ms
from millstream import ops
from millstream.kernels.loops import tiles
from millstream.scheduler.backends import blas
from support import Blocker, conformance, eventually
from support.control import PATIENCE


@pytest.fixture(autouse=True)
def two_cores_and_small_blocks(monkeypatch):
    monkeypatch.setattr(blas, "usable_cores", lambda: 2)
    monkeypatch.setattr(tiles, "SHARED_BYTES", 1)


def divisible(run):
    """An elementwise kernel whose blocks call `run(x, out)`."""
    made = ms.Kernel("divisible", infer=lambda x: x, elementwise=True)
    made.planner()(lambda x, *, out: ms.Plan(lambda x, *, out: run(x, out), divisible=True))
    return made


class Straggler:
    """Holds the second thread in its first block, and the first until the second is there."""

    def __init__(self, error=None):
        self.blocker, self.error = Blocker(), error
        self.threads = {}

    def __call__(self, x, out):
        if self.threads.setdefault(threading.get_ident(), len(self.threads)):
            self.blocker()
            if self.error:
                raise self.error
        assert self.blocker._entered.wait(PATIENCE)
        out[...] = x + 1


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, lambda k: ms.graph(lambda x: k(x).copy())])
async def test_nobody_waits_for_a_straggler_which_itself_ends_the_task(wrap):
    straggler = Straggler()
    async with ms.open_device(workers=2) as device:
        task = device.stream().submit(wrap(divisible(straggler)), np.arange(1 << 16))
        await straggler.blocker.started()
        await device.stream().run(int)  # Only the first thread is there to run this.
        assert not task.done()
        straggler.blocker.release()
        assert_array_equal(await task.out.numpy(), np.arange(1 << 16) + 1)


async def test_an_error_on_either_thread_fails_the_task():
    straggler = Straggler(KeyError("late"))
    async with ms.open_device(workers=2) as device:
        task = device.stream().submit(divisible(straggler), np.arange(64))
        await straggler.blocker.started()
        straggler.blocker.release()
        with pytest.raises(KeyError, match="late"):
            await task


async def test_a_busy_device_lends_no_worker():
    threads, blocker = set(), Blocker()
    async with ms.open_device() as device:
        device.stream().submit(blocker)
        await blocker.started()
        note = divisible(lambda x, out: threads.add(threading.get_ident()))
        await device.stream().submit(note, np.arange(64))
        blocker.release()
    assert len(threads) == 1


async def test_a_helper_gives_its_worker_to_a_task_that_needs_one():
    blockers, blocks_done = {}, []

    def hold(x, out):
        blockers.setdefault(threading.get_ident(), Blocker())()
        blocks_done.append(1)

    async with ms.open_device(workers=2) as device:
        task = device.stream().submit(divisible(hold), np.arange(64))
        await eventually(lambda: len(blockers) == 2)
        other = device.stream().submit(len, blocks_done)
        leader, helper = sorted(blockers, key=lambda ident: threading._active[ident].name)
        blockers[helper].release()
        assert await other == 1
        assert not task.done()
        blockers[leader].release()


async def test_helpers_have_the_submitters_context():
    seen = {}

    def note(x, out):
        seen[threading.get_ident()] = np.geterr()["over"]
        meeting.wait()

    meeting = threading.Barrier(2, timeout=PATIENCE)
    async with ms.open_device() as device:
        with np.errstate(over="raise"):
            device.stream().submit(divisible(note), np.arange(2))
        await eventually(lambda: len(seen) == 2)
    assert list(seen.values()) == ["raise", "raise"]


@pytest.mark.filterwarnings("ignore:.*the CPU runs it:RuntimeWarning")
@conformance
async def test_shared_ops_broadcast_and_overlap_as_numpy_does(device):
    values = np.arange(3 * 5 * 401, dtype="float32").reshape(3, 5, 401)
    x = device.default_stream.upload(values)
    for library, array in ((np, values), (ops, x)):
        library.add(array[1:], array[:-1], out=array[1:])
        library.subtract(array, array[0, :, :1], out=array)
        library.multiply(array.T, 2, out=array.T)
        library.maximum(array[..., ::-1], array[1, 2], out=array)
    assert_array_equal(await x.numpy(), values)
