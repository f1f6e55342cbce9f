"""Turn traces into one page that opens in any browser, offline."""

import argparse
import os
import re

from millstream.cli import loading
from millstream.tracing.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    loading.configure(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="PAGE.html",
        help="where to write the page (default: in this folder, named after the first trace)",
    )


@loading.tuned_for_analysis()
def run(args: argparse.Namespace) -> int:
    stem = re.sub(
        r"(\.json|\.sqlite)?(\.gz)?$", "", os.path.basename(args.traces[0]), flags=re.IGNORECASE
    )
    output = args.output or f"{stem[:200]}.html"
    loading.check_output(output, args.traces)
    for path in loading.load(args).save(output):
        print(printable(str(path)))
    return 0
