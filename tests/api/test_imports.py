"""A program loads only what it uses, and the library leaves the rest of the process alone."""

import subprocess
import sys

import pytest

import millstream as ms

PROGRAM = """
import asyncio, gc, sys
import millstream as ms

async def main():
    async with ms.open_device() as device:
        assert await device.default_stream.run(abs, -1) == 1

asyncio.run(main())
assert not gc.callbacks
print(*sys.modules)
"""


def test_running_a_function_under_asyncio_imports_little():
    modules = set(subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split())
    assert "millstream.streams.stream" in modules
    ours = ["kernels.ops", "kernels.graphs", "kernels.collectives", "tracing.analysis", "testing"]
    assert not modules & {"trio", "torch", *(f"millstream.{name}" for name in ours)}


@pytest.mark.parametrize(
    ("kind", "shown", "hidden"),
    [
        (ms.Buffer, "numpy", "lease"),
        (ms.Stream, "submit", "context"),
        (ms.Task, "result", "node"),
        (ms.Kernel, "implement", "token"),
    ],
)
def test_completion_offers_no_inner_fields(kind, shown, hidden):
    assert shown in dir(kind)
    assert hasattr(kind, hidden) and hidden not in dir(kind)
