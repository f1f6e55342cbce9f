"""Loads one file, of whichever profiler."""

import os
import re
from collections.abc import Sequence

from millstream.base.errors import TraceError
from millstream.tracing.formats import foreign, native
from millstream.tracing.formats.document import Document
from millstream.tracing.formats.source import Source
from millstream.tracing.timeline import Timeline


def load(
    path: str | os.PathLike[str], communication: Sequence[re.Pattern[str]], max_bytes: int
) -> tuple[Timeline, list[str]]:
    """What the file holds, and a warning for each way in which that is not all of it."""
    name = os.fsdecode(path)
    with open(path, "rb") as file:
        source = Source(file, max_bytes)
        try:
            document = Document(source.chunks())
            is_ours = "millstream" in document.fields
            timeline = (native if is_ours else foreign).read(document, communication)
            if not is_ours and "millstream" in document.fields:
                # Some tool has moved our header behind the events.
                file.seek(0)
                fields, document = document.fields, Document(source.chunks())
                document.fields = fields
                timeline = native.read(document, communication)
            if (document.truncated or source.damaged) and not len(timeline.tasks):
                raise TraceError("is truncated or damaged before its first task")
        except TraceError as error:
            problem = "is a damaged gzip file" if source.damaged else error
            raise TraceError(f"{name}: {problem}") from None

    warnings = []
    if document.truncated or source.damaged:
        count = len(timeline.tasks)
        warnings.append(f"{name}: is truncated or damaged; showing the {count:,} slices it holds")
    if document.skipped:
        warnings.append(f"{name}: skipped {document.skipped:,} unreadable events")
    return timeline, warnings
