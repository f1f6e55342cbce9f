"""Nothing hangs silently, on any transport."""

import contextlib
import functools
import threading

import numpy as np
import pytest

import millstream as ms
from support import Hold, background, eventually
from support.ranks import on_each_transport

LENGTHS = [4, 100_000]
BRIEF = 0.4  # A timeout that is meant to run out.


@contextlib.contextmanager
def raises(kind, *words):
    with pytest.raises(kind) as caught:
        yield caught
    text = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    assert all(word in text for word in words), text


async def still_works(comm):
    assert await comm.all_reduce(1).numpy() == comm.size


async def for_ever(comm):
    await Hold(comm.device.stream()).task


def side_group(comm):
    """Returns what makes the ranks wait for each other, without using `comm` or its streams."""
    group = comm.subgroup(range(comm.size))
    return lambda: group.barrier(stream=comm.device.stream())


@on_each_transport
async def test_every_rank_gets_a_table_of_shapes_and_lines(run):
    async def worker(comm):
        for length in (8, 100_008):
            if comm.rank == 0:
                first = comm.all_reduce(np.ones(length))
            else:
                first = comm.all_reduce(np.ones(length + 1))
            with raises(ms.CollectiveError, "disagree on shape") as caught:
                await first.numpy()
            rows = str(caught.value).splitlines()[1:-1]
            assert len(rows) == comm.size
            assert all(word in rows[0] for word in ("rank 0", f"[{length}]", "ones(length))"))
            assert all(word in rows[1] for word in ("rank 1", f"[{length + 1}]", "length + 1))"))
            assert "test_failures.py:" in rows[1]
        await still_works(comm)

    await run(worker)


@on_each_transport
async def test_any_kind_of_disagreement_is_named(run):
    async def worker(comm):
        odd, x = comm.rank == 1, np.ones((6, 2))
        room = comm.device.empty((5, 2)) if odd else None
        counts = [0] * (comm.size - 1) + [6] if odd else None
        calls = [
            ("kind", lambda: comm.all_gather(x) if odd else comm.all_reduce(x)),
            ("dtype", lambda: comm.all_reduce(x.astype("int8") if odd else x)),
            ("op", lambda: comm.all_reduce(x, op="max" if odd else "min")),
            ("root", lambda: comm.reduce(x, root=int(odd))),
            ("shape", lambda: comm.broadcast(x.T if odd else x)),
            ("shape", lambda: comm.all_gather(x.T if odd else x)),
            ("shape", lambda: comm.all_gather(x, out=room)),
            ("counts", lambda: comm.reduce_scatter(x, counts=counts)),
            ("the number of buffers", lambda: comm.all_reduce(*[x] * (2 + odd))[0]),
        ]
        for field, call in calls:
            with raises(ms.CollectiveError, f"disagree on {field}"):
                await call().numpy()
        await still_works(comm)

    await run(worker)


@on_each_transport(sizes=[2])
async def test_a_recv_into_the_wrong_shape_fails_both_ends(run):
    async def worker(comm):
        with raises(ms.CollectiveError, "send(float64[3])", "recv() into float64[4]"):
            if comm.rank == 0:
                await comm.send(np.ones(3), dst=1)
            else:
                await comm.recv(src=0, out=comm.device.empty(4)).numpy()

    await run(worker)


@on_each_transport
async def test_a_refused_call_takes_its_number(run):
    async def worker(comm):
        x, freed = comm.device.zeros(4), comm.device.zeros(4)
        freed.free()
        refusals = [
            (ms.UsageError, lambda: comm.all_reduce(x, op="median")),
            (ms.ShapeError, lambda: comm.all_reduce(x, out=comm.device.empty(5))),
            (ms.DTypeError, lambda: comm.all_reduce(x, out=comm.device.empty(4, "int8"))),
            (ms.DTypeError, lambda: comm.all_reduce(x, stream="default")),
            (ms.ClosedError, lambda: comm.all_reduce(freed)),
        ]
        for error, call in refusals:
            if comm.rank == 0:
                with raises(error):
                    call()
            else:
                with raises(ms.CollectiveError, "without rank 0", f"refused with {error.__name__}"):
                    await comm.all_reduce(x).numpy()
            await still_works(comm)

    await run(worker)


@on_each_transport
async def test_the_peers_of_a_skipped_call_are_told_why(run):
    async def worker(comm):
        def fill(array):
            if comm.rank == 1:
                raise KeyError("no such batch")

        for length in LENGTHS:
            x = comm.device.zeros(length)
            comm.device.default_stream.submit(fill, ms.writes(x))
            with raises(KeyError if comm.rank == 1 else ms.CollectiveError, "no such batch"):
                await comm.all_reduce(x).numpy()
        await still_works(comm)

    await run(worker)


@on_each_transport
async def test_the_peers_of_a_call_cancelled_in_its_queue_fail_without_waiting_for_it(run):
    async def worker(comm):
        stream = comm.device.stream()
        if comm.rank == 0:
            hold = Hold(stream)
            assert stream.submit(comm.barrier).cancel()
        else:
            with raises(ms.CollectiveError, "rank 0  was cancelled"):
                await stream.submit(comm.barrier)
        await still_works(comm)
        if comm.rank == 0:
            hold.release()

    await run(worker)


@on_each_transport
async def test_a_call_that_waits_for_its_peers_can_be_called_off(run):
    async def worker(comm):
        meet, stream = side_group(comm), comm.device.default_stream
        for length, by_scope in [(length, how) for length in LENGTHS for how in (False, True)]:
            x = comm.device.zeros(length)
            if comm.rank == 0:
                with contextlib.suppress(KeyError):
                    async with ms.scope():
                        task = stream.submit(comm.all_reduce, x)
                        await eventually(lambda: "waits for rank" in comm.device.describe())
                        if by_scope:
                            raise KeyError
                        assert task.cancel()
                assert task.cancelled()
            await meet()
            if comm.rank != 0:
                with raises(ms.CollectiveError, "rank 0  was cancelled"):
                    await comm.all_reduce(x).numpy()
            await meet()
        await still_works(comm)

    await run(worker)


@on_each_transport
async def test_cancelling_at_any_moment_gives_right_values_or_an_error(run):
    async def worker(comm):
        for step in range(60):
            x = np.ones(LENGTHS[step % 2])
            task = comm.device.default_stream.submit(comm.all_reduce, x)
            if step % comm.size == comm.rank:
                for _ in range(step % 5):
                    await comm.device.stream().run(abs, 0)
                task.cancel()
            with contextlib.suppress(ms.TaskCancelled, ms.CollectiveError):
                assert ((await (await task).numpy()) == comm.size).all()
        await still_works(comm)

    await run(worker)


@on_each_transport(sizes=[2])
async def test_a_receiver_without_room_fails_its_sender(run):
    async def worker(comm):
        if comm.rank == 0:
            with raises(ms.CollectiveError, "rank 1  failed with OutOfMemoryError"):
                await comm.send(comm.device.wrap(np.ones(1 << 18)), dst=1)
        else:
            with raises(ms.OutOfMemoryError):
                await comm.recv(src=0).numpy()

    await run(worker, memory_limit=1 << 20)


@on_each_transport
async def test_a_rank_that_returns_fails_only_the_calls_that_it_did_not_join(run):
    async def worker(comm):
        total = comm.all_reduce(1)
        if comm.rank != 0:
            assert await total.numpy() == comm.size
            for call in (comm.barrier, lambda: comm.recv(src=0).numpy()):
                with raises(ms.CollectiveError, "rank 0  returned without joining"):
                    await call()

    await run(worker)


@on_each_transport(sizes=[2])
async def test_ranks_that_all_return_with_unmatched_sends_do_not_wait_for_the_timeout(run):
    async def worker(comm):
        comm.send(1, dst=1 - comm.rank)

    with raises(ms.CollectiveError, "returned without joining"):
        await run(worker)


@on_each_transport(sizes=[2])
async def test_a_function_may_join_after_its_rank_has_returned(run):
    async def worker(comm):
        stream = comm.device.stream()
        stream.submit(abs, 0)
        stream.submit(still_works, comm)

    await run(worker)


@on_each_transport
async def test_a_rank_that_raises_ends_the_run_with_its_own_error(run):
    async def worker(comm):
        await comm.barrier()
        if comm.rank == 0:
            raise KeyError("the cause")
        await (comm.barrier() if comm.rank == 1 else for_ever(comm))

    with raises(KeyError, "the cause", "on rank 0"):
        await run(worker)


@on_each_transport
async def test_the_cause_is_raised_even_if_a_peer_hears_of_it_first(run):
    async def worker(comm, returns):
        stream = comm.device.default_stream
        total = comm.all_reduce(stream.submit(divmod, 1, 1 - comm.rank))
        if comm.rank != 1:
            await total.numpy()
        elif returns:
            Hold(comm.device.stream())
        else:
            await for_ever(comm)

    for returns in (False, True):
        with raises(ZeroDivisionError, "on rank 1"):
            await run(functools.partial(worker, returns=returns))


@on_each_transport(sizes=[2])
async def test_a_failure_that_nothing_awaited_is_raised_bare(run):
    async def worker(comm):
        comm.device.default_stream.submit(divmod, 1, comm.rank)

    with raises(ZeroDivisionError, "on rank 0"):
        await run(worker)


@on_each_transport(sizes=[2])
async def test_an_error_that_cannot_be_pickled_still_reaches_every_rank(run):
    async def worker(comm):
        if comm.rank == 0:
            raise KeyError("the cause", threading.Lock())
        await comm.barrier()

    with raises((KeyError, ms.CollectiveError), "the cause", "on rank 0"):
        await run(worker)


@on_each_transport(sizes=[2])
async def test_cancelling_the_run_ends_every_rank(run):
    started, ended = [], []

    async def worker(comm):
        try:
            await comm.barrier()
            started.append(comm.rank)
            await comm.recv(src=1 - comm.rank).numpy()
        finally:
            ended.append(comm.rank)

    async def attempt():
        with contextlib.suppress(ms.CollectiveError):  # Another process was cancelled first.
            await run(worker)

    async with background(attempt) as job:
        await eventually(lambda: started or job.finished)
        job.cancel()
    assert len(ended) == (1 if run.transport != "local" else 2)


@on_each_transport(sizes=[2])
async def test_sending_before_receiving_on_one_stream_is_a_deadlock_at_any_size(run):
    async def worker(comm):
        other, tasks = 1 - comm.rank, []
        for length in LENGTHS:
            stream = comm.device.stream(f"of {length}")
            tasks.append(stream.submit(comm.send, np.ones(length), dst=other))
            tasks.append(stream.submit(comm.recv, src=other))
        for task in tasks:
            with raises(ms.DeadlockError, "'send' on stream", "of rank 0", "of rank 1"):
                await task

    # Only within one process can the cycle be proved.
    await run(worker, **({"timeout": BRIEF} if run.transport != "local" else {}))


@on_each_transport(sizes=[2])
async def test_groups_awaited_in_opposite_orders_time_out_and_stay_broken(run):
    async def worker(comm):
        groups = [comm.subgroup([0, 1]), comm.subgroup([0, 1])]
        first = groups[comm.rank]
        words = f"for rank {1 - comm.rank}", "has not joined", "On rank 0:", "On rank 1:"
        with raises(ms.DeadlockError, *words, "await first.barrier()"):
            await first.barrier()
        with raises(ms.DeadlockError, "earlier call timed out"):
            await first.barrier()
        await still_works(comm)

    await run(worker, timeout=BRIEF)


@on_each_transport(sizes=[3])
async def test_a_timeout_says_what_the_missing_rank_is_doing(run):
    async def worker(comm):
        if comm.rank == 2:
            Hold(comm.device.stream("loader"))
            await for_ever(comm)
        await comm.barrier()

    with raises(ms.DeadlockError, "for rank 2", "On rank 2:", "on stream 'loader' of rank 2"):
        await run(worker, timeout=BRIEF)


@on_each_transport(sizes=[3])
async def test_describe_says_whom_a_collective_waits_for(run):
    async def worker(comm):
        meet = side_group(comm)
        total = comm.all_reduce(1) if comm.rank < 2 else None
        if comm.rank == 0:
            words = "waits for rank 2 to join collective 1"
            await eventually(lambda: words in comm.device.describe())
            assert "total = comm.all_reduce(1)" in comm.device.describe()
        await meet()
        assert await (comm.all_reduce(1) if total is None else total).numpy() == 3

    await run(worker)


@on_each_transport(sizes=[2])
async def test_a_dropped_buffer_that_is_being_sent_is_not_reused_for_a_receive(run):
    async def worker(comm):
        sending, receiving, other = comm.device.stream(), comm.device.stream(), 1 - comm.rank
        for length in LENGTHS:
            x = sending.upload(np.full(length, float(comm.rank)))
            comm.send(x, dst=other, stream=sending)
            del x
            room = receiving.upload(np.zeros(length))
            comm.recv(src=other, out=room, stream=receiving)
            assert (await room.numpy() == other).all()

    await run(worker)
