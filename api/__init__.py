"""Device streams for async Python.

PYTEST_DONT_REWRITE (or pytest, which loads our plugin, warns a program that imported us first).
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from millstream import ops as ops
    from millstream import testing as testing
    from millstream._public import *  # noqa: F403
else:
    # The names load on first use, so that the pytest plugin and the trace commands, which live
    # in this package, start without NumPy and trio.

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in ("ops", "testing"):
            return import_module(f"millstream.{name}")
        if name == "__all__" or not name.startswith("_"):
            public = import_module("millstream._public")
            globals().update({each: getattr(public, each) for each in public.__all__})
            globals()["__all__"] = public.__all__
        if name not in globals():
            raise AttributeError(f"module 'millstream' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted([*__getattr__("__all__"), "ops", "testing"])
