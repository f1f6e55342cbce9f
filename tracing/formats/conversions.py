"""For a profiler's file that can't be read, the command that gives one that can."""

import os
import re
import shlex

RECORD_WITH_ROCPROF = (
    "record with `rocprofv3 --runtime-trace --output-format rocpd -- PROGRAM`, "
    "and load the .db file"
)

# Without the variable, XProf keeps the first million events and drops the rest in silence.
# The program has no double quotes, so that every shell takes it between them.
_XPROF_PROGRAM = (
    "import os, sys; os.environ['TF_PROFILER_TRACE_VIEWER_MAX_EVENTS'] = '2000000000'; "
    "from xprof.convert import raw_to_tool_data as x; "
    "print(x.xspace_to_tool_data(sys.argv[1:], 'trace_viewer', {})[0])"
)
_ROCPROF_TEXT = re.compile(
    rb'\s*\{\s*"rocprofiler-sdk-tool"|("Guid",)?"(Kind|Domain)",.*"Correlation_Id"'
)
_ROCPROF_NAME = re.compile(r"_results\.(pftrace|otf2)$")


def how_to_convert(name: str, head: bytes) -> str | None:
    """`head` is the beginning of the file's text. None if the format is unknown."""
    quoted = f'"{name}"' if os.name == "nt" else shlex.quote(name)
    name = name.lower()
    if name.endswith((".nsys-rep", ".qdrep")):
        return (
            "is a report that only Nsight Systems can read; convert it with "
            f"`nsys export --type sqlite {quoted}`, and load the .sqlite file"
        )
    if name.endswith(".xplane.pb"):
        return (
            "is a profile that only XProf can read; after `pip install xprof`, convert it with "
            f'`python -c "{_XPROF_PROGRAM}" {quoted} > trace.json`, and load that'
        )
    if name.endswith((".sqlite.gz", ".db.gz")):
        return f"is a compressed database; unpack it with `gunzip --keep {quoted}`"
    if _ROCPROF_TEXT.match(head) or _ROCPROF_NAME.search(name):
        return f"is from rocprofv3, of whose formats only rocpd is read; {RECORD_WITH_ROCPROF}"
    return None
