"""Runs one test on every event loop and every kind of device."""

import asyncio
import functools
import gc
import importlib.util
import inspect
import threading

import attrs
import pytest
import trio

import millstream as ms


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

    def __str__(self):
        return f"{self.loop}-{self.kind}"


SETTINGS = [Setting(loop, "cpu") for loop in LOOPS]
SETTINGS += [Setting(loop, "sim", threads=False) for loop in ("trio", "asyncio")]


def conformance(test=None, *, threads=False, **options):
    """Run `async def test(device, ...)` in each setting, and check that it leaves nothing behind.

    `threads` says that the test blocks a worker. Other options go to `open_device`.
    """
    if test is None:
        return functools.partial(conformance, threads=threads, **options)

    def run(setting, **fixtures):
        async def main():
            async with ms.open_device(setting.kind, **options) as device:
                await test(device, **fixtures)
            return device

        before = set(threading.enumerate())
        assert_nothing_left(LOOPS[setting.loop](main), before)

    settings = [setting for setting in SETTINGS if setting.threads or not threads]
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
