"""Say what changed between two traces, by kernel, step and wait reason."""

import argparse
import glob
import os
import sys

from millstream.cli import loading
from millstream.tracing.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "before", metavar="BEFORE", help="a trace, or a quoted pattern such as 'old-*.json'"
    )
    parser.add_argument("after", metavar="AFTER", help="the trace to compare it with")
    loading.add_reading_options(parser)
    parser.add_argument("--json", action="store_true", help="print the changes as JSON")
    parser.add_argument(
        "-o", "--output", metavar="PAGE.html", help="also write the page of AFTER, with the changes"
    )


@loading.tuned_for_analysis()
def run(args: argparse.Namespace) -> int:
    sides = _files(args.before), _files(args.after)
    if args.output:
        loading.check_output(args.output, [*sides[0], *sides[1]])
    before, after = (loading.read(args, paths) for paths in sides)
    for path in after.save(args.output, before=before) if args.output else ():
        print(f"millstream: saved {printable(str(path))}", file=sys.stderr)
    diff = before.diff(after)
    print(loading.as_json(diff) if args.json else diff)
    return 0


def _files(name: str) -> list[str]:
    """The file of that name or, for a run with a file for each rank, those that match it."""
    return [name] if os.path.exists(name) else sorted(glob.glob(name)) or [name]
