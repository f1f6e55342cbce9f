"""In a 1F1B pipeline's steady state both neighbours send first, and a send waits for its recv."""

import functools

import numpy as np

import millstream as ms

MICRO_BATCHES = 3


def send_then_recv(comm, x, peer):
    comm.send(x, dst=peer)
    return comm.recv(src=peer)


def send_and_recv(comm, x, peer):
    return comm.send_recv(x, dst=peer, src=peer)


async def stage(exchange, comm):
    if comm.rank == 0:
        stream = comm.device.default_stream
        activations = [stream.upload(np.full(2, float(i))) for i in range(MICRO_BATCHES)]
        comm.send(activations[0], dst=1)  # The warm-up.
        gradients = [exchange(comm, activation, 1) for activation in activations[1:]]
        gradients.append(comm.recv(src=1))  # The cool-down.
        return [(await gradient.numpy())[0] for gradient in gradients]
    activation = comm.recv(src=0)
    for _ in range(MICRO_BATCHES - 1):
        activation = exchange(comm, activation * 2, 0)
    comm.send(activation * 2, dst=0)
    await comm.device.synchronize()


async def check(exchange):
    results = await ms.run_ranks(functools.partial(stage, exchange), size=2)
    assert results[0] == [0, 2, 4]


async def buggy():
    await check(send_then_recv)


async def mended():
    await check(send_and_recv)


SYMPTOM = ms.DeadlockError
