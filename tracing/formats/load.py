"""Loads one file, of whichever profiler."""

import io
import os
import re
from collections.abc import Sequence
from pathlib import Path

from millstream.base.errors import TraceError
from millstream.tracing.formats import database, foreign, native, nsight, rocprof
from millstream.tracing.formats.conversions import RECORD_WITH_ROCPROF, how_to_convert
from millstream.tracing.formats.document import Document
from millstream.tracing.formats.profile import Profile, to_timeline
from millstream.tracing.formats.source import Source
from millstream.tracing.model.timeline import Timeline
from millstream.tracing.text import counted


def load(
    path: str | os.PathLike[str], communication: Sequence[re.Pattern[str]], max_bytes: int
) -> tuple[list[Timeline], list[str]]:
    """The timelines in the file, and a warning for each way in which that is not all of it."""
    name = os.fsdecode(path)
    with open(path, "rb") as file:
        source = Source(file, max_bytes)
        try:
            if file.peek().startswith(database.MAGIC):
                return [to_timeline(each, communication) for each in _read_database(name)], []
            timeline, problems = _load_json(file, source, communication)
        except TraceError as error:
            raise TraceError(f"{name}: {how_to_convert(name, source.head) or error}") from None
    return [timeline], [f"{name}: {problem}" for problem in problems]


def _read_database(name: str) -> list[Profile]:
    is_rocpd = name.lower().endswith("_results.db")  # The name must do if no table can be read.
    try:
        with database.open_database(Path(name)) as opened:
            if is_rocpd := rocprof.is_rocpd(opened):
                return rocprof.read(opened)
            if nsight.is_export(opened):
                return nsight.read(opened)
    except database.DAMAGE as error:
        if is_rocpd:
            raise TraceError(
                f"is a damaged or unknown rocprofv3 database ({error}); {RECORD_WITH_ROCPROF}"
            ) from None
        raise TraceError(
            f"is a damaged or unknown Nsight Systems export ({error}); export it again with "
            "`nsys export --type sqlite --force-overwrite true REPORT.nsys-rep`"
        ) from None
    raise TraceError("is an SQLite database, but not an export of Nsight Systems or of rocprofv3")


def _load_json(
    file: io.BufferedReader, source: Source, communication: Sequence[re.Pattern[str]]
) -> tuple[Timeline, list[str]]:
    try:
        document = Document(source.chunks())
        if "millstream" in document.fields:
            timeline = native.read(document, communication)
        else:
            timeline = to_timeline(foreign.read(document), communication)
            if "millstream" in document.fields:
                # Some tool has moved our header behind the events.
                file.seek(0)
                fields, document = document.fields, Document(source.chunks())
                document.fields = fields
                timeline = native.read(document, communication)
        if (document.truncated or source.damaged) and not len(timeline.tasks):
            raise TraceError("is truncated or damaged before its first task")
    except TraceError:
        if source.damaged:
            raise TraceError("is a damaged gzip file") from None
        raise

    problems = []
    if document.truncated or source.damaged:
        slices = counted(len(timeline.tasks), "slice")
        problems.append(f"is truncated or damaged; showing the {slices} it holds")
    if document.skipped:
        problems.append(f"skipped {counted(document.skipped, 'unreadable event')}")
    return timeline, problems
