"""Say how busy each stream in a trace was, and what it waited for."""

import argparse
import json

from millstream.cli import loading


def configure(parser: argparse.ArgumentParser) -> None:
    loading.configure(parser)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> int:
    summary = loading.load(args).summary()
    print(json.dumps(summary.to_dict(), indent=2) if args.json else summary)
    return 0
