"""`run_ranks` itself, and what holds only with all ranks in one process."""

import json
import sys
import threading

import numpy as np
import pytest
import trio

import millstream as ms
from millstream.scheduler.transports import movement
from millstream.scheduler.transports.local import LocalTransport
from millstream.streams.checks import deadlock
from support import Blocker, Hold, eventually, on_each_loop

TIMEOUT = 30  # Far beyond any of these tests: a cycle that took this long was not proved.


async def nothing(comm):
    pass


async def cycle_of(worker, size=2, **options):
    with pytest.raises(ms.DeadlockError, match="wait for each other") as caught:
        await ms.run_ranks(worker, size=size, timeout=TIMEOUT, **options)
    return str(caught.value)


@on_each_loop
async def test_each_rank_has_a_device_of_its_own_with_the_options_given():
    async def worker(comm):
        assert ms.current_stream() is comm.device.default_stream
        return comm.device, comm.rank, comm.size

    async with ms.open_device() as outer:
        with outer.stream():
            results = await ms.run_ranks(worker, size=3, ordering="explicit")
    assert [result[1:] for result in results.values()] == [(0, 3), (1, 3), (2, 3)]
    assert len({device for device, _, _ in results.values()}) == 3
    assert all(device.ordering == "explicit" for device, _, _ in results.values())


@pytest.mark.parametrize(
    ("worker", "options", "words"),
    [
        (nothing, {}, "size"),
        (nothing, {"size": 0}, "size"),
        (nothing, {"size": 2, "timeout": 0}, "timeout"),
        (nothing, {"size": 2, "transport": "nccl"}, "'local' or 'mpi'"),
        (nothing, {"size": 2, "ordering": "any"}, "ordering"),
        (nothing, {"size": 2, "wrokers": 1}, "no option 'wrokers'"),
        (nothing, {"size": 2, "device": "abacus"}, "no device kind"),
        (lambda comm: None, {"size": 2}, "async function"),
        (None, {"size": 2}, "async function"),
    ],
)
async def test_bad_arguments_are_refused(worker, options, words):
    with pytest.raises(ms.MillstreamError, match=words):
        await ms.run_ranks(worker, **options)


async def test_bad_calls_are_refused():
    async def worker(comm):
        x = comm.device.zeros(4)
        async with ms.open_device() as other:
            refusals = {
                "by keyword": lambda: comm.all_reduce(x, "sum"),
                "doesn't take root=": lambda: comm.all_reduce(x, root=0),
                "needs a buffer": lambda: comm.all_gather(),
                "takes one buffer": lambda: comm.all_gather(x, x),
                "can't take the max": lambda: comm.all_reduce(np.ones(2, complex), op="max"),
                "root must be a rank": lambda: comm.broadcast(x, root=1),
                "dst= must be a rank": lambda: comm.send(x),
                "splits along axis 0": lambda: comm.scatter(1.0),
                "must add up": lambda: comm.all_to_all(x, counts=[3]),
                "for each of 1 ranks": lambda: comm.all_to_all(x, counts=[2, 2]),
                "must not share": lambda: comm.all_reduce(x[:2], x[2:], out=(x[:2], x[1:3])),
                "no positional": lambda: comm.barrier(x),
                "from comm.device": lambda: comm.barrier(stream=other.default_stream),
                "buffer.to": lambda: comm.all_reduce(other.zeros(4)),
                "none twice": lambda: comm.subgroup([0, 0]),
                "list of ranks": lambda: comm.subgroup(0),
            }
            for words, call in refusals.items():
                with pytest.raises(ms.MillstreamError, match=words):
                    call()
        return comm

    results = await ms.run_ranks(worker, size=1)
    with pytest.raises(ms.ClosedError):
        results[0].barrier()


async def test_a_repeated_call_is_checked_again_where_it_differs():
    async def worker(comm):
        x, y = comm.device.zeros(4), comm.device.zeros(4)
        frozen = np.zeros(4)
        frozen.flags.writeable = False
        comm.all_reduce(x, out=y)
        with pytest.raises(ms.UsageError, match="read-only"):
            comm.all_reduce(x, out=comm.device.wrap(frozen))
        y.free()
        with pytest.raises(ms.ClosedError):
            comm.all_reduce(x, out=y)

    await ms.run_ranks(worker, size=1)


async def test_without_mpi4py_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ms.MillstreamError, match=r"pip install 'millstream\[mpi\]'"):
        await ms.run_ranks(nothing, transport="mpi")


async def test_peers_are_cancelled_before_a_failed_rank_has_waited_for_its_threads(caplog):
    blocker = Blocker()

    async def worker(comm):
        if comm.rank == 0:
            comm.device.stream().submit(blocker)
            await blocker.started()
            raise KeyError
        try:
            await comm.barrier()
        finally:
            blocker.release()

    with pytest.raises(KeyError):
        await ms.run_ranks(worker, size=2, timeout=TIMEOUT)
    assert blocker.returned
    assert not caplog.records


async def test_a_cycle_is_printed_across_streams_ranks_and_groups():
    async def worker(comm):
        pairs = [comm.subgroup([rank, (rank + 1) % 3]) for rank in range(3)]
        first, second = comm.device.stream("first"), comm.device.stream("second")
        x = pairs[comm.rank].all_reduce(1.0, stream=first)
        await pairs[comm.rank - 1].all_reduce(x, stream=second).numpy()

    text = await cycle_of(worker, size=3)
    for rank in range(3):
        assert f"on stream 'first' of rank {rank}" in text
        assert f"on stream 'second' of rank {rank}" in text
    assert "x = pairs[comm.rank].all_reduce(1.0, stream=first)" in text
    assert "group [2, 0]" in text


async def test_a_cycle_closed_by_a_collective_starting():
    async def worker(comm):
        hold = Hold(comm.device.default_stream)
        comm.send(1, dst=1 - comm.rank)
        received = comm.recv(src=1 - comm.rank)
        await comm.barrier(stream=comm.device.stream())
        hold.release()
        await received.numpy()

    await cycle_of(worker)


async def test_a_cycle_closed_by_a_task_coming_to_the_front():
    async def worker(comm):
        side = comm.device.stream("side")
        sent = comm.send(1, dst=1 - comm.rank)
        hold = Hold(side)
        side.wait_event(sent)
        received = comm.recv(src=1 - comm.rank, stream=side)
        await comm.barrier(stream=comm.device.stream())
        await trio.testing.wait_all_tasks_blocked()
        hold.release()
        await received.numpy()

    await cycle_of(worker)


async def test_a_cycle_through_a_wait_for_memory():
    async def worker(comm):
        sending, receiving = comm.device.stream(), comm.device.stream()
        x = sending.upload(np.ones(1 << 17))
        comm.send(x, dst=1 - comm.rank, stream=sending)
        del x
        room = comm.device.empty(1 << 17)
        await comm.recv(src=1 - comm.rank, out=room, stream=receiving).numpy()

    assert "waits for memory from 'send'" in await cycle_of(worker, memory_limit=3 << 19)


async def test_a_cycle_through_a_function_that_awaits():
    async def worker(comm):
        go = trio.Event()

        async def inner():
            await go.wait()
            await comm.barrier(stream=comm.device.stream())

        task = comm.device.default_stream.submit(inner) if comm.rank == 0 else None
        total = comm.all_reduce(1)
        go.set()
        await (task or comm.barrier())
        await total.numpy()

    with pytest.raises(ms.DeadlockError, match="awaits 'barrier'"):
        await ms.run_ranks(worker, size=2, timeout=TIMEOUT)


async def test_a_cycle_within_one_rank():
    async def worker(comm):
        comm.send(1, dst=0)
        await comm.recv(src=0).numpy()

    await cycle_of(worker, size=1)


@on_each_loop
async def test_a_pipeline_that_runs_ahead_is_no_cycle():
    async def worker(comm):
        x = comm.device.zeros(3)
        for _ in range(100):
            x = comm.send_recv(x + 1, dst=(comm.rank + 1) % 4, src=(comm.rank - 1) % 4)
            x = comm.all_reduce(x, op="max")
        return (await x.numpy()).tolist()

    assert await ms.run_ranks(worker, size=4) == {rank: [100] * 3 for rank in range(4)}


async def test_ranks_that_submit_alike_pay_for_no_search(monkeypatch):
    searches = []
    monkeypatch.setattr(deadlock, "find_cycle", searches.append)

    async def worker(comm):
        streams = [comm.device.stream(), comm.device.stream()]
        x = comm.device.zeros(3)
        for step in range(50):
            x = comm.all_reduce(x, stream=streams[step % 2])
        await x.numpy()

    await ms.run_ranks(worker, size=8)
    assert not searches


async def test_256_ranks():
    async def worker(comm):
        mine = np.arange(256) + 256 * comm.rank
        results = [
            comm.all_reduce(mine),
            comm.reduce_scatter(mine),
            comm.all_gather(comm.rank),
            comm.all_to_all(mine),
        ]
        found = [await result.numpy() for result in results]
        with pytest.raises(ms.CollectiveError) as caught:
            await comm.all_reduce(mine[: 1 + (comm.rank == 100)]).numpy()
        return found, str(caught.value)

    table = np.arange(256 * 256).reshape(256, 256)
    for rank, (found, text) in (await ms.run_ranks(worker, size=256)).items():
        expected = [table.sum(0), table.sum(0)[rank : rank + 1], np.arange(256), table[:, rank]]
        assert all(map(np.array_equal, found, expected))
        assert "ranks 0-99, 101-255" in text
        assert len(text.splitlines()) == 4


async def test_a_big_reduction_is_shared_among_the_ranks_workers(monkeypatch):
    threads, fold = set(), movement.fold
    both = threading.Barrier(2, timeout=TIMEOUT)

    def watched(*arguments):
        if threading.current_thread() not in threads:
            threads.add(threading.current_thread())
            both.wait()
        fold(*arguments)

    async def worker(comm):
        return await comm.all_reduce(comm.device.wrap(np.ones(1 << 20))).numpy()

    monkeypatch.setattr(movement, "fold", watched)
    results = await ms.run_ranks(worker, size=2)
    assert (results[0] == 2).all() and (results[1] == 2).all()
    assert threading.current_thread() not in threads


async def test_memory_and_records_do_not_pile_up():
    async def worker(comm):
        for step in range(20):
            await comm.all_gather(np.ones(1 + step)).numpy()
            with pytest.raises(ms.MillstreamError):
                await comm.all_reduce(1, op="sum" if comm.rank else "median").numpy()
        await comm.barrier()
        return list(comm._membership.transport._book)

    assert await ms.run_ranks(worker, size=3) == {0: [], 1: [], 2: []}

    async def idle(comm):
        await comm.all_gather(np.ones(1000)).numpy()
        await eventually(lambda: comm.device.statistics().memory.in_use == 0)

    await ms.run_ranks(idle, size=2)


async def test_a_trace_has_each_ranks_part(tmp_path):
    async def worker(comm):
        await comm.all_reduce(np.ones(4)).numpy()

    with ms.trace() as trace:
        await ms.run_ranks(worker, size=2)
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    parts = [event for event in events if event["ph"] == "X" and event["name"] == "all_reduce"]
    assert len({event["pid"] for event in parts}) == 2


def test_the_simulator_finds_at_once_what_only_a_timeout_could():
    async def worker(comm):
        groups = [comm.subgroup([0, 1]), comm.subgroup([0, 1])]
        await groups[comm.rank].barrier()
        await groups[1 - comm.rank].barrier()

    with pytest.raises(ms.testing.ScheduleFailure) as caught:
        ms.testing.explore(lambda: ms.run_ranks(worker, size=2))
    assert isinstance(caught.value.__cause__, ms.DeadlockError)


def test_no_schedule_changes_a_result():
    async def worker(comm):
        side = comm.device.stream()
        joined = comm.all_gather(np.ones(comm.rank), stream=side)
        passed = comm.send_recv(comm.rank, dst=(comm.rank + 1) % 3, src=(comm.rank - 1) % 3)
        assert (await comm.all_reduce(joined * passed).numpy()).tolist() == [3, 3, 3]

    async def program():
        await ms.run_ranks(worker, size=3)

    ms.testing.explore(program, runs=25)


async def test_a_call_that_is_halfway_through_its_posts_is_in_no_cycle(monkeypatch):
    post = LocalTransport.post

    def post_and_search(self, part):
        post(self, part)
        self._hub._search()  # As the loop may, while a worker is between a send and its receive.

    monkeypatch.setattr(LocalTransport, "post", post_and_search)

    async def worker(comm):
        hold = Hold(comm.device.default_stream)
        received = comm.send_recv(np.ones(1), dst=0, src=0)
        hold.release()
        return await received.numpy()

    assert await ms.run_ranks(worker, size=1) == {0: 1}
