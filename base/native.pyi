"""The interpreter's services that Python code can't provide safely or quickly.

Python may run a finalizer or a signal handler between any two instructions, and that code may call
the library. So a thread knows when it is in a critical section, which is a `Lock.call` or the
bookkeeping of a submit. A call that would change something asks `inside()`, and if so waits for the
section's end by means of `later`.
"""

from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import TypeVar, TypeVarTuple, final

_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")

def caller() -> tuple[CodeType, int]:
    """The innermost line on the stack that is the user's rather than the library's."""

def thread_frames() -> dict[int, FrameType]:
    """`sys._current_frames()`, with garbage collection held off meanwhile.

    Python 3.11 may otherwise collect while it has its list of threads locked. The process then
    hangs for good if the garbage has a `threading.local`, or if a thread starts.
    """

def with_site(target: Callable[..., object]) -> FunctionType:
    """Make `run(function, /, *args, **kwargs)`, which is `target(function, args, kwargs, site)`.

    It has no frame of its own, which `caller` would have to look past.
    """

def inside() -> bool:
    """Whether this code has interrupted its own thread in a critical section."""

def later(function: Callable[[*_Args], object], *args: *_Args) -> None:
    """Call `function` as soon as this thread is in no critical section, which may be now."""

@final
class Lock:
    """Guards state that Python code keeps. Ctrl-C can't leave it locked."""

    def __init__(self, mend: Callable[[], None] | None = None) -> None:
        """`mend` makes the guarded state whole, if an exception has cut a `call` short."""

    def call(self, function: Callable[[*_Args], _T], *args: *_Args) -> _T:
        """Call `function` under the lock.

        A caller that is `inside()` should only read. It goes ahead without the lock where waiting
        for that could never end.
        """

    def reset(self) -> None:
        """In a forked child, which lacks the thread that may have held it."""
