"""Source locations that are cheap to take and formatted only when shown."""

import dis
import functools
import linecache
import os
import types
from typing import TypeAlias

from millstream.base.native import caller as caller

Site: TypeAlias = tuple[types.CodeType, int]
"""A code object and the offset of an instruction in it."""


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
