"""Loads one file, of whichever profiler."""

import io
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from millstream.base.errors import TraceError
from millstream.tracing.formats import foreign, native, nsight
from millstream.tracing.formats.document import Document
from millstream.tracing.formats.profile import to_timeline
from millstream.tracing.formats.source import Source
from millstream.tracing.model.timeline import Timeline
from millstream.tracing.text import counted


def load(
    path: str | os.PathLike[str], communication: Sequence[re.Pattern[str]], max_bytes: int
) -> tuple[list[Timeline], list[str]]:
    """The timelines in the file, and a warning for each way in which that is not all of it."""
    name = os.fsdecode(path)
    with open(path, "rb") as file:
        try:
            if file.peek().startswith(nsight.MAGIC):
                return [to_timeline(each, communication) for each in nsight.read(Path(name))], []
            timeline, problems = _load_json(file, communication, max_bytes)
        except TraceError as error:
            raise TraceError(f"{name}: {_how_to_convert(name) or error}") from None
    return [timeline], [f"{name}: {problem}" for problem in problems]


def _load_json(
    file: io.BufferedReader, communication: Sequence[re.Pattern[str]], max_bytes: int
) -> tuple[Timeline, list[str]]:
    source = Source(file, max_bytes)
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


def _how_to_convert(name: str) -> str | None:
    """For a format that only its own profiler can read, the command that gives one that we can."""
    quoted = shlex.quote(name)
    if name.lower().endswith((".nsys-rep", ".qdrep")):
        return (
            "is a report that only Nsight Systems can read; "
            f"convert it with `nsys export --type sqlite {quoted}`, and load the .sqlite file"
        )
    if name.lower().endswith(".xplane.pb"):
        program = (
            "import sys; from xprof.convert import raw_to_tool_data as x; "
            'print(x.xspace_to_tool_data(sys.argv[1:], "trace_viewer", {})[0])'
        )
        return (
            "is a profile that only XProf can read; after `pip install xprof`, "
            f"convert it with `python -c '{program}' {quoted} > trace.json`, and load that"
        )
    if name.lower().endswith(".sqlite.gz"):
        return f"is a compressed database; unpack it with `gunzip --keep {quoted}`"
    return None
