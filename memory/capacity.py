"""How much of the host's memory this process may use."""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path

_GUESS = 16 << 30


def usable_memory() -> int:
    limits = [_installed()]
    for path in control_group_limits(Path("/")):
        with contextlib.suppress(ValueError, OSError):  # It may say "max".
            limits.append(int(path.read_text()))
    return min(limits)


def _installed() -> int:
    if sys.platform == "win32":
        # A MEMORYSTATUSEX: its own size, with the load, and then the physical memory.
        status = (ctypes.c_uint64 * 8)(64)
        return int(status[1]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else _GUESS
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return _GUESS


@functools.cache
def control_group_limits(root: Path) -> list[Path]:
    """The files in which Linux may cap this process's memory: its group's, and those above it."""
    second, first = root / "sys/fs/cgroup", root / "sys/fs/cgroup/memory"
    groups = {(second, "memory.max"): Path(), (first, "memory.limit_in_bytes"): Path()}
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                groups[second, "memory.max"] = Path(group.lstrip("/"))
            elif "memory" in controllers.split(","):
                groups[first, "memory.limit_in_bytes"] = Path(group.lstrip("/"))
    paths = [
        mount / each / name
        for (mount, name), group in groups.items()
        for each in (group, *group.parents)
    ]
    return [path for path in paths if os.path.exists(path)]
