import threading
import time

import numpy as np
import pytest
import threadpoolctl

import millstream as ms
from millstream.kernels.ops import blas_turns
from millstream.scheduler.backends import blas
from support import Blocker, eventually

CONTROLLER = threadpoolctl.ThreadpoolController().select(user_api="blas")
pytestmark = pytest.mark.skipif(not CONTROLLER.lib_controllers, reason="no BLAS to control")


def blas_threads():
    return max(library.num_threads for library in CONTROLLER.lib_controllers)


def set_blas_threads(count):
    # Not on this thread, which threadpoolctl would from then on favour over the workers.
    setter = threading.Thread(target=CONTROLLER.limit, kwargs={"limits": count})
    setter.start()
    setter.join()


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(blas._governor, "_cores", 4)
    before = blas_threads()
    set_blas_threads(4)
    yield
    after = blas_threads()
    set_blas_threads(before)
    assert after == 4


def compute(seconds=0.002):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Load:
    """Keeps a worker on one stream, computing."""

    def __init__(self, device):
        self.seen = []
        self.stream = device.stream()
        self._tasks = [self.stream.submit(self._run) for _ in range(1000)]

    def _run(self):
        compute()
        self.seen.append(blas_threads())

    async def stop(self):
        for task in reversed(self._tasks):
            task.cancel()
        await self.stream.synchronize()


async def test_the_lowest_limit_of_the_open_devices_holds_until_its_device_closes():
    first = await ms.open_device(blas_threads=3)
    assert await first.stream().run(blas_threads) == 3
    second = await ms.open_device(blas_threads=1)
    third = await ms.open_device(blas_threads=2)
    assert blas_threads() == 1
    await first.aclose()
    assert await third.stream().run(blas_threads) == 1
    await second.aclose()
    assert blas_threads() == 2
    await third.aclose()


async def test_a_product_works_even_if_threadpoolctl_fails(monkeypatch):
    monkeypatch.setattr(blas_turns, "_blas", blas_turns._blas.__wrapped__)
    monkeypatch.setattr(threadpoolctl, "ThreadpoolController", lambda: 1 / 0)
    async with ms.open_device():
        x = ms.ops.ones((128, 128))
        assert await (x @ x).max().numpy() == 128


async def test_by_default_a_products_bits_do_not_depend_on_what_else_is_running():
    x = np.random.default_rng(0).normal(size=(700, 700)).astype("float32")
    expected = (x @ x).tobytes()
    async with ms.open_device() as device:
        loads = [Load(device) for _ in range(2)]
        await eventually(lambda: all(len(load.seen) > 5 for load in loads))
        products = [ms.ops.matmul(x, x, stream=device.stream()) for _ in range(6)]
        assert {(await each.numpy()).tobytes() for each in products} == {expected}
        for load in loads:
            await load.stop()


def test_large_products_take_turns_but_none_waits_out_one_that_is_stuck(monkeypatch):
    monkeypatch.setattr(blas_turns, "_uses_most_cores", lambda: True)
    large = blas_turns.in_turn(blas_turns._turns.lock.locked, blas_turns.THREADED_PRODUCTS)
    small = blas_turns.in_turn(blas_turns._turns.lock.locked, blas_turns.THREADED_PRODUCTS - 1)
    assert (large(), small()) == (True, False)
    with blas_turns._turns.lock:
        taken = blas_turns._turns.taken
        large()
        assert blas_turns._turns.taken == taken


async def test_a_limit_never_raises_the_count():
    async with ms.open_device(blas_threads=64):
        assert blas_threads() == 4


async def test_workers_that_compute_at_once_share_the_cores_across_devices():
    async with (
        ms.open_device(blas_threads="auto") as first,
        ms.open_device(blas_threads="auto") as second,
    ):
        loads = [Load(first), Load(second)]
        await eventually(lambda: blas_threads() == 2)
        await loads[0].stop()
        await eventually(lambda: blas_threads() == 4)
        await loads[1].stop()


async def test_a_worker_that_blocks_after_computing_loses_its_share():
    async with ms.open_device(blas_threads="auto") as device:
        stream, blocker = device.stream(), Blocker()
        start = Blocker()
        for work in (start, compute, blocker):
            stream.submit(work)
        start.release()
        await blocker.started()
        load = Load(device)
        await eventually(lambda: len(load.seen) > 2 and load.seen[-1] == 4)
        blocker.release()
        await load.stop()


@pytest.mark.parametrize(("streams", "options"), [(1, {"blas_threads": "auto"}), (2, {})])
async def test_blas_is_left_alone_for_one_stream_and_by_default(streams, options):
    async with ms.open_device(**options) as device:
        loads = [Load(device) for _ in range(streams)]
        await eventually(lambda: all(len(load.seen) > 5 for load in loads))
        for load in loads:
            await load.stop()
    assert {count for load in loads for count in load.seen} == {4}
