"""Find a program's races, deadlocks and order bugs, replay them, and predict its timing."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from millstream.testing._public import *  # noqa: F403
else:
    # The names load on first use, so that the pytest plugin starts without NumPy and trio.

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name == "__all__" or not name.startswith("_"):
            public = import_module("millstream.testing._public")
            if name == "__all__" or name in public.__all__:
                return globals().setdefault(name, getattr(public, name))
        raise AttributeError(f"module 'millstream.testing' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
