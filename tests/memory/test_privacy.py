"""No array that the program's code was given shows another buffer's bytes later."""

import contextlib

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support import Hold, conformance
from support.arrays import hide_shape
from support.settings import SETTINGS, TORCH_SETTINGS

COUNT, SECRET = 256, 777.0


def same(x):
    return x


def keeping(kept):
    """Kernels of each kind, which keep all that they are given."""

    def planned(x, *scratch, out):
        for each in (*scratch, out):
            each[...] = x
        kept.extend(each[::-1] for each in (x, *scratch, out))

    def unplanned(x):
        kept.append(x[::-1])
        return x + 0

    with_scratch = ms.Kernel("with_scratch", infer=same)

    @with_scratch.planner()
    def plan(x, *, out):
        return ms.Plan(lambda x, *, out, workspace: planned(x, workspace, out=out), workspace=x)

    return {
        "planned": ms.kernel(planned, infer=same),
        "inline": ms.kernel(planned, infer=same, inline=True),
        "elementwise": ms.kernel(planned, infer=same, elementwise=True),
        "workspace": with_scratch,
        "unplanned": ms.kernel(unplanned),
        "dynamic operand": lambda x: ms.kernel(planned, infer=same)(hide_shape(x)),
    }


async def serve_others(device):
    """Fill whatever memory the pool has to spare."""
    await device.synchronize()
    others = [ops.full(COUNT, SECRET) for _ in range(12)]
    await device.synchronize()
    del others


def assert_private(arrays):
    assert arrays
    assert not any((np.asarray(each) == SECRET).any() for each in arrays)


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("kind", keeping([]))
@conformance(settings=SETTINGS[:1])
async def test_what_a_kernel_keeps(device, kind, in_graph):
    kept = []
    kernel = keeping(kept)[kind]

    def program(x):
        # In a graph, the last step would like the memory that the kernel had.
        return (kernel(x * 1) * 0 + SECRET).sum()

    call = ms.graph(program) if in_graph else program
    for _ in range(3):
        assert await call(ops.ones(COUNT)).numpy() == SECRET * COUNT
        await serve_others(device)
    assert_private(kept)


@conformance
async def test_a_kernel_whose_operand_was_promised_to_a_later_task_before_it_ran(device):
    kept = []
    hold = Hold(device.default_stream)
    total = keeping(kept)["planned"](ops.ones(COUNT)).sum()
    others = [ops.full(COUNT, SECRET) for _ in range(4)]
    hold.release()
    assert await total.numpy() == COUNT
    await others[-1].numpy()
    assert_private(kept)


@pytest.mark.parametrize("as_kernel", [False, True])
@conformance
async def test_what_an_exception_holds(device, as_kernel):
    def fail(x, *, out=None):
        raise ValueError(x)

    work = ms.kernel(fail, infer=same) if as_kernel else fail
    with pytest.raises(ValueError, match="1") as caught:
        await device.default_stream.run(work, ops.ones(COUNT))
    await serve_others(device)
    assert_private(caught.value.args)
    del caught


@pytest.mark.parametrize("fails", [False, True])
@conformance
async def test_what_is_left_of_a_borrow(device, fails):
    with contextlib.suppress(KeyError):
        async with ops.ones(COUNT).borrow() as array:
            kept = [array[::-1]]
            if fails:
                raise KeyError
    del array
    await serve_others(device)
    assert_private(kept)


@conformance(settings=TORCH_SETTINGS[:1])
async def test_a_tensor_that_is_kept(device):
    async with ops.ones(COUNT).borrow(native=True) as tensor:
        kept = [tensor[1:]]
    del tensor
    kernel = ms.kernel(lambda x, *, out: kept.append(x.detach()), infer=same, device="torch")
    kernel(ops.ones(COUNT))
    await serve_others(device)
    assert len(kept) == 2
    assert_private(kept)


PADDED = np.dtype([("flag", "u1"), ("value", "f8")], align=True)
MAKERS = {
    "zeros": lambda device, x: device.zeros(x.shape, PADDED),
    "zeros_like": lambda device, x: ops.zeros_like(x),
    "copy": lambda device, x: x.copy(),
    "strided copy": lambda device, x: x[::-1].copy(),
    "upload": lambda device, x: device.default_stream.upload(np.zeros(x.shape, PADDED)),
}


@pytest.mark.parametrize("make", MAKERS)
async def test_the_padding_of_a_structured_dtype_is_clean(make):
    async with ms.open_device() as device:
        x = device.zeros(COUNT // 2, PADDED)
        await serve_others(device)
        async with MAKERS[make](device, x).borrow() as array:
            assert not array.view("u1").any()


async def test_blocks_that_were_withheld_for_a_moment_do_not_pile_up():
    kept = []
    async with ms.open_device() as device:
        for _ in range(300):
            await device.default_stream.submit(kept.append, device.zeros(1))
            device.statistics()  # The pool takes the block back while its array is still kept.
            kept.clear()
        assert len(device.context.pool._withheld) < 50
