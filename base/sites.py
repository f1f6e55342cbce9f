"""Source locations that are cheap to take and formatted only when shown."""

import dis
import functools
import linecache
import os
import sys
import types
from typing import Any, TypeAlias

from millstream.base import native

Site: TypeAlias = tuple[types.CodeType, int]
"""A code object and the offset of an instruction in it."""

_FOLDERS = ("memory", "streams", "kernels", "scheduler", "testing")
# A loop makes a call for the program, as in `nursery.start_soon(stream.run, ...)`.
_LOOPS = ("anyio.", "asyncio.", "trio.")
_LIBRARY = (*(f"millstream.{folder}." for folder in _FOLDERS), *_LOOPS)
_in_library: dict[str, bool] = {}
# The tasks of one line share its site, so the garbage collector has less to look through.
_REMEMBERED = 256
_recent: list[Any] = [(None, 0)] * _REMEMBERED
_frame_at = sys._getframe


def caller() -> Site:
    """The innermost line on the stack that is the user's rather than the library's."""
    # Compiled functions have no frames, so there the innermost frame may be the user's already.
    frame = _frame_at(0 if native.IS_COMPILED else 2)
    while True:
        code, offset = frame.f_code, frame.f_lasti
        place = (offset >> 1) % _REMEMBERED
        site: Site = _recent[place]
        if site[0] is code and site[1] == offset:
            return site
        ours = _in_library.get(code.co_filename)
        if ours is None:
            module = f"{frame.f_globals.get('__name__')}."
            ours = _in_library[code.co_filename] = module.startswith(_LIBRARY)
        if not ours:
            site = _recent[place] = code, offset
            return site
        outer = frame.f_back
        if outer is None:
            return code, offset
        frame = outer


def locate(site: Site) -> tuple[str, int]:
    """The site's file and line number."""
    code, offset = site
    return code.co_filename, _line_number(code, offset)


@functools.lru_cache(maxsize=4096)
def _line_number(code: types.CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


@functools.lru_cache(maxsize=256)
def updates_an_item(site: Site) -> bool:
    """Whether the site is the operator of a statement like `x[key] += y`."""
    code, offset = site
    following = [each.opname for each in dis.get_instructions(code) if each.offset > offset]
    return following[:3] == ["SWAP", "SWAP", "STORE_SUBSCR"]


def where(site: Site) -> str:
    """The site as `train.py:41`."""
    path, line = locate(site)
    return f"{os.path.basename(path)}:{line}"


def quote(site: Site) -> str:
    """The site as `train.py:41  batch = copy.upload(rows)`."""
    return f"{where(site)}  {linecache.getline(*locate(site)).strip()}".rstrip()
