"""Device streams for async Python.

PYTEST_DONT_REWRITE (or pytest, which loads our plugin, warns a program that imported us first).
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from millstream import ops as ops
    from millstream import testing as testing
    from millstream._public.numeric import *  # noqa: F403
    from millstream._public.runtime import *  # noqa: F403
    from millstream._public.tracing import *  # noqa: F403
else:
    # The names load on first use, a group at a time, so that a program pays for what it uses. The
    # pytest plugin and the trace commands, which live in this package, start without any.
    _GROUPS = ("runtime", "numeric", "tracing")

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in ("ops", "testing"):
            return import_module(f"millstream.{name}")
        names = []
        for group in _GROUPS if name == "__all__" or not name.startswith("_") else ():
            module = import_module(f"millstream._public.{group}")
            globals().update({each: getattr(module, each) for each in module.__all__})
            names += module.__all__
            if name in globals():
                return globals()[name]
        if name == "__all__":
            return sorted(names)
        raise AttributeError(f"module 'millstream' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted([*__getattr__("__all__"), "ops", "testing"])
