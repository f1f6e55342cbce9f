"""Which line of a program an async task, or a call, has come to."""

import functools
import gc
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from millstream.base.sites import Site, quote

_OF_LOOPS = ("anyio", "asyncio", "contextlib", "outcome", "trio")
_PLUMBING = frozenset({*_OF_LOOPS, "concurrent", "queue", "threading", "millstream"})
_STDLIB = re.escape(sysconfig.get_path("stdlib"))
_INSTALLED = re.compile(rf"(.*[/\\](site|dist)-packages|{_STDLIB})[/\\]")
_STAGE = "millstream.testing.run.stage"  # Beyond its frames are those of whoever began the run.
# Most of anyio stands for the loop, but these have logic of their own, as any library does.
_OF_ANYIO = ("anyio._core._synchronization", "anyio.functools", "anyio.streams")
_MOST_OF_A_LIBRARY = 2
_WRAPPERS = ("coroutine_wrapper", "async_generator_asend", "async_generator_athrow")


def package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_plumbing(frame: FrameType) -> bool:
    """Whether it is of the event loop, of threads or of millstream, and so not the program's."""
    return package(frame) in _PLUMBING


@functools.lru_cache(maxsize=1024)
def is_installed(filename: str) -> bool:
    return _INSTALLED.match(filename) is not None


def cite(site: Site) -> str:
    """`quote`, with a library's package in front, since `__init__.py` alone says little."""
    filename = site[0].co_filename
    root = _INSTALLED.match(filename)
    return os.path.join(os.path.dirname(filename[root.end() :]) if root else "", quote(site))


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


class Place(NamedTuple):
    """Where an async task is."""

    name: str  # Of the program's function that it runs.
    site: Site  # The program's innermost line.
    trail: Sequence[Site]  # For a report: the lines that tell most, outermost first.

    def __str__(self) -> str:
        return "\nin ".join(map(cite, self.trail))


def whereabouts(coroutine: object) -> Place | None:
    frames = list(await_frames(coroutine))
    if not (own := _of_the_program(frames)):
        return None
    # The last line in the file where the task began, and the program's last, if that is elsewhere.
    trail = [each for each in own if each.f_globals is own[0].f_globals][-1:]
    if own[-1] is not trail[0] and not is_installed(own[-1].f_code.co_filename):
        trail.append(own[-1])
    below = frames[frames.index(trail[-1]) + 1 :]
    trail += [each for each in below if not is_plumbing(each)][-_MOST_OF_A_LIBRARY:] or [
        each for each in below[:1] if str(each.f_globals.get("__name__")).startswith(_OF_ANYIO)
    ]
    return Place(own[0].f_code.co_name, _site(own[-1]), [_site(each) for each in trail])


def calling_line() -> Site:
    """The program's innermost line in the running task, or else a library's, or else the loop's."""
    first = sys._getframe(1)
    frame: FrameType | None = first
    of_library = of_loop = None
    while frame is not None and (module := frame.f_globals.get("__name__")) != _STAGE:
        name = str(module).partition(".")[0]
        if name not in _PLUMBING:
            if not is_installed(frame.f_code.co_filename):
                return _site(frame)
            of_library = of_library or frame
        elif name != "millstream":
            of_loop = of_loop or frame
        frame = frame.f_back
    return _site(of_library or of_loop or first)


def _of_the_program(frames: Iterable[FrameType]) -> list[FrameType]:
    """Its own if there are any, or else those of the libraries that it uses."""
    theirs = [frame for frame in frames if not is_plumbing(frame)]
    return [each for each in theirs if not is_installed(each.f_code.co_filename)] or theirs


def _site(frame: FrameType) -> Site:
    return frame.f_code, frame.f_lasti
