"""What a type checker knows of a call of a graph."""

from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    overload,
)

from millstream.memory.allocator import HostArray
from millstream.memory.buffer import Writes
from millstream.streams.core import BaseStream
from millstream.streams.task import Task

if TYPE_CHECKING:  # With defaults, a bare `ms.Graph` is any graph. They need Python 3.13 to run.
    import typing_extensions

    P = typing_extensions.ParamSpec("P", default=...)
    R = typing_extensions.TypeVar("R", covariant=True, default=Any)
else:
    P, R = ParamSpec("P"), TypeVar("R", covariant=True)
Q = ParamSpec("Q")
T = TypeVar("T")
Function = TypeVar("Function", covariant=True)
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
F = TypeVar("F")

Given: TypeAlias = "T | HostArray | Task[Any] | Writes"


class Wrapper(Protocol[Function]):
    """As the type of `self`, it has a checker take the parameters' types from the function."""

    @property
    def __wrapped__(self) -> Function: ...


class Typed(Generic[P, R]):
    """A `ParamSpec` can't be mapped, so the first six parameters are widened one by one."""

    __wrapped__: Callable[P, R]

    if TYPE_CHECKING:
        # fmt: off
        @overload
        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
        @overload
        def __call__(
            self: Wrapper[Callable[Concatenate[A, Q], R]],
            a: Given[A],
            /, *args: Q.args, **kwargs: Q.kwargs,
        ) -> R: ...
        @overload
        def __call__(
            self: Wrapper[Callable[Concatenate[A, B, Q], R]],
            a: Given[A], b: Given[B],
            /, *args: Q.args, **kwargs: Q.kwargs,
        ) -> R: ...
        @overload
        def __call__(
            self: Wrapper[Callable[Concatenate[A, B, C, Q], R]],
            a: Given[A], b: Given[B], c: Given[C],
            /, *args: Q.args, **kwargs: Q.kwargs,
        ) -> R: ...
        @overload
        def __call__(
            self: Wrapper[Callable[Concatenate[A, B, C, D, Q], R]],
            a: Given[A], b: Given[B], c: Given[C], d: Given[D],
            /, *args: Q.args, **kwargs: Q.kwargs,
        ) -> R: ...
        @overload
        def __call__(
            self: Wrapper[Callable[Concatenate[A, B, C, D, E, Q], R]],
            a: Given[A], b: Given[B], c: Given[C], d: Given[D], e: Given[E],
            /, *args: Q.args, **kwargs: Q.kwargs,
        ) -> R: ...
        @overload
        def __call__(
            self: Wrapper[Callable[Concatenate[A, B, C, D, E, F, Q], R]],
            a: Given[A], b: Given[B], c: Given[C], d: Given[D], e: Given[E], f: Given[F],
            /, *args: Q.args, **kwargs: Q.kwargs,
        ) -> R: ...
        @overload
        def __call__(self, /, *args: Any, stream: BaseStream | None, **kwargs: Any) -> R: ...
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
        # fmt: on
