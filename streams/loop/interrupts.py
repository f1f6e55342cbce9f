"""Putting Ctrl-C off under trio, without importing trio for a program that doesn't use it."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_marked: list[Callable[..., Any]] = []
_protect: Callable[[Callable[..., Any]], object] = _marked.append


def uninterrupted(function: Function) -> Function:
    """Under trio, puts Ctrl-C off until the function's next checkpoint."""
    _protect(function)
    return function


def protect_with(protect: Callable[[Callable[..., Any]], object]) -> None:
    """Trio's bridge has been imported, and this is trio's own decorator."""
    global _protect
    _protect = protect
    while _marked:
        protect(_marked.pop())
