"""Code on buffers gives what it gives on arrays, eagerly and as a graph, or else it is refused."""

import itertools

import numpy as np
import pytest

import millstream as ms
from support import conformance
from support.programs import Program, is_scalar
from support.settings import TORCH_SETTINGS

SEEDS = 40  # In each test.


async def run(device, function, inputs):
    """The variables and their values, or None if the program is refused."""
    try:
        async with ms.scope():
            with np.errstate(all="ignore"):
                buffers = function(*map(device.default_stream.upload, inputs))
            return buffers, [await each.numpy() for each in buffers]
    except* ms.MillstreamError:
        pass
    return None


async def overwrite_and_read(buffers, position):
    """The values after one variable has been overwritten, which shows what shares memory."""
    buffers[position][...] = 77
    return [await each.numpy() for each in buffers]


def assert_same(program, found, expected, *, bits, when=""):
    for name, value, wanted in zip(program.names, found, map(np.asarray, expected), strict=True):
        case = f"{name}{when} in\n{program.source}"
        assert (value.dtype, value.shape) == (wanted.dtype, wanted.shape), case
        assert value.tobytes() == wanted.tobytes() if bits else np.array_equal(value, wanted), case


async def check(device, program, *, bits=True):
    """Returns how many of the three runs were refused."""
    graph, refused = ms.graph(program.function()), 0
    for function in (program.function(), graph, graph):
        outcome, arrays = await run(device, function, program.inputs), program.on_arrays()
        if outcome is None:
            refused += 1
            continue
        buffers, values = outcome
        assert_same(program, values, arrays, bits=bits)
        for name, buffer, array in zip(program.names, buffers, arrays, strict=True):
            assert is_scalar(buffer) == is_scalar(array), f"{name} in\n{program.source}"
        for position, array in enumerate(arrays):
            if is_scalar(array) or not array.flags.writeable:
                continue
            try:
                values = await overwrite_and_read(buffers, position)
            except ms.UsageError as error:
                assert "read-only" in str(error)
                continue
            array[...] = 77
            when = f", after a write to {program.names[position]},"
            assert_same(program, values, arrays, bits=bits, when=when)
    assert graph.recordings <= 1, program.source
    return refused


@pytest.mark.parametrize("first", range(0, 8 * SEEDS, SEEDS))
async def test_every_variable_has_numpys_bits_and_shares_what_it_does_in_numpy(first):
    async with ms.open_device() as device:
        refused = [await check(device, Program(seed)) for seed in range(first, first + SEEDS)]
    assert refused.count(0) > len(refused) / 2, "Most programs are to run."


@pytest.mark.parametrize("first", [1000, 1000 + SEEDS])
@conformance(settings=TORCH_SETTINGS)
async def test_pytorchs_devices_keep_the_same_rules(device, first):
    programs = [Program(seed, exact=True) for seed in range(first, first + SEEDS // 2)]
    refused = [await check(device, program, bits=False) for program in programs]
    assert refused.count(0) > len(refused) / 2, "Most programs are to run."


async def test_large_operands_that_are_fused_or_shared_keep_numpys_bits():
    random = np.random.default_rng(0)
    x = random.normal(size=(1030, 1100)).astype("float32")
    x[::3], x[1::7] = -np.inf, -0.0
    shapes = [(1030, 1), (1100,), (1030, 1100), (1, 1)]
    functions = [np.power, np.maximum, np.fmin, np.fmax, np.arctan2]
    functions.append(lambda x, y: np.clip(x, y, np.inf))
    async with ms.open_device() as device:
        for shape, function, order in itertools.product(shapes, functions, "CF"):
            arrays = x.copy(order), random.choice(np.float32([0.5, 2, -1, 0]), shape)

            def twice(x, y, function=function):
                return function(x, y) * 1

            with np.errstate(all="ignore"):
                expected = twice(*arrays)
                for call in (twice, ms.graph(twice)):
                    found = await call(*map(device.default_stream.upload, arrays)).numpy()
                    assert found.strides == expected.strides
                    assert found.tobytes() == expected.tobytes(), (shape, function, order)
