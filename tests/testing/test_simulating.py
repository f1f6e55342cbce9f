import math
import tracemalloc

import numpy as np
import pytest
import trio

import millstream as ms
from millstream import ops
from millstream.testing import CostInfo, CostModel, simulate


def costing(**seconds):
    return lambda info: seconds.get(info.name, 0)


def stage(x):
    return x


@ms.kernel(infer=lambda x: x)
def layer(x, *, out):
    out[...] = x + 1


@pytest.mark.parametrize(("stages", "batches"), [(1, 1), (4, 1), (3, 8), (8, 5)])
@pytest.mark.parametrize("work", [stage, layer], ids=["functions", "kernels"])
def test_a_pipeline_of_streams_takes_its_closed_form(stages, batches, work):
    async def program():
        async with ms.open_device(workers=1) as device:
            streams = [device.stream() for _ in range(stages)]
            for _ in range(batches):
                x = streams[0].upload(np.zeros(2))
                for stream in streams:
                    x = stream.submit(work, x)

    elapsed = simulate(program, cost=costing(stage=0.1, layer=0.1)).elapsed
    assert elapsed == (batches + stages - 1) / 10


@pytest.mark.parametrize(("stages", "batches"), [(2, 1), (4, 8)])
def test_a_pipeline_of_ranks_takes_its_closed_form(stages, batches):
    async def worker(comm):
        device = comm.device
        inbound, compute, outbound = (device.stream() for _ in range(3))
        for _ in range(batches):
            if comm.rank:
                x = comm.recv(src=comm.rank - 1, stream=inbound)
            else:
                x = inbound.upload(np.zeros(2))
            y = layer(x, stream=compute)
            if comm.rank < stages - 1:
                comm.send(y, dst=comm.rank + 1, stream=outbound)
        return (await y.numpy())[0]

    run = simulate(lambda: ms.run_ranks(worker, size=stages), cost=costing(layer=2))
    assert run.elapsed == 2 * (batches + stages - 1)
    assert run.result[stages - 1] == stages


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_ring_all_reduce_moves_its_closed_form_by_hand_and_built_in(size):
    length = 240

    async def by_hand(comm):
        x = comm.device.default_stream.upload(np.full((size, length // size), comm.rank + 1.0))
        peers = {"dst": (comm.rank + 1) % size, "src": (comm.rank - 1) % size}
        for step in range(2 * (size - 1)):
            sent, received = x[(comm.rank - step) % size], x[(comm.rank - step - 1) % size]
            if step < size - 1:
                received += comm.send_recv(sent, **peers)
            else:
                comm.send_recv(sent, out=received, **peers)
        return (await x.numpy()).ravel()

    async def built_in(comm):
        x = comm.device.default_stream.upload(np.full(length, comm.rank + 1.0))
        return await comm.all_reduce(x).numpy()

    a_second_a_byte = CostModel(
        launch_latency=0,
        link_latency=0,
        link_bandwidth=1,
        memory_bandwidth=math.inf,
        copy_bandwidth=math.inf,
    )
    for worker in (by_hand, built_in):
        run = simulate(
            lambda worker=worker: ms.run_ranks(worker, size=size, timeout=1e6), cost=a_second_a_byte
        )
        assert run.elapsed == 2 * (size - 1) * (8 * length) / size
        assert all((sums == size * (size + 1) / 2).all() for sums in run.result.values())


def test_a_collectives_time_runs_from_when_the_last_rank_joins():
    async def worker(comm):
        await trio.sleep(comm.rank)
        await comm.barrier()
        return trio.current_time()

    run = simulate(lambda: ms.run_ranks(worker, size=3), cost=costing(barrier=0.5))
    assert run.result == {0: 2.5, 1: 2.5, 2: 2.5}


def test_markers_cost_nothing_and_events_sleeps_and_the_trace_share_one_clock():
    asked = []

    def cost(info):
        asked.append((info.name, info.stream, info.nbytes))
        return 1.5

    async def program():
        async with ms.open_device() as device:
            copy, compute = device.stream("copy"), device.stream("compute")
            await trio.sleep(10)
            start = copy.record()
            x = copy.upload(np.ones(4))
            compute.wait_stream(copy)
            ops.add(x, x, stream=compute)
            end = compute.record()
            with trio.move_on_after(2):
                await end
            assert trio.current_time() == 12 and not end.done()
            await end
            return start.elapsed_time(end)

    run = simulate(program, cost=cost)
    assert (run.result, run.elapsed) == (3000, 13)
    assert asked == [("upload", "copy", 32), ("add", "compute", 96)]
    spans = [(task.name, task.end_us - task.start_us) for task in run.trace.tasks()]
    assert spans == [("upload", 1.5e6), ("add", 1.5e6)]


def test_a_graph_costs_what_its_tasks_do_and_runs_on_shapes_alone():
    @ms.graph
    def step(x):
        return layer(layer(x))

    async def program():
        async with ms.open_device() as device:
            return (await step(device.zeros(4)).numpy())[0]

    run = simulate(program, cost=lambda info: info.name not in ("atomic_clean", "download"))
    assert (run.result, run.elapsed) == (2, 1)
    assert simulate(program, shapes_only=True).result == 0


def test_a_queue_runs_as_many_at_once_as_it_may():
    async def program():
        async with ms.open_device() as device:
            queue = device.queue(concurrency=3)
            for number in range(7):
                queue.submit(stage, number)

    assert simulate(program, cost=costing(stage=1)).elapsed == 3


@pytest.mark.parametrize(("workers", "elapsed"), [(1, 12), (2, 6), (3, 4), (9, 3), (None, 3)])
@pytest.mark.parametrize("work", [stage, layer], ids=["functions", "kernels"])
def test_tasks_compete_for_the_workers(work, workers, elapsed):
    async def program():
        async with ms.open_device() as device:
            for stream in [device.stream() for _ in range(4)]:
                x = stream.upload(np.zeros(2))
                for _ in range(3):
                    stream.submit(work, x)

    assert simulate(program, cost=costing(stage=1, layer=1), workers=workers).elapsed == elapsed


def test_a_worker_goes_by_priority_and_is_not_held_by_a_task_that_only_waits():
    async def program():
        log = []
        async with ms.open_device() as device:
            device.stream().submit(trio.sleep, 5)
            queue = device.queue(concurrency=1)
            for stream in (queue, queue, device.stream()):
                stream.submit(log.append, "plain")
            device.stream().submit(log.append, "cancelled").cancel()
            await trio.sleep(0.5)
            urgent = device.stream(priority=-1)
            for _ in range(2):
                urgent.submit(log.append, "urgent")
        return log

    run = simulate(program, cost=costing(append=1), workers=1)
    assert (run.result, run.elapsed) == (["plain", "urgent", "urgent", "plain", "plain"], 5)
    with pytest.raises(ms.UsageError, match="workers"):
        simulate(program, workers=0)


def test_a_model_from_a_trace_charges_what_was_measured_by_name_and_shapes(tmp_path):
    async def worker(comm):
        stream = comm.device.default_stream
        for length in (10, 1000):
            x = layer(stream.upload(np.zeros(length)))
        await stream.submit(trio.sleep, 7 * comm.rank)
        comm.all_reduce(x)

    def program():
        return ms.run_ranks(worker, size=2)

    def true_cost(info):
        return 0 if info.is_async else 1 + info.nbytes / 1000

    recorded = simulate(program, cost=true_cost)
    [path] = recorded.trace.save(tmp_path / "run.json")
    for trace in (recorded.trace, ms.load_trace(path)):
        model = CostModel.from_trace(trace)
        assert simulate(program, cost=model).elapsed == pytest.approx(recorded.elapsed)
    assert model(CostInfo("layer", "", 0, shapes=((2000,), (2000,)))) == pytest.approx(34)
    assert model(CostInfo("unseen", "", 8)) == CostModel()(CostInfo("unseen", "", 8))
    with pytest.raises(ms.UsageError, match="load_trace"):
        CostModel.from_trace(path)
    with pytest.raises(ms.UsageError, match="no task"):
        CostModel.from_trace(simulate(trio.lowlevel.checkpoint).trace)


def test_a_program_that_polls_lets_time_pass():
    async def program():
        async with ms.open_device() as device:
            task = device.default_stream.submit(stage, 1)
            while not task.done():
                await trio.sleep(0)

    assert simulate(program, cost=costing(stage=7)).elapsed == 7


def test_shapes_alone_take_no_memory_and_the_same_time():
    def program(width):
        async def worker(comm):
            weights = comm.device.zeros((width, width), "float32")
            gradients = comm.all_reduce(weights @ weights)
            whole = comm.all_gather(comm.reduce_scatter(gradients))
            assert (await whole.numpy()).shape == (width, width)
            return comm.device.statistics().memory.peak

        return lambda: ms.run_ranks(worker, size=8)

    small = [simulate(program(64), shapes_only=each) for each in (False, True)]
    assert small[0].elapsed == small[1].elapsed and small[0].result == small[1].result
    tracemalloc.start()
    try:
        large = simulate(program(1 << 17), shapes_only=True)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    assert large.result[0] >= 2 * (64 << 30)


def test_ranks_with_a_terabyte_between_them_fit():
    async def worker(comm):
        await comm.device.default_stream.submit(comm.all_reduce, comm.device.empty(1 << 30))

    run = simulate(lambda: ms.run_ranks(worker, size=128), shapes_only=True)
    info = CostInfo("all_reduce", "", 0, category="collective", group_size=128, payload=8 << 30)
    assert run.elapsed == pytest.approx(CostModel()(info))


def test_the_default_model_charges_a_large_matmul_for_its_arithmetic():
    shapes = ((1000, 2000), (2000, 3000), (1000, 3000))
    model = CostModel(launch_latency=1, flops=1e9)
    assert model(CostInfo("matmul", "", 0, shapes=shapes)) == 13


def test_errors_and_deadlocks_are_raised_as_they_are():
    async def fails():
        async with ms.open_device() as device:
            await device.default_stream.submit(math.sqrt, -1)

    with pytest.raises(ValueError, match=r"math domain|nonnegative"):
        simulate(fails)
    with pytest.raises(ms.DeadlockError, match="no further"):
        simulate(trio.sleep_forever)


@pytest.mark.parametrize("seconds", [-1, math.nan, math.inf, None])
def test_a_bad_cost_is_named(seconds):
    async def program():
        async with ms.open_device() as device:
            await device.default_stream.submit(stage, 1)

    with pytest.raises(ms.UsageError, match="'stage' on stream 'default'"):
        simulate(program, cost=lambda info: seconds)
    with pytest.raises(ms.UsageError, match="link_bandwidth"):
        CostModel(link_bandwidth=0)
