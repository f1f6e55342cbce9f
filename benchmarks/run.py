"""Runs the benchmarks and prints Markdown tables: `run.py [SUITE...]`.

A suite is a module `bench_NAME.py` here, with an async generator `rows()` of `harness.Row`. Each
runs under trio, in a process of its own.
"""

import importlib
import subprocess
import sys
from pathlib import Path

import trio

SUITES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*"))


async def run_suite(name):
    print(f"\n### {name}\n\n| work | figure | target | times |\n|---|---|---|---|", flush=True)
    async for row in importlib.import_module(f"bench_{name}").rows():
        target = f"{row.target} **missed**" if row.missed else row.target
        print(f"| {row.work} | {row.figure:.3g} {row.unit} | {target} | {row.detail} |", flush=True)


def main(names):
    if unknown := set(names) - set(SUITES):
        sys.exit(f"No suite named {', '.join(sorted(unknown))}. There are: {', '.join(SUITES)}.")
    if len(names) == 1:
        return trio.run(run_suite, names[0])
    return max(subprocess.call([sys.executable, __file__, name]) for name in names or SUITES)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
