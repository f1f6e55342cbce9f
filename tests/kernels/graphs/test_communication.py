"""Collectives inside graphs."""

import numpy as np
import pytest
import trio

import millstream as ms
from millstream import ops
from support import Hold, eventually


def own(comm, *values):
    return comm.device.default_stream.upload(np.float32(values) + comm.rank)


async def values(buffer):
    return (await buffer.numpy()).tolist()


async def run(worker, size=2, **options):
    return await ms.run_ranks(worker, size=size, timeout=30, **options)


@pytest.mark.filterwarnings("ignore:.*the CPU runs it:RuntimeWarning")
@pytest.mark.parametrize("device", ["cpu", "sim", "torch:cpu"])
async def test_every_collective_gives_its_eager_result(device):
    if device.startswith("torch"):
        pytest.importorskip("torch")

    async def worker(comm):
        other = 1 - comm.rank

        def everything(x, counts):
            if comm.rank:
                comm.send(x * 3, dst=0)
            received = x if comm.rank else comm.recv(src=1)
            comm.barrier()
            return [
                received + 1,
                *comm.all_reduce(x, x * 2, op="max"),
                comm.all_reduce(x[x > 1][:1]),
                comm.reduce(x, root=1),
                comm.broadcast(x, root=1),
                comm.broadcast(None if comm.rank else x),
                comm.all_gather(x[comm.rank :]) * 2,
                comm.gather(x),
                comm.scatter(x, counts=[0, 2]),
                comm.reduce_scatter(x),
                comm.all_to_all(x, counts=counts),
                comm.send_recv(x, dst=other, src=other, out=ops.zeros_like(x)),
            ]

        graph, found = ms.graph(everything), []
        for function in (everything, graph, graph):
            results = function(own(comm, 1, 2), comm.device.default_stream.upload([2, 0]))
            found.append([await values(each) for each in results])
        assert found[0] == found[1] == found[2]

    await run(worker, device=device)


async def test_small_all_reduces_share_a_call_whatever_else_a_rank_does():
    seen = []
    log = ms.kernel(lambda x: seen.append(x.tolist()), infer=lambda x: None)

    async def worker(comm):
        @ms.graph
        def step(a, b):
            first = comm.all_reduce(a)
            if comm.rank == 0:
                log(first + 1)
            second = comm.all_reduce(b * 2)
            return comm.all_reduce(first + second), comm.all_reduce(a, op="max")

        operands = own(comm, 1), own(comm, 2)
        assert "fused 2 all-reduces into 1 bucket" in step.explain(*operands)
        return [await values(each) for each in step(*operands)]

    assert await run(worker) == {0: [[26], [2]], 1: [[26], [2]]}
    assert seen == [[4]]


async def test_results_that_are_needed_one_after_another_are_waited_for_once():
    async def worker(comm):
        step = ms.graph(lambda x: [comm.all_reduce(x) + 1 for _ in range(3)], skip="buckets")
        assert "1 wait among" in step.explain(own(comm, 1))

    await run(worker)


async def test_a_group_of_one_needs_no_stream_for_communication():
    async def worker(comm):
        step = ms.graph(lambda x: (comm.all_reduce(x + 1, op="mean"), comm.all_reduce(x, out=x)))
        assert "one stream is enough" in step.explain(own(comm, 1))
        whole_numbers = comm.device.default_stream.upload([1])
        averaged = ms.graph(lambda x: comm.all_reduce(x, op="mean"))(whole_numbers)
        assert averaged.dtype == "float64"
        return [await values(each) for each in (*step(own(comm, 1)), averaged)]

    assert await run(worker, size=1) == {0: [[2], [1], [1]]}


async def test_what_only_the_root_reads_does_not_change_its_buckets():
    async def worker(comm):
        @ms.graph
        def step(a, b):
            comm.broadcast(b)
            return comm.all_reduce(a), comm.all_reduce(b, out=b)

        return [await values(each) for each in step(own(comm, 1), own(comm, 2))]

    assert await run(worker) == {0: [[3], [5]], 1: [[3], [5]]}


async def test_a_pending_collective_holds_no_worker_and_later_steps_pass_it():
    ran = []
    note = ms.kernel(lambda x: ran.append(1), infer=lambda x: None)

    async def worker(comm):
        @ms.graph
        def step(x):
            total = comm.all_reduce(x) + 1
            note(x)
            return total

        if comm.rank:
            await eventually(lambda: ran)
        total = step(own(comm, 1))
        assert await comm.device.stream().run(int) == 0
        return await values(total)

    assert await run(worker, workers=1) == {0: [4], 1: [4]}


async def test_what_was_recorded_on_two_streams_does_not_queue_on_one():
    async def worker(comm):
        side, other = comm.device.stream(), 1 - comm.rank

        @ms.graph
        def swap(x):
            with side:
                received = comm.recv(src=other, out=ops.zeros_like(x)) * 2
            comm.send(x + 1, dst=other)
            return received

        return await values(swap(own(comm, 1)))

    assert await run(worker) == {0: [6], 1: [4]}


async def test_a_step_is_not_moved_behind_one_that_waits_for_its_echo():
    async def worker(comm):
        side = comm.device.stream()

        @ms.graph
        def ask(x):
            answer = comm.recv(src=1, stream=side)
            comm.send(comm.all_reduce(comm.all_reduce(x) + 1) + 1, dst=1)
            return answer * 2

        if comm.rank == 0:
            return await values(ask(own(comm, 1)))
        comm.all_reduce(comm.all_reduce(own(comm, 1)))
        comm.send(comm.recv(src=0), dst=0)

    assert await run(worker) == {0: [16], 1: None}


@pytest.mark.parametrize("mishap", ["fails", "is cancelled", "has no room"])
async def test_the_peers_of_a_replay_that_goes_wrong_fail_and_stay_in_step(mishap):
    async def worker(comm):
        @ms.graph
        def step(x, ids):
            total = comm.all_reduce(ops.take(x, ids))
            return comm.all_reduce(total), ops.zeros(1 << 18, "uint8")

        stream, x, ids = comm.device.stream(), own(comm, 1), np.array([0])
        if comm.rank == 0:
            with pytest.raises(ms.CollectiveError):
                await stream.submit(step, x, ids)
        elif mishap == "fails":
            with pytest.raises(IndexError):
                await stream.submit(step, x, ids + 5)
        elif mishap == "is cancelled":
            hold = Hold(stream)
            stream.submit(step, x, ids).cancel()
            hold.release()
        else:
            ballast = comm.device.empty(7 << 17, "uint8")
            with pytest.raises(ms.OutOfMemoryError):
                step(x, ids)
            ballast.free()
        return await values(step(x, ids)[0])

    assert await run(worker, memory_limit=1 << 20) == {0: [6], 1: [6]}


async def test_the_first_cause_is_the_kernel_that_failed_inside():
    async def worker(comm):
        step = ms.graph(lambda x, ids: comm.all_reduce(ops.take(x, ids)))
        total = step(own(comm, 1), np.array([5 * comm.rank]))
        await (trio.sleep_forever() if comm.rank else total.numpy())

    with pytest.raises(IndexError):
        await run(worker)


async def test_a_cycle_through_replays_is_a_deadlock():
    async def worker(comm):
        other = 1 - comm.rank
        ms.graph(lambda x: comm.send(x, dst=other))(own(comm, 1))
        await ms.graph(lambda: comm.recv(src=other))().numpy()

    with pytest.raises(ms.DeadlockError, match="waits for"):
        await ms.run_ranks(worker, size=2)


async def test_leaving_a_scope_abandons_a_replay_that_waits_for_its_peers():
    async def worker(comm):
        step = ms.graph(lambda x: comm.all_reduce(x + 1))
        if comm.rank:
            await eventually(lambda: left)
            with pytest.raises(ms.CollectiveError, match="cancelled"):
                await step(own(comm, 1)).numpy()
            return
        with trio.CancelScope() as scope:
            async with ms.scope():
                task = comm.device.stream().submit(step, own(comm, 1))
                await eventually(lambda: "all_reduce" in comm.device.describe())
                scope.cancel()
        left.append(task.cancelled())

    left = []
    await run(worker)
    assert left == [True]


async def test_only_its_steps_count_as_compute_that_hides_communication():
    async def worker(comm):
        await ms.graph(lambda x: comm.all_reduce(x + 1) + 1)(own(comm, 1)).numpy()

    with ms.trace() as trace:
        await run(worker)
    assert [rank.overlap_pct for rank in trace.summary().ranks] == [0, 0]


def test_communication_overlaps_compute_in_simulated_time():
    def program(skip):
        async def worker(comm):
            step = ms.graph(lambda x: (comm.all_reduce(x), x @ x), name="step", skip=skip)
            await comm.device.default_stream.submit(step, own(comm, 1))

        return lambda: ms.run_ranks(worker, size=2)

    def cost(info):
        return {"step": 1, "all_reduce": 1}.get(info.name, 0)

    elapsed = [ms.testing.simulate(program(skip), cost=cost).elapsed for skip in ((), "branches")]
    assert elapsed == pytest.approx([1, 2])
