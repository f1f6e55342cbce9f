import contextlib
import gc
import os
import random
import tracemalloc

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from millstream.streams.engine.core import Lane, Node
from support import Hold, conformance, eventually
from support.oracle import Generated

explicit = conformance(ordering="explicit")


def touch(*arrays):
    pass


@explicit
async def test_a_read_with_no_wait_races_even_when_the_write_is_long_over(device):
    copy, compute = device.stream("copy"), device.stream("compute")
    batch = copy.upload(np.ones(512))
    await eventually(lambda: device.statistics().tasks.unfinished == 0)
    submitted = device.statistics().tasks.submitted
    with pytest.raises(ms.RaceError) as caught:
        ops.negative(batch, stream=compute)
    assert device.statistics().tasks.submitted == submitted

    headline, write, read, remedy = str(caught.value).splitlines()
    assert headline.startswith("'negative' on stream 'compute' reads 4.0 KiB that 'upload' on")
    assert write.endswith("batch = copy.upload(np.ones(512))")
    assert read.endswith("ops.negative(batch, stream=compute)")
    assert remedy == f"Order them with compute.wait_event(copy.record()) after {write.split()[1]}."
    compute.wait_event(copy.record())
    assert (await ops.negative(batch, stream=compute).numpy() == -1).all()


@explicit
async def test_a_refill_is_told_the_narrowest_wait(device):
    copy, compute = device.stream("copy"), device.stream("compute")
    x = copy.upload(np.ones(4))
    compute.wait_stream(copy)
    compute.submit(touch, x)
    reduction = compute.submit(np.sum, x)
    compute.submit(touch)
    with pytest.raises(ms.RaceError, match="'sum' on stream 'compute' reads") as caught:
        copy.upload(np.zeros(4), out=x)
    assert "not to wait for the task submitted since" in str(caught.value)
    copy.wait_event(reduction)
    copy.upload(np.zeros(4), out=x)
    assert await reduction == 4


@explicit
async def test_every_wait_that_is_needed_is_named_and_no_other(device):
    a, b, c, d = (device.stream(name) for name in "abcd")
    x = device.empty(4)
    for stream in (a, b):
        stream.submit(touch, x)
    c.wait_stream(a)
    c.submit(touch, x)
    with pytest.raises(ms.RaceError) as caught:
        d.submit(touch, ms.writes(x))
    assert [name for name in "abc" if f"d.wait_event({name}.record())" in str(caught.value)] == [
        "b",
        "c",
    ]


@explicit
async def test_a_cancelled_task_does_not_hide_the_one_before_it(device):
    a, b = device.stream("a"), device.stream("b")
    x, y = device.empty(4), device.empty(4)
    hold = Hold(a, ms.writes(x))
    cancelled = a.submit(touch, ms.writes(x), ms.writes(y))
    assert cancelled.cancel() and cancelled.done()
    b.upload(np.ones(4), out=y)
    with pytest.raises(ms.RaceError, match="'_start' on stream 'a' writes"):
        b.upload(np.ones(4), out=x)
    hold.release()


@explicit
async def test_buffers_of_no_bytes_never_race(device):
    for x in (device.empty(0), device.empty(4)[2:2]):
        for _ in range(2):
            device.stream().submit(touch, ms.writes(x))


@explicit
async def test_a_view_of_unknown_shape_covers_its_buffer(device):
    a, b = device.stream(), device.stream()
    hold = Hold(a)
    with a:
        x = ops.unique(a.upload(np.arange(8)))
    b.wait_stream(a)
    a.submit(touch, ms.writes(x[:2]))
    with pytest.raises(ms.RaceError):
        b.submit(touch, x[4:])
    hold.release()


@conformance(ordering="explicit", memory_limit=1024)
async def test_a_wait_that_the_pool_adds_orders_nothing(device):
    a, b = device.stream(), device.stream()
    x, scratch = device.empty(4), device.empty(4)
    hold = Hold(a)
    a.submit(touch, ms.writes(x), scratch)
    scratch.free()
    successor = device.empty(4)
    hold.release()
    await successor.numpy()
    await b.submit(touch, ms.writes(successor))
    with pytest.raises(ms.RaceError):
        b.submit(touch, x)


@pytest.mark.parametrize("how", ["await", "stream", "device"])
async def test_order_passes_through_a_device_that_is_not_checked(how):
    async with ms.open_device(ordering="explicit") as checked, ms.open_device() as other:
        x, relay = checked.empty(4), other.stream()
        relay.wait_event(checked.stream().submit(touch, ms.writes(x)))
        task = relay.submit(touch)
        await eventually(lambda: other.statistics().tasks.unfinished == 0)
        if how == "await":
            await task
        else:
            await (relay if how == "stream" else other).synchronize()
        checked.stream().submit(touch, x)


@explicit
async def test_verdicts_are_those_of_a_brute_force_oracle(device):
    kind, verdicts = device.kind, []
    for seed in range(int(os.environ.get("MILLSTREAM_ORACLE_PROGRAMS", 20))):
        async with (
            ms.open_device(kind, ordering="explicit") as first,
            ms.open_device(kind, ordering="explicit") as second,
        ):
            program = Generated(random.Random(seed), [first, second])
            await program.run(steps=80)
            verdicts += program.verdicts
    assert min(verdicts.count(True), verdicts.count(False)) > len(verdicts) / 5


def records():
    gc.collect()
    return sum(isinstance(each, Lane | Node) for each in gc.get_objects())


@pytest.mark.parametrize("observe", ["await", "throttle", "device", "scope"])
async def test_bookkeeping_does_not_grow_with_observed_work(observe):
    async def rounds(count):
        for _ in range(count):
            async with ms.scope() if observe == "scope" else contextlib.nullcontext():
                side = device.stream()
                side.wait_stream(main)
                side.submit(ops.add, weights, x, out=x)
                main.wait_stream(side)
                task = main.submit(touch, x)
            if observe == "await":
                await task
            elif observe == "throttle":
                await main.throttle(3)
            elif observe == "device":
                await device.synchronize()

    async with ms.open_device(ordering="explicit") as device:
        main = device.default_stream
        weights, x = device.zeros(4), device.zeros(4)
        gc.freeze()  # So that counting looks only at what is new.
        try:
            await rounds(1500)
            assert records() < 200
        finally:
            gc.unfreeze()


async def test_many_unobserved_streams_take_room_in_proportion():
    async def room_for(count):
        async with ms.open_device(ordering="explicit") as device:
            main, loader, relay = device.default_stream, device.stream(), device.stream()
            weights = loader.upload(np.ones(4))
            relay.wait_stream(loader)
            main.wait_stream(relay)
            tracemalloc.start()
            try:
                for _ in range(count):
                    side = device.stream()
                    side.wait_stream(main)
                    side.submit(ops.negative, weights)
                    main.wait_stream(side)
                return tracemalloc.get_traced_memory()[0]
            finally:
                tracemalloc.stop()

    assert await room_for(1000) < 6 * await room_for(250)
