"""The native core, as it has been built."""

import copy
import inspect
import subprocess
import sys
import sysconfig

import numpy as np
import pytest

import millstream as ms
from millstream import ops


async def test_nothing_outside_the_engine_can_assign_a_tasks_state():
    async with ms.open_device() as device:
        node = device.default_stream.submit(int).node
        with pytest.raises(AttributeError, match="not writable"):
            node.state = None


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="It has a GIL.")
async def test_the_gil_stays_off():
    async with ms.open_device() as device:
        assert await device.default_stream.run(sys._is_gil_enabled) is False


async def test_a_kernel_keeps_its_signature_and_can_be_copied_with_its_holder():
    assert "accumulates" in inspect.signature(ms.Kernel).parameters
    copied = copy.deepcopy({"activation": ops.relu})["activation"]
    async with ms.open_device() as device:
        assert (await copied(device.wrap(np.array([-1.0, 2.0]))).numpy()).tolist() == [0, 2]


def test_graphs_work_if_numpy_moves_its_private_table():
    program = """if True:
        import numpy as np, numpy.fft, trio
        del np._core._multiarray_umath._UFUNC_API
        import millstream as ms

        async def main():
            async with ms.open_device() as device:
                print(await ms.graph(lambda x: (x + 3).clip(0, 2))(device.zeros(2)).numpy())

        trio.run(main)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[2. 2.]\n"


def test_a_stream_that_no_device_made_is_refused():
    with pytest.raises(TypeError, match=r"device\.stream"):
        ms.Stream.__new__(ms.Stream).submit(int)
