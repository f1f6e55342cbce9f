"""Run a Python script and save a trace of it, also if it fails or is interrupted."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType, ModuleType

from millstream.tracing.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trace",
        metavar="FILE",
        help="a .json, .json.gz or .html file (default: trace.json); "
        "in a job, each rank adds its number, as in trace-0.json",
    )
    parser.add_argument("--last", type=int, metavar="N", help="keep only the last N tasks")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, metavar="ARG", help="passed to the script"
    ).required = False


def run(args: argparse.Namespace) -> int:
    from millstream.tracing.formats.rank_files import own_name
    from millstream.tracing.formats.save import check_destination
    from millstream.tracing.launcher import launcher_rank
    from millstream.tracing.trace import recording

    rank = launcher_rank()
    name = own_name(args.trace or ("trace.json" if rank is None else f"trace-{rank}.json"))
    check_destination(name)
    source = Path(args.script).read_bytes()
    # The script may change directory, or fork.
    destination, process = os.path.abspath(name), os.getpid()

    def save() -> None:
        if os.getpid() == process:
            for path in recorded.save(destination):
                print(f"millstream: saved {printable(str(path))}", file=sys.stderr)

    with recording(args.last) as recorded:
        _before_being_killed(save)
        try:
            return _execute(args.script, source, args.arguments)
        finally:
            save()


def _before_being_killed(save: Callable[[], None]) -> None:
    """Saves a program that is stuck as it stands. Ctrl-C is left to the script's event loop."""

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            save()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for name in ("SIGTERM", "SIGHUP", "SIGQUIT"):
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, handle)


def _execute(script: str, source: bytes, arguments: list[str]) -> int:
    """As `python SCRIPT` would. `runpy` can't give both that `argv[0]` and that `__file__`."""
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = os.path.abspath(script)
    sys.argv[:] = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    try:
        exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        from millstream.streams.engine.failure import record_crash

        frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        record_crash("script", None, time.perf_counter_ns(), error)
        return 1
    return 0
