"""Keeps a thread that is still inside a C++ library from aborting the interpreter's exit.

Before 3.14, CPython ends a daemon thread that asks for the GIL during the exit, by unwinding its
stack. C++ takes that for an exception that nobody may throw, and terminates the process, as
PyTorch does with status 134. Later versions let such a thread sleep for ever, and so does this.
"""

import contextlib
import ctypes
import os
import sys
import threading


def let_sleep() -> None:
    """At exit, if any of the runtime's threads is left."""
    if sys.platform != "linux" or sys.version_info >= (3, 14):
        return
    if any(thread.name.startswith("millstream") for thread in threading.enumerate()):
        with contextlib.suppress(OSError, AttributeError):  # No C++ library has been loaded.
            set_terminate = ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)[
                "_ZSt13set_terminatePFvvE"
            ]
            set_terminate(ctypes.CDLL(None).pause)
