"""The options of the commands that read traces."""

import argparse
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from millstream.tracing.formats.source import DEFAULT_MAX_BYTES
from millstream.tracing.text import printable

if TYPE_CHECKING:
    from millstream.tracing.traces import Trace

_MICROSECONDS = {"ns": 1e-3, "us": 1, "µs": 1, "ms": 1e3, "s": 1e6}
_BYTES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def _quantity(units: Mapping[str, float], example: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        match = re.fullmatch(r"(\d{1,20}\.?\d*|\.\d+) ?(\D*?)(i?b)?", text.lower())
        if not match or match[2] not in units:
            raise argparse.ArgumentTypeError(f"expected something like {example}, not {text!r}")
        return float(match[1]) * units[match[2]]

    return parse


def configure(parser: argparse.ArgumentParser) -> None:
    time = _quantity(_MICROSECONDS, "250us, 40ms or 1.5s")
    parser.add_argument(
        "traces",
        nargs="+",
        metavar="TRACE",
        help="a trace of millstream, PyTorch, MindSpore, JAX or Chrome; give each rank's file",
    )
    parser.add_argument(
        "--start", type=time, metavar="TIME", help="leave out what comes before, as in 40ms"
    )
    parser.add_argument("--end", type=time, metavar="TIME", help="leave out what comes after")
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


def load(args: argparse.Namespace) -> "Trace":
    from millstream.tracing.traces import load_trace

    with warnings.catch_warnings(record=True, action="always") as problems:
        trace = load_trace(
            *args.traces, communication=args.communication, max_bytes=int(args.max_bytes)
        )
    for problem in problems or ():
        print(f"millstream: warning: {printable(str(problem.message))}", file=sys.stderr)
    if args.start is None and args.end is None:
        return trace
    return trace.crop(args.start, args.end)
