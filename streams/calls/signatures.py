"""The types of `submit`, `run` and their kin, which keep a function's parameters and its result.

In place of an argument there may be a task that gives it, or a buffer for an array. A `ParamSpec`
can't say that, so it is spelled out for the first three by position, and for `out=`. Nor can
methods that differ only in what wraps the result share their overloads.
"""

from collections.abc import AsyncIterable, Callable, Collection, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from millstream.memory.buffer import Buffer, Writes
from millstream.streams.calls.async_functions import Deferred
from millstream.streams.core import Launchable
from millstream.streams.task import Task

P = ParamSpec("P")
T = TypeVar("T")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")

Async: TypeAlias = Coroutine[Any, Any, T]
Handle: TypeAlias = Task[Any] | Buffer | Writes
For: TypeAlias = (
    A | Task[A] | Task[Buffer] | Buffer | Writes | Collection[Handle] | Mapping[Any, Handle]
)
"""What may be passed for a parameter of type `A`."""

Items: TypeAlias = Iterable[For[A]] | AsyncIterable[For[A]]
Answers: TypeAlias = Collection[T | BaseException]

# mypy: disable-error-code="overload-cannot-match"
# fmt: off

class Submit(Protocol):
    @overload
    def __call__(self, work: Callable[P, Async[T]],
                 /, *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
    @overload
    def __call__(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
    @overload
    def __call__(self, work: Launchable | Deferred, /, *args: Any, **kwargs: Any) -> Task[Any]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, P], Async[T]], a: For[A],
                 /, *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, P], T], a: For[A],
                 /, *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, B, P], Async[T]],
                 a: For[A], b: For[B], /,
                 *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, B, P], T],
                 a: For[A], b: For[B], /,
                 *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, B, C, P], Async[T]],
                 a: For[A], b: For[B], c: For[C], /,
                 *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, B, C, P], T],
                 a: For[A], b: For[B], c: For[C], /,
                 *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
    @overload
    def __call__(self, work: Callable[..., Async[T]],
                 /, *args: Any, out: Handle, **kwargs: Any) -> Task[T]: ...
    @overload
    def __call__(self, work: Callable[..., T],
                 /, *args: Any, out: Handle, **kwargs: Any) -> Task[T]: ...


class Run(Protocol):
    @overload
    def __call__(self, work: Callable[P, Async[T]],
                 /, *args: P.args, **kwargs: P.kwargs) -> Async[T]: ...
    @overload
    def __call__(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Async[T]: ...
    @overload
    def __call__(self, work: Launchable | Deferred, /, *args: Any, **kwargs: Any) -> Async[Any]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, P], Async[T]], a: For[A],
                 /, *args: P.args, **kwargs: P.kwargs) -> Async[T]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, P], T], a: For[A],
                 /, *args: P.args, **kwargs: P.kwargs) -> Async[T]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, B, P], Async[T]],
                 a: For[A], b: For[B], /,
                 *args: P.args, **kwargs: P.kwargs) -> Async[T]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, B, P], T],
                 a: For[A], b: For[B], /,
                 *args: P.args, **kwargs: P.kwargs) -> Async[T]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, B, C, P], Async[T]],
                 a: For[A], b: For[B], c: For[C], /,
                 *args: P.args, **kwargs: P.kwargs) -> Async[T]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, B, C, P], T],
                 a: For[A], b: For[B], c: For[C], /,
                 *args: P.args, **kwargs: P.kwargs) -> Async[T]: ...
    @overload
    def __call__(self, work: Callable[..., Async[T]],
                 /, *args: Any, out: Handle, **kwargs: Any) -> Async[T]: ...
    @overload
    def __call__(self, work: Callable[..., T],
                 /, *args: Any, out: Handle, **kwargs: Any) -> Async[T]: ...


class SubmitThreadsafe(Protocol):
    @overload
    def __call__(self, work: Callable[P, Async[T]],
                 /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    @overload
    def __call__(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    @overload
    def __call__(self, work: Launchable | Deferred,
                 /, *args: Any, **kwargs: Any) -> Future[Any]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, P], Async[T]], a: For[A],
                 /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, P], T], a: For[A],
                 /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, B, P], Async[T]],
                 a: For[A], b: For[B], /,
                 *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, B, P], T],
                 a: For[A], b: For[B], /,
                 *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, B, C, P], Async[T]],
                 a: For[A], b: For[B], c: For[C], /,
                 *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[A, B, C, P], T],
                 a: For[A], b: For[B], c: For[C], /,
                 *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    @overload
    def __call__(self, work: Callable[..., Async[T]],
                 /, *args: Any, out: Handle, **kwargs: Any) -> Future[T]: ...
    @overload
    def __call__(self, work: Callable[..., T],
                 /, *args: Any, out: Handle, **kwargs: Any) -> Future[T]: ...
