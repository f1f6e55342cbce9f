"""Source locations that are cheap to take and formatted only when shown."""

import functools
import linecache
import os
import sys
from types import CodeType
from typing import TypeAlias

Site: TypeAlias = tuple[CodeType, int]
"""A code object and the offset of an instruction in it."""

_LIBRARY = tuple(
    f"millstream.{folder}." for folder in ("memory", "streams", "kernels", "scheduler")
)
_in_library: dict[str, bool] = {}
# Compiled functions have no frames, so there the innermost frame may be the user's already.
_OWN_FRAMES = 2 if __file__.endswith(".py") else 0


def caller() -> Site:
    """The innermost line on the stack that is the user's rather than the library's."""
    frame = sys._getframe(_OWN_FRAMES)
    while True:
        code = frame.f_code
        ours = _in_library.get(code.co_filename)
        if ours is None:
            module = f"{frame.f_globals.get('__name__')}."
            ours = _in_library[code.co_filename] = module.startswith(_LIBRARY)
        if not ours or frame.f_back is None:
            return code, frame.f_lasti
        frame = frame.f_back


def locate(site: Site) -> tuple[str, int]:
    """The site's file and line number."""
    code, offset = site
    return code.co_filename, _line_number(code, offset)


@functools.lru_cache(maxsize=4096)
def _line_number(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


def where(site: Site) -> str:
    """The site as `train.py:41`."""
    path, line = locate(site)
    return f"{os.path.basename(path)}:{line}"


def quote(site: Site) -> str:
    """The site as `train.py:41  batch = copy.upload(rows)`."""
    return f"{where(site)}  {linecache.getline(*locate(site)).strip()}".rstrip()
