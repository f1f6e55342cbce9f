"""Runs one test on every event loop and every kind of device."""

import asyncio
import contextlib
import functools
import gc
import importlib.util
import inspect
import os
import shutil
import threading

import attrs
import pytest
import trio

import millstream as ms
from support.invariants import validate


def run_on_uvloop(main):
    import uvloop

    return uvloop.run(main())


LOOPS = {"trio": trio.run, "asyncio": lambda main: asyncio.run(main())}
if importlib.util.find_spec("uvloop"):
    LOOPS["uvloop"] = run_on_uvloop


@attrs.frozen
class Setting:
    loop: str
    kind: str
    threads: bool = True  # Whether functions run on workers, and so may block.
    fake_gpu: bool = False

    def __str__(self):
        return f"{self.loop}-{'fake-gpu' if self.fake_gpu else self.kind}"

    def hardware(self):
        if not self.fake_gpu:
            return contextlib.nullcontext()
        from support.fake_gpu import FakeGpu

        return FakeGpu()


def _has_gpu():
    # Importing PyTorch takes seconds, so first look for an NVIDIA or AMD driver.
    if not (shutil.which("nvidia-smi") or os.path.exists("/dev/kfd")):
        return False
    return importlib.import_module("torch").cuda.is_available()


HAS_TORCH = importlib.util.find_spec("torch") is not None  # The run without the GIL lacks it.
HAS_GPU = HAS_TORCH and _has_gpu()
TORCH_SETTINGS = [Setting("trio", "torch:cpu"), Setting("asyncio", "torch:cpu", fake_gpu=True)]
TORCH_SETTINGS += [Setting(loop, "torch:cuda") for loop in ("trio", "asyncio") if HAS_GPU]
if not HAS_TORCH:
    TORCH_SETTINGS = []


SETTINGS = [Setting(loop, "cpu") for loop in LOOPS]
SETTINGS += [Setting(loop, "sim", threads=False) for loop in ("trio", "asyncio")]
SETTINGS += TORCH_SETTINGS


def conformance(test=None, *, threads=False, settings=SETTINGS, **options):
    """Run `async def test(device, ...)` in each setting, and check that it leaves nothing behind.

    `threads` says that the test blocks a worker. Other options go to `open_device`.
    """
    if test is None:
        return functools.partial(conformance, threads=threads, settings=settings, **options)

    def run(setting, **fixtures):
        async def main():
            async with ms.open_device(setting.kind, **options) as device:
                await test(device, **fixtures)
                validate(device)
            return device

        before = set(threading.enumerate())
        with setting.hardware():
            assert_nothing_left(LOOPS[setting.loop](main), before)

    settings = [setting for setting in settings if setting.threads or not threads]
    return _parametrized(run, test, "setting", settings, hidden="device")


def on_each_loop(test):
    """Run an async test, which opens its own devices, under each event loop."""

    def run(loop, **fixtures):
        LOOPS[loop](functools.partial(test, **fixtures))

    return _parametrized(run, test, "loop", list(LOOPS))


def _parametrized(run, test, name, values, hidden=None):
    names = [name, *(each for each in inspect.signature(test).parameters if each != hidden)]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    run.__signature__ = inspect.Signature([inspect.Parameter(each, kind) for each in names])
    run.__name__, run.__doc__ = test.__name__, test.__doc__
    return pytest.mark.parametrize(name, values, ids=str)(run)


def assert_nothing_left(device, threads_before):
    validate(device)
    assert device.statistics().tasks.unfinished == 0
    assert not [
        thread
        for thread in set(threading.enumerate()) - threads_before
        if thread.name.startswith("millstream")
    ]
    # A caught exception keeps its frames, and their buffers, in a cycle.
    for generation in (1, 2):
        if device.statistics().memory.in_use:
            gc.collect(generation)
    assert device.statistics().memory.in_use == 0
