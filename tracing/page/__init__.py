"""A timeline as one HTML page that needs nothing else."""

import html
import json
import string
from collections.abc import Mapping
from importlib import resources

from millstream.tracing.model.timeline import Timeline
from millstream.tracing.page.payload import payload
from millstream.tracing.text import printable

# They run as one script, in this order.
_SCRIPTS = (
    *("format", "widgets"),  # Text and elements.
    *("model", "batches", "search", "measure"),  # The trace.
    *("pile", "groups", "view"),  # What is shown of it, and where.
    *("brush", "overlays", "painter"),  # The canvas.
    *("header", "details", "causes", "tabs", "steps"),  # The panels.
    *("address", "input", "main"),
)


def page(timeline: Timeline, title: str, changes: Mapping[str, object] | None = None) -> str:
    """`changes` is a diff from an earlier trace to this one, as its `to_dict` gives it."""
    files = resources.files(__name__)
    described, columns = payload(timeline)
    described["changes"] = changes
    return string.Template((files / "page.html").read_text("utf-8")).substitute(
        title=html.escape(printable(title)),
        style=(files / "page.css").read_text("utf-8"),
        script="\n".join((files / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
        # Without a `<`, no name can end the element that holds it.
        described=json.dumps(described, separators=(",", ":")).replace("<", "\\u003c"),
        columns=columns,
    )


def notebook_frame(timeline: Timeline) -> str:
    """The page in a frame, which keeps its styles and keys apart from the notebook's."""
    # As ASCII, it reads the same whatever charset the notebook declares, if any.
    source = html.escape(page(timeline, "trace")).encode("ascii", "xmlcharrefreplace").decode()
    return (
        '<iframe title="millstream trace" sandbox="allow-scripts" '
        f'style="width: 100%; height: 720px; border: 0" srcdoc="{source}"></iframe>'
    )
