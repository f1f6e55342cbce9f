"""An exception that is frozen, falsy or unprintable reaches whoever waits for it, by every path."""

import dataclasses
import functools

import numpy as np
import pytest

import millstream as ms
from support import Hold, eventually, on_each_loop
from support.invariants import validate


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    pass


class Falsy(Exception):
    def __len__(self):
        return 0


class Touchy(Exception):
    """It has no text, no equality and no hash."""

    def _refuse(self, *args):
        raise NotImplementedError

    __str__ = __eq__ = __hash__ = _refuse


each_kind = pytest.mark.parametrize("kind", [Frozen, Falsy, Touchy])


def raiser(error):
    def fail(*args, **kwargs):
        raise error

    return fail


async def caught(awaitable):
    try:
        await awaitable
    except Exception as error:
        return error
    pytest.fail("Nothing was raised.")


def ways_to_fail(stream):
    """Functions that take `fail`, and return a task which fails through calling that."""

    def as_async(fail):
        async def work():
            fail()

        return stream.submit(work)

    def by_report(fail):
        def start(done):
            try:
                fail()
            except Exception as error:
                done(error=error)

        return stream.submit(ms.deferred(start))

    def as_kernel(fail, **options):
        return stream.submit(ms.kernel(**options)(fail), np.ones(2))

    def in_a_graph(fail):
        kernel = ms.kernel(infer=lambda x: x)(fail)
        return stream.submit(ms.graph(lambda x: kernel(x) + 1), np.ones(2))

    return [
        stream.submit,
        as_async,
        by_report,
        lambda fail: stream.submit(ms.deferred(fail)),
        functools.partial(as_kernel, infer=lambda x: x),
        functools.partial(as_kernel, infer=lambda x: x, inline=True),
        as_kernel,
        in_a_graph,
    ]


@each_kind
@on_each_loop
async def test_it_fails_its_task_and_all_that_need_that(kind):
    async with ms.open_device() as device:
        with ms.trace(), ms.span("request"):
            for submit in ways_to_fail(device.stream()):
                error = kind()
                task = submit(raiser(error))
                reader = device.stream().submit(repr, task)
                assert await caught(reader) is error
                assert await caught(task) is error
                assert task.exception() is error
                assert not task.cancelled()
                if task.out is not None:
                    assert await caught((task.out + 1).numpy()) is error
        validate(device)


@each_kind
@on_each_loop
async def test_unawaited_it_is_raised_by_synchronize_or_by_its_scope(kind):
    async def in_a_scope(submit, error):
        async with ms.scope():
            submit(raiser(error))

    async with ms.open_device() as device:
        stream = device.stream()
        for submit in ways_to_fail(stream):
            for synchronize in (stream.synchronize, device.synchronize):
                submit(raiser(error := kind()))
                assert await caught(synchronize()) is error
            (found,) = (await caught(in_a_scope(submit, error := kind()))).exceptions
            assert found is error


@each_kind
@on_each_loop
async def test_on_error_gets_it_once_and_may_raise_one(kind, caplog):
    raised, told = [], []

    def on_error(error):
        told.append(error)
        if len(told) == 1:
            raise kind()

    async with ms.open_device(on_error=on_error) as device:
        stream = device.stream()
        for submit in [
            *ways_to_fail(stream),
            lambda fail: stream.submit(int).add_done_callback(fail),
            lambda fail: stream.submit_threadsafe(fail) and None,
        ]:
            raised.append(kind())
            submit(raiser(raised[-1]))
            await eventually(lambda: len(told) == len(raised))
    assert list(map(id, told)) == list(map(id, raised))
    assert [record.getMessage() for record in caplog.records] == ["on_error itself failed."]


@each_kind
@on_each_loop
async def test_a_future_gets_it(kind):
    async with ms.open_device() as device:
        error = kind()
        future = device.stream().submit_threadsafe(raiser(error))
        await eventually(future.done)
        assert future.exception() is error
        with pytest.raises(kind):
            future.result()


@each_kind
@on_each_loop
async def test_it_leaves_every_block_as_itself_and_cancels_what_the_block_owns(kind):
    async def body():
        async with ms.open_device() as device, ms.scope():
            hold = Hold(device.stream())
            tasks.append(hold.task)
            async with device.zeros(2).borrow(write=True):
                with ms.trace(), ms.span("request"), device.stream():
                    ms.graph(raiser(error))(np.ones(2))

    error, tasks = kind(), []
    assert await caught(body()) is error
    assert tasks[0].cancelled()


@each_kind
@on_each_loop
async def test_a_collective_gives_it_to_its_own_rank_and_tells_the_others(kind):
    async def worker(comm):
        x = comm.device.zeros(2)
        if comm.rank == 0:
            comm.device.default_stream.submit(raiser(error), ms.writes(x))
        return await caught(comm.all_reduce(x).numpy())

    error = kind()
    own, peers = (await ms.run_ranks(worker, size=2)).values()
    assert own is error
    assert isinstance(peers, ms.CollectiveError)
    assert kind.__name__ in str(peers)


@each_kind
@on_each_loop
async def test_it_leaves_a_rank(kind):
    async def worker(comm):
        if comm.rank == 1:
            raise error
        await comm.barrier()

    error = kind()
    assert await caught(ms.run_ranks(worker, size=2)) is error
