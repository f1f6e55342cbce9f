"""Explores the gallery: `python examples/gallery [--runs N] [NAME...]`.

Each file here has a `buggy` program, its `mended` twin, and the `SYMPTOM` that the bug shows as.
"""

import argparse
import importlib
import textwrap
from pathlib import Path

import millstream as ms

NAMES = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py"))


def show(name, runs):
    """Returns whether the bug was found and the twin passed."""
    example = importlib.import_module(name)
    options = getattr(example, "OPTIONS", {})
    print(f"\n{name}: {example.__doc__}")
    try:
        ms.testing.explore(example.buggy, **options)
    except ms.testing.ScheduleFailure as failure:
        print(textwrap.indent(str(failure), "    "))
    else:
        print("    The bug was not found.")
        return False
    print(f"    Mended: {ms.testing.explore(example.mended, runs=runs, **options)}")
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Find each bug, and then test its mended twin.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(NAMES)}")
    parser.add_argument("--runs", type=int, default=200, help="schedules for each mended twin")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no example is named {', '.join(sorted(unknown))}")
    results = [show(name, arguments.runs) for name in arguments.names or NAMES]
    raise SystemExit(not all(results))
