"""The ops that NumPy lacks or is slow at, against what a NumPy user would write."""

import math

import numpy as np
from harness import speedup
from threadpoolctl import threadpool_limits

import millstream as ms
from millstream import ops


def numpy_gelu(x):
    """The tanh estimate, since NumPy has no erf. Ours is the exact function."""
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def numpy_softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def numpy_layer_norm(x, weight, bias):
    spread = np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return (x - x.mean(-1, keepdims=True)) / spread * weight + bias


def numpy_scatter_add(values, ids):
    sums = np.zeros((1000, values.shape[1]), values.dtype)
    np.add.at(sums, ids, values)
    return sums


def our_layer_norm(x, weight, bias):
    return ops.layer_norm(x, weight.shape, weight, bias)


def our_scatter_add(values, ids):
    return ops.scatter_add(values, ids, size=1000)


async def rows():
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.standard_normal(shape, "float32")

    def scattered(count, width):
        return normal(count, width), random.integers(0, 1000, count)

    cases = [
        ("gelu", ops.gelu, numpy_gelu, [normal(1024, 1536)]),
        ("softmax", ops.softmax, numpy_softmax, [normal(96, 128, 128)]),
        ("layer_norm", our_layer_norm, numpy_layer_norm, [normal(4096, 384), *normal(2, 384)]),
        ("matmul", ops.matmul, np.matmul, [normal(64, 16, 384), normal(384, 384)]),
        ("scatter_add", our_scatter_add, numpy_scatter_add, scattered(16384, 64)),
        ("scatter_add", our_scatter_add, numpy_scatter_add, scattered(1024, 1024)),
    ]
    with threadpool_limits(1):
        async with ms.open_device() as device:
            for case in cases:
                yield await compare(device, *case)


async def compare(device, name, op, peer, arrays):
    buffers = [device.default_stream.upload(array) for array in arrays]

    async def ours():
        op(*buffers)
        await device.synchronize()

    work = f"{name} of {' x '.join(map(str, arrays[0].shape))} float32"
    return await speedup(work, ours, lambda: peer(*arrays), peer_name="NumPy", rounds=11)
