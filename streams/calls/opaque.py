"""Arguments that are not searched."""

from typing import Any, TypeVar, cast

T = TypeVar("T")


class Opaque:
    __slots__ = ("_value",)

    def __init__(self, value: object) -> None:
        self._value = value

    def unwrap(self) -> Any:
        """Called as the task starts, on the thread that runs it."""
        return self._value

    def __repr__(self) -> str:
        return f"ms.opaque(<{type(self._value).__name__}>)"


def opaque(value: T) -> T:
    """A function's argument that arrives as `value` itself, unsearched for tasks and buffers.

    To a type checker it is `value`, so that the function's parameter is still checked.
    """
    return value if isinstance(value, Opaque) else cast(T, Opaque(value))
