"""Ctrl-C at any instruction of a collective leaves no rank waiting for ever."""

import contextlib
import functools

import numpy as np
import pytest

import millstream as ms
from support import eventually
from support.calls import assert_works
from support.injection import CtrlC, Injection, run_on_asyncio, sweep


def all_reduce(comm, x):
    return comm.all_reduce(x)


def send_recv(comm, x):
    return x + comm.send_recv(x, dst=1 - comm.rank, src=1 - comm.rank)


# The call, the interrupted rank's turn to make it, and the operand's length.
PROGRAMS = {
    "first to join": (all_reduce, 0, 1),
    "last to join": (all_reduce, 1, 1),
    "moved by workers": (all_reduce, 1, 150_000),
    "two parts": (send_recv, 1, 1),
}


async def trial(program, warm, injection):
    (call, turn, length), joined = program, []

    async def worker(comm):
        device, results = comm.device, []
        x = device.default_stream.upload(np.full(length, comm.rank + 1))
        if warm:
            assert (await call(comm, x).numpy() == 3).all()
        await device.synchronize()
        await eventually(lambda: len(joined) == comm.rank)
        with injection if comm.rank == turn else Injection():
            results.append(call(comm, x))
        joined.append(comm.rank)
        await eventually(lambda: len(joined) == 2)
        allowed = (ms.CollectiveError, ms.TaskCancelled) if injection.interrupted else ()
        for result in results:
            with contextlib.suppress(*allowed):
                assert (await result.numpy() == 3).all()
        await assert_works(device)

    await ms.run_ranks(worker, size=2, timeout=30, on_error=lambda error: None, blas_threads=None)


@pytest.mark.parametrize("warm", [False, True], ids=["first", "again"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_peers_get_the_result_or_an_error(name, warm):
    each = functools.partial(trial, PROGRAMS[name], warm)
    run_on_asyncio(functools.partial(sweep, each, CtrlC, 15, f"{name} {warm}"))


@pytest.mark.parametrize("name", PROGRAMS)
async def test_trio_puts_it_off_until_the_call_is_over(name):
    injection = CtrlC(0)
    await trial(PROGRAMS[name], False, injection)
    assert not injection.interrupted
