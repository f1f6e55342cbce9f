"""Which line of a program an async task, or a call, has come to."""

import gc
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import FrameType

from millstream.base.sites import Site

_PLUMBING = frozenset({"anyio", "asyncio", "contextlib", "millstream", "outcome", "trio"})
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_STAGE = "millstream.testing.run.stage"  # Beyond its frames are those of whoever began the run.
_WRAPPERS = ("coroutine_wrapper", "async_generator_asend", "async_generator_athrow")


def package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_plumbing(frame: FrameType) -> bool:
    """Whether it is of the event loop or of millstream, and so not the program's."""
    return package(frame) in _PLUMBING


def is_installed(filename: str) -> bool:
    return filename.startswith(_INSTALLED)


def await_frames(awaitable: object) -> Iterator[FrameType]:
    """The frames of a suspended coroutine and of all that it awaits, outermost first."""
    while awaitable is not None:
        for kind, link in (("cr", "cr_await"), ("gi", "gi_yieldfrom"), ("ag", "ag_await")):
            if (frame := getattr(awaitable, f"{kind}_frame", None)) is not None:
                yield frame
                awaitable = getattr(awaitable, link)
                break
        else:
            # These have no attribute that leads to what they wrap.
            wrapped = gc.get_referents(awaitable) if type(awaitable).__name__ in _WRAPPERS else ()
            awaitable = wrapped[0] if wrapped else None


def whereabouts(coroutine: object) -> tuple[str, Site] | None:
    """The name of the program's function that a task runs, and the line where it is."""
    frames = _of_the_program(await_frames(coroutine))
    return (frames[0].f_code.co_name, _site(frames[-1])) if frames else None


def calling_line() -> Site:
    """The program's innermost line in the running task, or the caller's if it has none."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != _STAGE:
        frames.append(frame)
        frame = frame.f_back
    return _site((_of_the_program(reversed(frames)) or frames[:1])[-1])


def _of_the_program(frames: Iterable[FrameType]) -> list[FrameType]:
    """Its own if there are any, or else those of the libraries that it uses."""
    theirs = [frame for frame in frames if not is_plumbing(frame)]
    return [each for each in theirs if not is_installed(each.f_code.co_filename)] or theirs


def _site(frame: FrameType) -> Site:
    return frame.f_code, frame.f_lasti
