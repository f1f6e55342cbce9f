import numpy as np
import pytest

import millstream as ms
from millstream import ops
from support.arrays import assert_close, hide_shape

CALLS = {
    "reshape": [(3, -1)],
    "ravel": [],
    "transpose": [(2, 0, 1)],
    "swapaxes": [0, -1],
    "flip": [(0, -1)],
    "squeeze": [],
    "expand_dims": [1],
}


@pytest.mark.parametrize("pending", [False, True])
@pytest.mark.parametrize("name", CALLS)
async def test_view_functions_share_their_operands_memory(cases, name, pending):
    a = np.arange(6).reshape(2, 1, 3)
    x = hide_shape(a) if pending else cases.stream.upload(a)
    view = getattr(ops, name)(x, *CALLS[name])
    x += 1
    assert_close(await view.numpy(), getattr(np, name)(a + 1, *CALLS[name]))


def test_a_view_of_an_array_is_refused():
    with pytest.raises(ms.DTypeError, match="Upload"):
        ops.transpose(np.eye(2))
