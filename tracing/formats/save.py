"""Saves a timeline in the format that a path asks for, all at once or not at all."""

import contextlib
import gzip
import os
import secrets
import warnings
from collections.abc import Iterator
from pathlib import Path

from millstream.base.errors import TraceError, TraceWarning
from millstream.tracing.formats import rank_files
from millstream.tracing.formats.writer import chrome_json
from millstream.tracing.model.timeline import Timeline
from millstream.tracing.page import page


def check_destination(path: str | os.PathLike[str]) -> None:
    """Raises what saving to `path` would, as far as that can be told beforehand."""
    if not rank_files.ENDING.search(os.fspath(path)):
        raise TraceError(f"{path}: a trace's file name must end in .json, .json.gz or .html")
    if os.path.isdir(path):
        raise TraceError(f"{path}: is a folder; give the name of a file")
    folder = next(each for each in Path(os.path.abspath(path)).parents if each.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise TraceError(f"{path}: {folder} is not a folder that can be written to")


def save(
    timeline: Timeline, path: str | os.PathLike[str], changes: dict[str, object] | None = None
) -> list[Path]:
    check_destination(path)
    pattern = os.fspath(path)
    if changes is not None and not pattern.lower().endswith(".html"):
        raise TraceError(f"{path}: only a page can show changes; end the name in .html")
    parts = {pattern: timeline}
    if "{rank}" in pattern:
        parts = {
            pattern.replace("{rank}", str(rank)): timeline.of_rank(rank) for rank in timeline.ranks
        }
    written = {Path(name): _save_one(part, Path(name), changes) for name, part in parts.items()}
    for wanted, used in written.items():
        if used != wanted:
            warnings.warn(
                f"{wanted}: another rank has saved its trace there, so this one is in {used}; "
                "give each process a name of its own, as with {rank} in the path",
                TraceWarning,
                stacklevel=3,
            )
    return list(written.values())


def _save_one(timeline: Timeline, path: Path, changes: dict[str, object] | None) -> Path:
    if path.name.lower().endswith(".html"):
        pieces: Iterator[bytes] = iter([page(timeline, path.stem, changes).encode()])
    else:
        pieces = chrome_json(timeline)
    rank = rank_files.rank_among_others()
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".millstream-{secrets.token_hex(8)}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        pieces = pieces if rank is None else rank_files.signed(pieces, rank)
        _write(temporary, pieces, compress=path.name.lower().endswith(".gz"))
        if rank is None:
            os.replace(temporary, target)
            return path
        while not rank_files.replace_unless_taken(temporary, target, rank):
            target = target.with_name(rank_files.with_rank(path.name, rank))
            # If the name is a link, the new file lies beside the one that it leads to.
            path = target if path.is_symlink() else path.with_name(target.name)
        return path
    except OSError as error:
        # The temporary file's name would mean nothing to the caller.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _write(path: Path, pieces: Iterator[bytes], *, compress: bool) -> None:
    with open(path, "xb") as file:
        if compress:
            with gzip.GzipFile("", "wb", 4, file) as packed:
                packed.writelines(pieces)
        else:
            file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
