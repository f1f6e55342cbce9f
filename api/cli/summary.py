"""Say where a trace's time went, by stream, step, kernel, op and line."""

import argparse

from millstream.cli import loading


def configure(parser: argparse.ArgumentParser) -> None:
    loading.configure(parser)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


@loading.tuned_for_analysis()
def run(args: argparse.Namespace) -> int:
    summary = loading.load(args).summary()
    print(loading.as_json(summary) if args.json else summary)
    return 0
