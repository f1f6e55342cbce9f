import numpy as np
import pytest

import millstream as ms
from millstream import ops
from millstream.base.errors import BoundsError
from support.arrays import assert_close


async def test_concatenate_and_stack_match_numpy(cases):
    for _ in range(120):
        shape = cases.shape()
        options = {"dtype": cases.pick(None, None, None, "float32", "int16")}
        parts = [
            cases.array(cases.pick(*[shape] * 20, cases.shape()))
            for _ in range(cases.integer(1, 3))
        ]
        await cases.check(ops.stack, np.stack, parts, cases.axis(len(shape) + 1), **options)
        axis = cases.integer(0, max(len(shape) - 1, 0))
        parts = [
            part[*[slice(None)] * axis, cases.integer(0, 1) :] if part.ndim > axis else part
            for part in parts
        ]
        await cases.check(
            ops.concatenate, np.concatenate, parts, cases.pick(None, axis, axis), **options
        )


async def test_tile_and_repeat_match_numpy(cases):
    for _ in range(100):
        x = cases.array()
        await cases.check(ops.tile, np.tile, x, cases.pick(2, cases.shape()))
        counts = cases.pick(0, 2, np.array([3]), cases.array(x.shape[-1:], "uint8"))
        await cases.check(ops.repeat, np.repeat, x, counts, cases.pick(None, -1))


async def test_a_buffer_is_a_sequence_of_its_rows(cases):
    x = cases.array((3, 2, 2))
    assert_close(await ops.concatenate(cases.stream.upload(x), 1).numpy(), np.concatenate(x, 1))


async def test_the_output_may_overlap_an_operand(cases):
    x = np.arange(6)
    await cases.check_overlap(ops.tile, x, 2)
    for op in (ops.stack, ops.concatenate):
        await cases.check_overlap(lambda x, op=op, **out: op([x[::-1], x], **out), x)


async def test_what_is_known_at_submit_raises_there(cases):
    x = cases.stream.upload(np.zeros((2, 3)))
    for error, text, call in [
        (ms.ShapeError, "at least one", lambda: ops.concatenate([])),
        (ms.ShapeError, "except along axis 0", lambda: ops.concatenate([x, x.T])),
        (ms.ShapeError, "must be equal", lambda: ops.stack([x, x.T])),
        (BoundsError, "Axis 2", lambda: ops.concatenate([x, x], axis=2)),
        (ms.DTypeError, "list", lambda: ops.stack(3)),
        (ms.ShapeError, "negative", lambda: ops.tile(x, -1)),
        (ms.ShapeError, "negative", lambda: ops.repeat(x, -1)),
    ]:
        with pytest.raises(error, match=text):
            call()
