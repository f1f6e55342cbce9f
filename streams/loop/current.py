"""Which event loop is running."""

import asyncio
import os
import sys

from millstream.base.errors import UsageError
from millstream.streams.loop import asyncio_bridge
from millstream.streams.loop.bridge import Bridge

# A child that was forked in a trio task seems to be in it for good, even if it then runs asyncio.
_forked_in_trio = False


def _in_trio_task() -> bool:
    lowlevel = getattr(sys.modules.get("trio"), "lowlevel", None)
    return lowlevel is not None and bool(lowlevel.in_trio_task())


def _after_fork() -> None:
    global _forked_in_trio
    _forked_in_trio = _in_trio_task()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def current_bridge() -> Bridge:
    """The bridge to the loop that is running this code."""
    loop = asyncio._get_running_loop()
    if _in_trio_task() and not (_forked_in_trio and loop):
        from millstream.streams.loop import trio_bridge

        return trio_bridge.bridge()
    if loop is None:
        raise UsageError("millstream needs a running trio or asyncio event loop.")
    return asyncio_bridge.bridge(loop)
