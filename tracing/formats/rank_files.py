"""Keeps the processes of a job from replacing each other's traces.

A name doesn't show whether other processes will use it too: `step-1.json` may be rank 1's own, or
every rank's first step. So a file that is saved in a job says at its start which rank saved it,
and the other ranks leave it alone.
"""

import contextlib
import gzip
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from millstream.tracing.launcher import launch

ENDING = re.compile(r"\.(json|json\.gz|html)\Z", re.IGNORECASE)

_SIGNATURE = re.compile(rb'"savedByRank":(\d+)')
_SIGNATURE_WITHIN = 64  # Bytes from the start of the file.


def rank_among_others() -> int | None:
    """This process's rank, unless there is no job or the job has no other process."""
    job = launch()
    return None if job is None or job.alone else job.rank


def with_rank(path: str, rank: int) -> str:
    """As `t-3.json.gz` is to `t.json.gz`."""
    return ENDING.sub(rf"-{rank}\g<0>", path)


def own_name(path: str) -> str:
    """This process's form of a name that every process of its job is given.

    A name stays as it is if it has the rank already, as `t-3.json` or `rank3/t.json` do on rank 3.
    """
    rank = rank_among_others()
    if rank is None or "{rank}" in path:
        return path
    has_rank = rf"(^|[-_./\\]){rank}$|(?<![a-z])rank[-_]?0*{rank}(?!\d)"
    return path if re.search(has_rank, ENDING.sub("", path).lower()) else with_rank(path, rank)


def signed(pieces: Iterator[bytes], rank: int) -> Iterator[bytes]:
    """JSON with the rank as its first field, or a page with it in a comment after the doctype."""
    first = next(pieces)
    if first.startswith(b"{"):
        yield b'{"savedByRank":%d,%b' % (rank, first[1:])
    else:
        yield first.replace(b">", b'><!--"savedByRank":%d-->' % rank, 1)
    yield from pieces


def replace_unless_taken(source: Path, target: Path, rank: int) -> bool:
    """Moves `source` to `target`, unless another rank has saved that file or is doing so now."""
    with contextlib.ExitStack() as locked:
        if (owner := _saved_by(target)) is None:
            # Several ranks may find the name free at once. Only one of them can create the lock.
            name = zlib.crc32(os.fsencode(target.name.lower()))
            lock = target.with_name(f".millstream-{name:08x}.lock")
            try:
                lock.touch(exist_ok=False)
            except FileExistsError:
                return False
            locked.callback(lock.unlink)
            owner = _saved_by(target)
        if owner not in (None, rank):
            return False
        os.replace(source, target)
        return True


def _saved_by(path: Path) -> int | None:
    if not path.is_file():
        return None
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else open(path, "rb") as file:
            signature = _SIGNATURE.search(file.read(_SIGNATURE_WITHIN))
    except (OSError, EOFError, zlib.error):
        return None
    return int(signature[1]) if signature else None
