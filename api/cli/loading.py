"""The options of the commands that read traces."""

import argparse
import contextlib
import gc
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from millstream.base.errors import UsageError
from millstream.tracing.formats.source import DEFAULT_MAX_BYTES
from millstream.tracing.text import printable

if TYPE_CHECKING:
    from millstream.tracing.trace import Trace

_MICROSECONDS = {"ns": 1e-3, "us": 1, "µs": 1, "ms": 1e3, "s": 1e6}
_BYTES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def _quantity(units: Mapping[str, float], example: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        match = re.fullmatch(r"(\d{1,20}\.?\d*|\.\d+) ?(\D*?)(i?b)?", text.lower())
        if not match or match[2] not in units:
            raise argparse.ArgumentTypeError(f"expected something like {example}, not {text!r}")
        return float(match[1]) * units[match[2]]

    return parse


def _factor(text: str) -> tuple[str, float]:
    pattern, equals, factor = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if equals:
            return pattern, float(factor)
    raise argparse.ArgumentTypeError(f"expected something like matmul=0.5, not {text!r}")


def configure(parser: argparse.ArgumentParser) -> None:
    """The arguments of a command that looks at one run."""
    time = _quantity(_MICROSECONDS, "250us, 40ms or 1.5s")
    parser.add_argument(
        "traces",
        nargs="+",
        metavar="TRACE",
        help="a trace of millstream, PyTorch, Nsight, rocprofv3, MindSpore, JAX or Chrome; "
        "one for each rank",
    )
    parser.add_argument(
        "--start", type=time, metavar="TIME", help="leave out what comes before, as in 40ms"
    )
    parser.add_argument("--end", type=time, metavar="TIME", help="leave out what comes after")
    parser.add_argument(
        "--what-if",
        type=_factor,
        action="append",
        default=[],
        metavar="PATTERN=FACTOR",
        help="predict the run if tasks of that name or category took FACTOR times as long; "
        "may be repeated",
    )
    add_reading_options(parser)


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--step",
        metavar="PATTERN",
        help="take the spans or ranges with such names as steps "
        "(default: the outermost spans, or each ProfilerStep)",
    )
    parser.add_argument(
        "--communication",
        action="append",
        default=[],
        metavar="REGEX",
        help="also count kernels with such names as communication; may be repeated",
    )
    parser.add_argument(
        "--max-bytes",
        type=_quantity(_BYTES, "500M or 16G"),
        default=DEFAULT_MAX_BYTES,
        metavar="SIZE",
        help=f"the most that a gzipped file may unpack to (default: {DEFAULT_MAX_BYTES >> 30}G)",
    )


@contextlib.contextmanager
def tuned_for_analysis() -> Iterator[None]:
    """Turns off what would only slow a command down.

    Analysis makes many objects but no cycles to collect, and has no use for the threads that BLAS
    starts when NumPy is imported.
    """
    if "numpy" not in sys.modules:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def load(args: argparse.Namespace) -> "Trace":
    """The run that the arguments of `configure` ask for."""
    trace = read(args, args.traces)
    if args.start is not None or args.end is not None:
        trace = trace.crop(args.start, args.end)
    return trace.what_if(dict(args.what_if)) if args.what_if else trace


def read(args: argparse.Namespace, paths: Sequence[str]) -> "Trace":
    from millstream.tracing.trace import load_trace

    with warnings.catch_warnings(record=True, action="always") as problems:
        trace = load_trace(*paths, communication=args.communication, max_bytes=int(args.max_bytes))
    for problem in problems or ():
        print(f"millstream: warning: {printable(str(problem.message))}", file=sys.stderr)
    return trace if args.step is None else trace.with_steps(args.step)


def check_output(output: str, inputs: Sequence[str]) -> None:
    """Fails now, rather than after the reading, if the output can't or mustn't be written."""
    from millstream.tracing.formats.save import check_destination

    check_destination(output)
    if os.path.exists(output) and any(os.path.samefile(output, each) for each in inputs):
        raise UsageError(f"{output}: is one of the traces being read; choose another with -o")


def as_json(report: object) -> str:
    """Indented, and in ASCII. For many steps, `json.dumps` would take longer than the analysis."""
    import msgspec

    text = msgspec.json.format(msgspec.json.encode(report)).decode()
    if text.isascii():
        return text
    return re.sub(r"[^\0-~]+", lambda others: json.dumps(others[0])[1:-1], text)
