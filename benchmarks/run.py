"""Runs the benchmarks and prints Markdown tables: `run.py [SUITE...]`.

A suite is a module `bench_NAME.py` here, with an async generator `rows()` of `harness.Row`. Each
runs under trio, in a process of its own. `free_threaded` runs without the GIL, in a build that
`make bench` installs.
"""

import importlib
import subprocess
import sys
from pathlib import Path

import trio

HERE = Path(__file__).parent
BUILD = HERE.parent.absolute() / "build"
SUITES = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*"))


async def run_suite(name):
    print(f"\n### {name}\n\n| work | figure | target | times |\n|---|---|---|---|", flush=True)
    async for row in importlib.import_module(f"bench_{name}").rows():
        target = f"{row.target} **missed**" if row.missed else row.target
        print(f"| {row.work} | {row.figure:.3g} {row.unit} | {target} | {row.detail} |", flush=True)


def start_suite(name):
    python = sys.executable
    if name == "free_threaded":
        python = BUILD / "free-threaded/bin/python"
        if not python.exists():
            print(f"\nSkipped {name}, which needs micromamba and `make free-threaded`.")
            return 0
    return subprocess.call([python, __file__, "--here", name])


def main(names):
    if names[:1] == ["--here"]:
        return trio.run(run_suite, names[1])
    if unknown := set(names) - set(SUITES):
        sys.exit(f"No suite named {', '.join(sorted(unknown))}. There are: {', '.join(SUITES)}.")
    return max(start_suite(name) for name in names or SUITES)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
