"""What each collective computes, on every transport."""

import functools
import importlib.util
import itertools

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support import Hold, eventually
from support.ranks import on_each_transport

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "longdouble"),
]
UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
# Small enough to ride along with a description, too big for that, and several blocks with a rest.
ROWS = [0, 7, 5_003, 150_001]


def values(rank, shape, dtype="float32"):
    """What `rank` contributes, which any rank can work out."""
    random = np.random.default_rng(rank)
    if np.dtype(dtype).kind == "f":
        return np.asarray(random.standard_normal(shape)).astype(dtype)
    return np.asarray(random.integers(0, 2 if dtype == "bool" else 120, shape)).astype(dtype)


def reduced(op, arrays):
    """In rank order, with half floats rounded once."""
    dtype = arrays[0].dtype
    if op == "mean" and dtype.kind != "f":
        dtype = np.dtype("float64")
    wide = [array.astype("float32" if dtype == "float16" else dtype) for array in arrays]
    with np.errstate(all="ignore"):
        total = functools.reduce(UFUNCS.get(op, np.add), wide)
        return np.asarray(total / len(arrays) if op == "mean" else total).astype(dtype)


def everyone(comm, shape, dtype="float32"):
    return [values(rank, shape, dtype) for rank in range(comm.size)]


def upload(comm, array):
    return comm.device.default_stream.upload(array)


async def check(buffer, expected):
    np.testing.assert_array_equal(await buffer.numpy(), expected, strict=True)


@on_each_transport
async def test_every_reduction_of_every_dtype_is_exactly_the_fold_in_rank_order(run):
    async def worker(comm):
        for dtype, shape in itertools.product(DTYPES, [(3, 5), (17_001,)]):
            arrays = everyone(comm, shape, dtype)
            x = upload(comm, arrays[comm.rank])
            results = {op: comm.all_reduce(x, op=op) for op in [*UFUNCS, "mean"]}
            for op, result in results.items():
                await check(result, reduced(op, arrays))

    await run(worker)


@on_each_transport
async def test_reductions_of_any_length(run):
    async def worker(comm):
        last = comm.size - 1
        for rows in ROWS:
            arrays = everyone(comm, (rows, 3))
            x, total = upload(comm, arrays[comm.rank]), reduced("sum", arrays)
            await check(comm.all_reduce(x), total)
            nothing = np.empty(0, "float32")
            await check(comm.reduce(x, root=last), total if comm.rank == last else nothing)
            await check(comm.reduce_scatter(x), np.array_split(total, comm.size)[comm.rank])
            counts = [0] * last + [rows]
            mean = reduced("mean", arrays)[: counts[comm.rank]]
            await check(comm.reduce_scatter(x, op="mean", counts=counts), mean)

    await run(worker)


@on_each_transport
async def test_broadcast_and_scatter_of_any_length(run):
    async def worker(comm):
        for rows in ROWS:
            roots = values(1, (rows, 3))
            x = upload(comm, values(comm.rank, (rows, 3)))
            only_roots = x if comm.rank == 1 else None
            await check(comm.broadcast(x, root=1), roots)
            await check(comm.broadcast(only_roots, root=1), roots)
            share = np.array_split(roots, comm.size)[comm.rank]
            await check(comm.scatter(x, root=1), share)
            await check(comm.scatter(only_roots, root=1), share)
            counts = [rows] + [0] * (comm.size - 1)
            await check(comm.scatter(x, root=1, counts=counts), roots[: counts[comm.rank]])

    await run(worker)


@on_each_transport
async def test_gathers_join_rows_of_different_lengths(run):
    async def worker(comm):
        for rows in ROWS:
            arrays = [values(rank, (rows * rank, 3)) for rank in range(comm.size)]
            x, joined = upload(comm, arrays[comm.rank]), np.concatenate(arrays)
            await check(comm.all_gather(x), joined)
            await check(comm.gather(x), joined if comm.rank == 0 else np.empty(0, "float32"))
        await check(comm.all_gather(np.int8(comm.rank)), np.arange(comm.size, dtype="int8"))

    await run(worker)


@on_each_transport
async def test_all_to_all_even_and_ragged(run):
    async def worker(comm):
        for rows in [*ROWS, 6]:
            arrays = everyone(comm, (rows, 2))
            shares = [np.array_split(array, comm.size)[comm.rank] for array in arrays]
            await check(comm.all_to_all(arrays[comm.rank]), np.concatenate(shares))
        for scale in (1, 20_000):
            counts = scale * np.add.outer(np.arange(comm.size), 2 * np.arange(comm.size))
            arrays = [values(rank, (row.sum(), 2)) for rank, row in enumerate(counts)]
            shares = [
                np.split(array, row.cumsum())[comm.rank]
                for array, row in zip(arrays, counts, strict=True)
            ]
            for given in (list(counts[comm.rank]), upload(comm, counts[comm.rank])):
                result = comm.all_to_all(arrays[comm.rank], counts=given)
                await check(result, np.concatenate(shares))

    await run(worker)


@on_each_transport
async def test_any_dtype_can_be_moved(run):
    async def worker(comm):
        for dtype, rows in itertools.product([*DTYPES, "complex64", "S3", "M8[s]"], (2, 20_000)):
            arrays = [values(rank, rows, "int64").astype(dtype) for rank in range(comm.size)]
            await check(comm.all_gather(arrays[comm.rank]), np.concatenate(arrays))

    await run(worker)


@on_each_transport
async def test_a_mean_of_half_floats_does_not_overflow_on_the_way(run):
    async def worker(comm):
        big = np.full(4, 60_000, "float16")
        await check(comm.all_reduce(big, op="mean"), big)
        await check(comm.all_reduce(big), np.full(4, np.inf, "float16"))

    await run(worker)


@pytest.mark.skipif(not importlib.util.find_spec("ml_dtypes"), reason="It is an extra.")
@on_each_transport
async def test_bfloat16_is_accumulated_in_float32_and_rounded_once(run):
    async def worker(comm):
        dtype = comm.device.empty(0, "bfloat16").dtype
        for rows in (6, 30_000):
            arrays = [each.astype(dtype) for each in everyone(comm, rows)]
            x, wide = upload(comm, arrays[comm.rank]), [each.astype("float32") for each in arrays]
            for op in [*UFUNCS, "mean"]:
                expected = reduced(op, wide).astype(dtype)
                await check(comm.all_reduce(x, op=op), expected)
            share = np.array_split(expected, comm.size)[comm.rank]
            await check(comm.reduce_scatter(x, op=op), share)
            await check(comm.all_gather(x), np.concatenate(arrays))
        # Added one by one to 256 in bfloat16, each 1 would be lost.
        total = comm.all_reduce(np.full(3, 1 if comm.rank else 256, dtype))
        await check(total, np.full(3, 255 + comm.size, "float32").astype(dtype))

    await run(worker)


@on_each_transport
async def test_an_operand_may_be_read_only(run):
    async def worker(comm):
        arrays = everyone(comm, 50_000)
        arrays[comm.rank].flags.writeable = False
        await check(comm.all_reduce(comm.device.wrap(arrays[comm.rank])), reduced("sum", arrays))

    await run(worker)


@on_each_transport
async def test_in_place(run):
    async def worker(comm):
        for rows in ROWS:
            arrays = everyone(comm, rows)
            mine, total = arrays[comm.rank], reduced("sum", arrays)
            x = upload(comm, mine)
            assert comm.all_reduce(x, out=x) is x
            await check(x, total)
            x = upload(comm, mine)
            await check(comm.reduce(x, root=1, out=x), total if comm.rank == 1 else mine)
            await check(comm.broadcast(x, root=0, out=x), arrays[0])
            x = upload(comm, mine)
            source = (comm.rank - 1) % comm.size
            comm.send_recv(x, dst=(comm.rank + 1) % comm.size, src=source, out=x)
            await check(x, arrays[source])

    await run(worker)


@on_each_transport
async def test_an_output_may_overlap_the_input_in_any_way(run):
    async def worker(comm):
        for rows in (2, 90_000):
            arrays = everyone(comm, rows * comm.size)
            own = slice(rows * comm.rank, rows * (comm.rank + 1))
            x = upload(comm, arrays[comm.rank])
            await check(comm.all_reduce(x[:-1], out=x[1:]), reduced("sum", arrays)[:-1])
            x = upload(comm, arrays[comm.rank])
            await check(comm.all_to_all(x, out=x), np.concatenate([each[own] for each in arrays]))
            x = upload(comm, arrays[comm.rank])
            firsts = np.concatenate([each[:rows] for each in arrays])
            await check(comm.all_gather(x[:rows], out=x), firsts)

    await run(worker)


@on_each_transport
async def test_ranks_may_differ_in_strides(run):
    async def worker(comm):
        for side in (4, 300):
            arrays = everyone(comm, (side, side))
            mine = arrays[comm.rank]
            x = upload(comm, mine.T).T if comm.rank else upload(comm, mine[::-1])[::-1]
            wide = comm.device.zeros((side, 2 * side), "float32")
            comm.all_reduce(x, out=wide[:, ::2])
            await check(wide[:, ::2], reduced("sum", arrays))
            await check(wide[:, 1::2], np.zeros((side, side), "float32"))
            await check(comm.all_gather(x[:, 0]), np.concatenate(arrays)[:, 0])

    await run(worker)


@on_each_transport
async def test_several_buffers_go_in_one_all_reduce(run):
    async def worker(comm):
        small = [((), "float64"), ((2, 3), "int16"), ((0,), "float32")]
        for specs in (small, [*small, ((300_001,), "float32"), *[((999,), "float16")] * 9]):
            arrays = [everyone(comm, *spec) for spec in specs]
            buffers = [upload(comm, each[comm.rank]) for each in arrays]
            before = comm.device.statistics().tasks.submitted
            fresh = comm.all_reduce(*buffers)
            assert comm.device.statistics().tasks.submitted == before + 1
            in_place = comm.all_reduce(buffers, out=buffers)
            for each, first, second in zip(arrays, fresh, in_place, strict=True):
                await check(first, reduced("sum", each))
                await check(second, reduced("sum", each))

    await run(worker)


@on_each_transport
async def test_dynamic_shapes_go_through_without_stalling_the_host(run):
    async def worker(comm):
        ids = upload(comm, np.arange(6) // (comm.rank + 1))
        hold = Hold(comm.device.default_stream)
        found = ops.unique(ids)
        joined = comm.all_gather(found)
        total = comm.all_reduce(joined[1:] * 2)
        assert not (found.shape_known or joined.shape_known or total.shape_known)
        hold.release()
        arrays = [np.unique(np.arange(6) // (rank + 1)) for rank in range(comm.size)]
        await check(total, np.concatenate(arrays)[1:] * 2 * comm.size)

    await run(worker)


@on_each_transport
async def test_transfers_match_first_in_first_out_apart_from_collectives(run):
    async def worker(comm):
        side = comm.device.stream()
        arrays = [values(rows, rows) for rows in ROWS]
        if comm.rank == 0:
            for array in arrays:
                comm.send(array, dst=1, stream=side)
        await comm.barrier()
        if comm.rank == 1:
            received = [comm.recv(src=0, stream=comm.device.stream()) for _ in arrays]
            for buffer, array in zip(received, arrays, strict=True):
                await check(buffer, array)

    await run(worker)


@on_each_transport(sizes=[2])
async def test_even_a_tiny_send_ends_only_when_it_is_received(run):
    async def worker(comm):
        side = comm.device.stream()
        sent = comm.send(np.ones(1), dst=1, stream=side) if comm.rank == 0 else None
        await comm.barrier()
        await comm.barrier()
        assert not (sent and sent.done())
        await comm.barrier()
        await (sent or check(comm.recv(src=0), np.ones(1)))

    await run(worker)


@on_each_transport(sizes=[2])
async def test_a_rank_can_meet_itself(run):
    async def worker(comm):
        for rows in ROWS:
            mine = values(comm.rank, rows)
            await check(comm.send_recv(mine, dst=comm.rank, src=comm.rank), mine)
            await check(comm.subgroup([comm.rank]).all_reduce(mine, op="mean"), mine)

    await run(worker)


@on_each_transport(sizes=[3])
async def test_subgroups_number_their_ranks_as_listed(run):
    async def worker(comm):
        group = comm.subgroup([2, 0])
        if comm.rank == 1:
            assert group is None
            return
        assert (group.size, group.ranks, group.rank) == (2, (2, 0), [2, 0].index(comm.rank))
        await check(group.all_gather(comm.rank), np.array([2, 0]))
        await check(group.subgroup([1, 0]).all_gather(comm.rank), np.array([0, 2]))
        other = 1 - group.rank
        await check(group.send_recv(comm.rank, dst=other, src=other), np.array(2 - comm.rank))

    await run(worker)


@on_each_transport
async def test_collectives_on_separate_streams_may_start_in_any_order(run):
    async def worker(comm):
        streams = [comm.device.stream() for _ in range(comm.size)]
        hold = Hold(streams[0]) if comm.rank == 0 else None
        arrays = everyone(comm, 50_000)
        tasks = [stream.submit(comm.all_reduce, arrays[comm.rank]) for stream in streams]
        await tasks[-1]
        if hold:
            hold.release()
        for task in tasks:
            await check(await task, reduced("sum", arrays))

    await run(worker)


@on_each_transport
async def test_a_waiting_collective_holds_no_worker(run):
    async def worker(comm):
        device, go = comm.device, comm.subgroup(range(comm.size))
        x = upload(comm, np.ones((200, 200))).T
        if comm.rank == 0:
            results = [comm.all_reduce(x, stream=device.stream()) for _ in range(5)]
            await eventually(lambda: device.describe().count("waits for rank") == 5)
            assert await device.stream().run(abs, -1) == 1
        await go.barrier(stream=device.stream())
        if comm.rank != 0:
            results = [comm.all_reduce(x) for _ in range(5)]
        await check(results[-1], np.full((200, 200), float(comm.size)))

    await run(worker, workers=1)


@on_each_transport(sizes=[2])
async def test_explicit_ordering_checks_collectives_too(run):
    async def worker(comm):
        side = comm.device.stream("side")
        x = upload(comm, np.ones(3))
        with pytest.raises(ms.RaceError):
            comm.all_reduce(x, stream=side)
        side.wait_stream(comm.device.default_stream)
        await check(comm.all_reduce(x, stream=side), np.full(3, 2.0))

    await run(worker, ordering="explicit")


@on_each_transport(sizes=[2])
async def test_a_result_is_returned_for_each_rank_in_this_process(run):
    async def worker(comm):
        return comm.rank * 10

    results = await run(worker)
    assert len(results) == (1 if run.transport != "local" else 2)
    assert all(result == rank * 10 for rank, result in results.items())
