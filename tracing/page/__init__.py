"""A timeline as one HTML page that needs nothing else."""

import html
import json
import string
from importlib import resources

from millstream.tracing.page.payload import payload
from millstream.tracing.text import printable
from millstream.tracing.timeline import Timeline

# Each uses only those before it.
_SCRIPTS = ("format.js", "model.js", "view.js", "painter.js", "panels.js", "main.js")


def page(timeline: Timeline, title: str) -> str:
    files = resources.files(__name__)
    described, columns = payload(timeline)
    return string.Template((files / "page.html").read_text("utf-8")).substitute(
        title=html.escape(printable(title)),
        style=(files / "page.css").read_text("utf-8"),
        script="\n".join((files / name).read_text("utf-8") for name in _SCRIPTS),
        # Without a `<`, no name can end the element that holds it.
        described=json.dumps(described, separators=(",", ":")).replace("<", "\\u003c"),
        columns=columns,
    )


def notebook_frame(timeline: Timeline) -> str:
    """The page in a frame, which keeps its styles and keys apart from the notebook's."""
    return (
        '<iframe title="millstream trace" sandbox="allow-scripts" '
        'style="width: 100%; height: 720px; border: 0" '
        f'srcdoc="{html.escape(page(timeline, "trace"))}"></iframe>'
    )
