"""The stack of a stall or a crash, and which of its lines to blame."""

import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType
from typing import NamedTuple

from millstream.base.sites import Site, quote

_DEEPEST = 64
_RESUME = dis.opmap["RESUME"]
_RESUMABLE = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_FARTHEST = 2
_LOOPS = frozenset({"anyio", "asyncio", "trio", "uvloop"})
_LOOP_RUNNERS = frozenset({"_run", "_run_once", "run", "unrolled_run"})
_MACHINERY = sys.stdlib_module_names | _LOOPS | {"millstream"}
_WAITS = frozenset({"get_events", "select", "wait", "_wait_for_tstate_lock"})


class Stack(NamedTuple):
    sites: tuple[Site, ...] = ()  # From the outermost.
    blamed: Site | None = None

    def source(self) -> str:
        return "" if self.blamed is None else quote(self.blamed)

    def text(self) -> str:
        return "\n".join(map(quote, self.sites))


def stack_of(frame: FrameType | None) -> Stack:
    """What a thread is running, without the event loop that called it. Empty if it only waits."""
    if frame is None or (frame.f_code.co_name in _WAITS and _only_machinery(frame)):
        return Stack()
    return _stack((each, each.f_lasti) for each in _outwards(frame))


def is_busy(frame: FrameType) -> bool:
    """Whether a thread may be doing more than wait, as far as its innermost frame tells."""
    return frame.f_code.co_name not in _WAITS and _package(frame) not in ("threading", "millstream")


def before_handover(frame: FrameType | None) -> FrameType | None:
    """The frame that ran last, of a thread that has only just let go of the GIL, if it is there.

    After an operator, such as `x in items`, Python lets go only as it enters or resumes a function.
    """
    if frame is None or _package(frame) in _LOOPS:  # It has gone on to another task since.
        return None
    if frame.f_code.co_code[max(frame.f_lasti, 0)] != _RESUME:
        return frame
    return None if frame.f_code.co_flags & _RESUMABLE else frame.f_back


def stack_of_error(traceback: TracebackType | None) -> Stack:
    entries = []
    while traceback is not None:
        entries.append((traceback.tb_frame, traceback.tb_lasti))
        traceback = traceback.tb_next
    return _stack(reversed(entries))


def _stack(outwards: Iterable[tuple[FrameType, int]]) -> Stack:
    entries = [(_distance(frame), (frame.f_code, offset)) for frame, offset in outwards]
    nearest, blamed = min(entries, key=lambda entry: entry[0], default=(_FARTHEST, None))
    while nearest < _FARTHEST == entries[-1][0]:
        entries.pop()  # What called the program is no part of it.
    sites = [site for _, site in entries if not site[0].co_filename.startswith("<frozen importlib")]
    if len(sites) > _DEEPEST:
        del sites[_DEEPEST // 2 : -_DEEPEST // 2]
    return Stack(tuple(reversed(sites)), blamed)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if frame.f_code.co_name in _LOOP_RUNNERS and _package(frame) in _LOOPS:
            return
        yield frame
        frame = frame.f_back


def _only_machinery(frame: FrameType) -> bool:
    return all(_package(each) in _MACHINERY for each in _outwards(frame))


def _distance(frame: FrameType) -> int:
    """How far a frame is from what its reader can change: 0 is the program, and 1 a library."""
    if _package(frame) in _MACHINERY:
        return _FARTHEST
    return int("-packages" in frame.f_code.co_filename)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
