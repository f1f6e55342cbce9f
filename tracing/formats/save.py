"""Saves a timeline in the format that a path asks for, all at once or not at all."""

import contextlib
import gzip
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from millstream.base.errors import TraceError
from millstream.tracing.formats.writer import chrome_json
from millstream.tracing.model.timeline import Timeline
from millstream.tracing.page import page

_ENDINGS = (".json", ".json.gz", ".html")


def check_destination(path: str | os.PathLike[str]) -> None:
    """Raises what saving to `path` would, as far as that can be told beforehand."""
    if not os.fspath(path).lower().endswith(_ENDINGS):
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
    if "{rank}" not in pattern:
        return [_save_one(timeline, Path(pattern), changes)]
    return [
        _save_one(timeline.of_rank(rank), Path(pattern.replace("{rank}", str(rank))), changes)
        for rank in timeline.ranks
    ]


def _save_one(timeline: Timeline, path: Path, changes: dict[str, object] | None) -> Path:
    name = path.name.lower()
    if name.endswith(".html"):
        pieces: Iterable[bytes] = [page(timeline, path.stem, changes).encode()]
    else:
        pieces = chrome_json(timeline)
    try:
        _replace(path, pieces, compress=name.endswith(".gz"))
    except OSError as error:
        # The temporary file's name would mean nothing to the caller.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    return path


def _replace(path: Path, pieces: Iterable[bytes], *, compress: bool) -> None:
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".millstream-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb") as file:
            if compress:
                with gzip.GzipFile("", "wb", 4, file) as packed:
                    packed.writelines(pieces)
            else:
                file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            temporary.unlink()
