"""Train a small language model on several ranks, and write the run's trace."""

import argparse
import contextlib
import json
import sys
import textwrap
import time
from pathlib import Path

from millstream.base.errors import UsageError
from millstream.tracing.text import printable

# Of each rank. That is about a dozen steps, which tell as much as all of them and fit on a screen.
_TRACED_TASKS = 180
_BAR = 30


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("text", nargs="?", type=Path, metavar="TEXT", help="a text file (default: Python's docs)")
    add("--ranks", type=_positive, metavar="N", help="default: 2, or as many as were launched")
    add("--steps", type=_positive, default=800, metavar="N", help="default: %(default)s")
    add("--trace", metavar="FILE", help=".json, .json.gz or .html (default: JSON and a page here)")
    add("--json", action="store_true", help="print the results as JSON")


def _positive(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> int:
    import trio

    import millstream as ms
    from millstream.demo.corpus import Corpus, default_text, read_text
    from millstream.demo.training import TOTAL_BATCH, TrainingResult, train
    from millstream.tracing.launcher import launch

    transport = job.transport if (job := launch()) else None
    launched = transport is not None
    ranks_here = 1 if launched else args.ranks or 2
    if args.ranks and args.ranks > TOTAL_BATCH:
        raise UsageError(f"--ranks can be at most {TOTAL_BATCH}, the size of a batch.")
    paths = _trace_paths(args.trace, launched)
    corpus = Corpus.of(default_text() if args.text is None else read_text(args.text))

    def report(done: int, loss: float) -> None:
        _progress(done, loss, args.steps)
        if done == args.steps:
            tracing.close()  # The trace is of the training, not of the sampling that follows.

    async def worker(comm: ms.Communicator) -> TrainingResult:
        return await train(comm, corpus, args.steps, report)

    async def main() -> dict[int, TrainingResult]:
        # The ranks share the cores, so threads of BLAS's own would only get in their way.
        if transport:
            return await ms.run_ranks(worker, size=args.ranks, transport=transport, blas_threads=1)
        return await ms.run_ranks(worker, size=ranks_here, blas_threads=1)

    start = time.perf_counter()
    with contextlib.ExitStack() as tracing:
        trace = tracing.enter_context(ms.trace(last=_TRACED_TASKS * ranks_here))
        outcome = trio.run(main).get(0)
    seconds = time.perf_counter() - start
    written = [str(file) for path in paths for file in trace.save(path)]
    if outcome is None:
        return 0

    if args.json:
        losses = {"first_loss": outcome.first_loss, "last_loss": outcome.last_loss}
        rest = {"unigram_entropy": corpus.unigram_entropy, "seconds": seconds}
        print(json.dumps({**losses, **rest, "sample": outcome.sample, "traces": written}))
        return 0
    print(
        f"In {seconds:.1f} s the loss went from {outcome.first_loss:.2f} to "
        f"{outcome.last_loss:.2f} nats per character. Counting characters alone gives "
        f"{corpus.unigram_entropy:.2f}.\n\nThe model writes:\n"
    )
    for line in textwrap.wrap(" ".join(outcome.sample.split()), 76):
        print(f"  {printable(line)}")
    print()
    for file in written:
        print(f"{'Open the timeline' if file.endswith('.html') else 'Trace'}: {printable(file)}")
    return 0


def _trace_paths(given: str | None, launched: bool) -> list[str]:
    from millstream.tracing.formats.rank_files import own_name
    from millstream.tracing.formats.save import check_destination

    stem = "millstream-demo.rank{rank}" if launched else "millstream-demo"
    names = [f"{stem}.json", f"{stem}.html"] if given is None else [given]
    paths = [own_name(name) for name in names]
    for path in paths:
        check_destination(path)  # Now, rather than after the training.
    return paths


def _progress(done: int, loss: float, steps: int) -> None:
    filled = _BAR * done // steps
    line = f"[{'#' * filled:.<{_BAR}}] step {done}/{steps}  loss {loss:.3f}"
    if sys.stderr.isatty():
        print(f"\r{line}", end="\n" if done == steps else "", file=sys.stderr, flush=True)
    elif done == steps or done % 100 == 0:
        print(line, file=sys.stderr)
