import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support.arrays import DTYPES, assert_close, hide_shape, quiet

CASTINGS = ["no", "safe", "same_kind", "same_kind", "unsafe", "unsafe"]


def without_negatives(x):
    """C leaves the cast of a negative float to an unsigned dtype undefined."""
    return np.asarray(abs(x)) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x


@quiet
async def test_copy_and_astype_match_numpy(cases):
    for _ in range(100):
        x = without_negatives(cases.array())
        await cases.check(ops.copy, np.copy, x)
        await cases.check(
            ops.astype, np.ndarray.astype, x, cases.pick(*DTYPES), casting=cases.pick(*CASTINGS)
        )


@quiet
async def test_copyto_matches_numpy(cases):
    for _ in range(250):
        expected = cases.array()
        source = without_negatives(cases.broadcastable(expected.shape))
        options = {"casting": cases.pick(*CASTINGS[1:])}
        if cases.pick(False, True):
            options["where"] = cases.array(expected.shape[-1:], "bool")
        target = cases.pick(cases.strided, cases.strided, hide_shape)(expected)
        try:
            np.copyto(expected, source, **options)
        except (TypeError, ValueError, OverflowError):
            with pytest.raises(ms.MillstreamError):
                await cases.stream.submit(ops.copyto, target, source, **options)
        else:
            assert ops.copyto(target, cases.operand(source, True), **options) is target
            assert_close(await target.numpy(), expected)


async def test_an_assignment_between_overlapping_strides_reads_first(cases):
    x = cases.stream.upload(np.arange(10))
    x[::2] = x[1:6]
    assert (await x.numpy())[::2].tolist() == [1, 2, 3, 4, 5]


async def test_only_an_unmasked_copy_heals_a_failure(cases):
    broken = ops.take(np.zeros(2), [5, 0])
    ops.copyto(broken, 1, where=np.array([True, False]))
    with pytest.raises(IndexError):
        await broken.numpy()
    broken.fill(2)
    assert (await broken.numpy()).tolist() == [2, 2]


async def test_atomic_clean_zeroes_several_buffers(cases):
    x, y = cases.stream.upload(np.ones(4)), cases.stream.upload(np.ones(2, "int8"))
    ops.atomic_clean(x[::2], y)
    assert [(await each.numpy()).tolist() for each in (x, y)] == [[0, 1, 0, 1], [0, 0]]
