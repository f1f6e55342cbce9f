"""Context managers that let any exception pass."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator
from typing import Generic, ParamSpec, Self, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Bracket(ContextDecorator, Generic[T]):
    def __init__(self, steps: Callable[[], Iterator[T]]) -> None:
        self._make = steps

    def _recreate_cm(self) -> Self:
        return type(self)(self._make)

    def __enter__(self) -> T:
        self._steps = self._make()
        return next(self._steps)

    def __exit__(self, *exc_info: object) -> None:
        next(self._steps, None)


def bracket(steps: Callable[P, Iterator[T]]) -> Callable[P, Bracket[T]]:
    """Like `contextlib.contextmanager`, but the generator resumes as if the block had succeeded.

    That one throws the block's exception in and then assigns to it, which a frozen one refuses.
    """

    @functools.wraps(steps)
    def make(*args: P.args, **kwargs: P.kwargs) -> Bracket[T]:
        return Bracket(functools.partial(steps, *args, **kwargs))

    return make
