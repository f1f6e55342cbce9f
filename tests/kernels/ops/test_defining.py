import inspect

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support import conformance


def test_every_op_documents_itself():
    assert all(getattr(ops, name).__doc__ for name in ops.__all__)
    assert str(inspect.signature(ops.take)) == "(x, indices, axis=None, out=None, mode='raise')"


@conformance
async def test_ops_take_tasks_and_go_through_submit(device):
    stream = device.stream()
    made = stream.submit(np.arange, 6.0)
    joined = stream.submit(ops.concatenate, [made, stream.submit(ops.ones, 2)])
    picked = stream.submit(ops.getitem, joined, stream.submit(ops.greater, joined, 0))
    assert await (await stream.submit(ops.sum, picked, axis=0)).numpy() == 17


async def test_a_late_failure_names_the_users_line(cases):
    result = cases.stream.upload(np.zeros(2))[[7]]
    with pytest.raises(IndexError) as caught:
        await result.numpy()
    assert "[[7]]" in caught.value.__notes__[0]


async def test_a_routed_op_takes_a_stream_and_an_output(cases):
    async with ms.open_device() as other:
        assert ops.ones(2, stream=cases.stream).device is not other
    x = cases.stream.upload(np.zeros(2))
    assert ops.ones(2, out=x) is x
    assert (await x.numpy()).tolist() == [1, 1]
