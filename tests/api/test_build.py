"""Which build is running, and that it is all that it claims to be."""

import copy
import importlib
import inspect
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from millstream.streams.engine.node import Node

ROOT = Path(__file__).parents[2]
FOLDERS = ["base", "kernels", "memory", "scheduler", "streams"]
DECLARED = sorted(
    path.relative_to(ROOT) for folder in FOLDERS for path in (ROOT / folder).rglob("*.pxd")
)
IMMUTABLE_TYPE = 1 << 8


def declared_classes(path):
    lines = (ROOT / path).read_text().splitlines()
    words = [line.replace("(", " ").rstrip(":").split() for line in lines]
    return {each[2] for each in words if each[:2] == ["cdef", "class"]}


@pytest.mark.skipif("MILLSTREAM_COMPILE" not in os.environ, reason="Either build may be running.")
def test_the_build_is_the_one_that_was_asked_for():
    assert ms.compiled is (os.environ["MILLSTREAM_COMPILE"] == "1")


@pytest.mark.parametrize("path", [each for each in DECLARED if each.stem != "native"], ids=str)
def test_declared_classes_are_extension_types_exactly_if_compiled(path):
    module = importlib.import_module(".".join(["millstream", *path.with_suffix("").parts]))
    assert module.__file__.endswith(".py") is not ms.compiled
    for name in declared_classes(path):
        assert bool(getattr(module, name).__flags__ & IMMUTABLE_TYPE) is ms.compiled, name


@pytest.mark.skipif(not ms.compiled, reason="Only C can make a field read-only.")
async def test_nothing_outside_the_engine_can_assign_a_tasks_state():
    async with ms.open_device() as device:
        node = device.default_stream.submit(int)._node
        assert type(node) is Node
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
