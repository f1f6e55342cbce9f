"""`explore` and `replay`."""

import functools
import os
import tempfile
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from typing import Literal, TypeVar

import attrs

from millstream.base.errors import MillstreamError, UsageError
from millstream.base.options import at_least
from millstream.scheduler.backends.simulator.world import Fault
from millstream.streams.engine.failure import summary
from millstream.testing.errors import ReplayDiverged, ScheduleFailure
from millstream.testing.loops.protocol import LoopName
from millstream.testing.report.story import Story
from millstream.testing.run.audit import LOST
from millstream.testing.run.stage import (
    Ordering,
    Program,
    check_loop,
    check_program,
    leaves,
    off_loop,
)
from millstream.testing.search.digest import digest
from millstream.testing.search.policies import Policy
from millstream.testing.search.runs import STRATEGIES, Search
from millstream.testing.search.schedules import MAX_STEPS, Schedule, Seeded
from millstream.testing.search.shrink import Shrinker, symptom
from millstream.testing.search.trial import Trial
from millstream.tracing.trace import Trace, recording

T = TypeVar("T")

_FAULTS: dict[Fault, str] = {
    "fail": "a task on a stream",
    "cancel": "a task on a stream. For an async task, await ms.testing.cancellable(coroutine)",
    "memory": "a buffer's allocation",
    "die": "a process queue's worker",
    "disconnect": "a connection under asyncio",
}
"""What each kind strikes."""
_LONGEST_STRING = 100
_MOST_TRACED = 100_000


@attrs.frozen
class Exploration:
    """What `explore` returns when no run failed."""

    runs: int
    distinct: int
    """How many of the runs took different steps."""
    exhausted: bool
    """Whether the strategy has no schedule left: for "exhaustive", that every order was covered."""

    def __str__(self) -> str:
        coverage = "That is all of them." if self.exhausted else "There may be others."
        return f"Runs that passed: {self.runs:,}. Distinct orders: {self.distinct:,}. {coverage}"


def explore(
    program: Program,
    *,
    runs: int = 200,
    seed: int = 0,
    ordering: Ordering | None = None,
    strategy: Literal["mixed", "random", "pct", "exhaustive"] | Policy = "mixed",
    faults: bool | Collection[Fault] = False,
    max_steps: int = MAX_STEPS,
    trace_dir: str | os.PathLike[str] | None = None,
    loop: LoopName = "trio",
    jitter: bool = False,
    isolated_ranks: bool = False,
) -> Exploration:
    """Run an async function under many schedules, and raise `ScheduleFailure` if any fails.

    A run fails if the program raises, can go no further, loses a failure or leaves a task behind.

    Args:
        ordering: Overrides that of every device.
        strategy: "mixed" takes "random" and "pct" in turns, and gives pauses random lengths.
            "exhaustive" lists every order that can differ, until `runs` is reached.
        faults: True, or some of "fail", "cancel", "memory", "die" and "disconnect". Most runs then
            get one such fault. The program may pass it on, but must not hang or go wrong in any
            other way. A kind that is named must find something to strike.
        max_steps: A run that is longer counts as stuck.
        trace_dir: Where a failure's trace goes. By default, among the system's temporary files.
        loop: The event loop that the program is written for: "trio" or "asyncio".
        jitter: Let every sleep of more than zero overrun, as a `pause()` may.
        isolated_ranks: For "exhaustive", a promise that ranks share nothing but their collectives.
    """
    __tracebackhide__ = True
    check_program(program)
    if not isinstance(seed, int):
        raise UsageError(f"seed must be an int, not {seed!r}.")
    if ordering not in (None, "auto", "explicit"):
        raise UsageError(f"ordering must be 'auto', 'explicit' or None, not {ordering!r}.")
    if strategy not in STRATEGIES and not isinstance(strategy, Policy):
        raise UsageError(f"strategy must be a Policy or one of {STRATEGIES}, not {strategy!r}.")
    for name, flag in (("jitter", jitter), ("isolated_ranks", isolated_ranks)):
        if not isinstance(flag, bool):
            raise UsageError(f"{name} must be True or False, not {flag!r}.")
    max_steps = at_least(1, "max_steps", max_steps)
    base = Schedule(ordering=ordering, max_steps=max_steps, loop=check_loop(loop), jitter=jitter)
    search = Search(base, strategy, seed, _fault_kinds(faults), isolated_ranks)
    runs = at_least(1, "runs", runs)
    outcome = off_loop(functools.partial(_explore, program, search, runs, trace_dir))
    if isinstance(outcome, ScheduleFailure):
        raise outcome
    for kind in () if faults is True else search.faults:
        if not search.chances[kind]:
            raise UsageError(
                f"The fault {kind!r} found nothing to strike in any run, so take it out of faults. "
                f"It strikes {_FAULTS[kind]}."
            )
    return outcome


def replay(program: Callable[[], Awaitable[T]], schedule: str) -> T:
    """Run a program under a `ScheduleFailure`'s schedule. Raises what it raises.

    Raises `ReplayDiverged` if it takes other steps than it did then, as it may once it is changed,
    or if it passes although it has not been changed.
    """
    __tracebackhide__ = True
    check_program(program)
    wanted = Schedule.parse(schedule)
    trial = off_loop(lambda: Trial(wanted, wanted.policy()).run(program, quiet=False))
    if trial.fingerprint != wanted.fingerprint:
        ending = "passed" if trial.error is None else f"raised {type(trial.error).__name__}"
        raise ReplayDiverged(
            f"The run diverged from schedule {schedule!r}: it took other steps, and {ending}. The "
            "program has changed, or it depends on something outside the schedule, such as random "
            "numbers, threads or an earlier run. Use explore() to test it afresh."
        ) from trial.error
    if not trial.failed and wanted.digest == digest(program):
        raise ReplayDiverged(
            f"The run passed under schedule {schedule!r}, but no change to the program's own code "
            "explains that. Either it depends on something outside the schedule, such as the order "
            "of a set, the hash seed or an earlier run, or it was mended elsewhere, as in an "
            "installed package. Use explore() to test it afresh."
        ) from trial.error
    if trial.error is not None:
        raise trial.error
    result: T = trial.result
    return result


def _fault_kinds(faults: object) -> list[Fault]:
    if isinstance(faults, bool):
        return list(_FAULTS) if faults else []
    kinds = tuple(_FAULTS)
    given = [faults] if isinstance(faults, str) else faults
    if not (isinstance(given, Collection) and all(kind in kinds for kind in given)):
        raise UsageError(f"faults must be True, False or some of {kinds}, not {faults!r}.")
    return [kind for kind in _FAULTS if kind in given]


def _explore(
    program: Program,
    search: Search,
    runs: int,
    trace_dir: str | os.PathLike[str] | None,
) -> Exploration | ScheduleFailure:
    fingerprints = set[int]()
    made = 0
    first: Schedule | None = None
    for attempt in search:
        if made == runs:
            return Exploration(made, len(fingerprints), exhausted=False)
        made += 1
        trial = Trial(
            attempt.schedule,
            attempt.policy,
            faults=bool(search.faults),
            isolated_ranks=search.isolated_ranks,
        ).run(program)
        if trial.failed:
            return _failure(program, trial, attempt.schedule, made, first, trace_dir)
        first = first or trial.taken
        search.learn(trial)
        fingerprints.add(trial.fingerprint)
    return Exploration(made, len(fingerprints), exhausted=True)


def _failure(
    program: Program,
    found: Trial,
    planned: Schedule,
    run: int,
    first: Schedule | None,
    trace_dir: str | os.PathLike[str] | None,
) -> ScheduleFailure:
    """`first` is the schedule of run 1, if that passed."""
    is_tainted = first is not None and Trial(first, first.policy()).run(program).failed
    is_repeatable = not (is_tainted or found.waited_outside)
    schedule = Shrinker(program, found).shrink() if is_repeatable else found.taken
    if isinstance(planned.choices, Seeded) and len(str(schedule)) > _LONGEST_STRING:
        schedule = attrs.evolve(found.taken, choices=planned.choices, answers=planned.answers)
    schedule = attrs.evolve(schedule, digest=digest(program))
    story = Story()
    with recording(_MOST_TRACED) as recorded:
        again = Trial(schedule, schedule.policy(), story).run(program)
    recurs = symptom(again) == symptom(found) and again.fingerprint == schedule.fingerprint
    error = again.error if recurs and not is_tainted else found.error

    lines = [f"Run {run} failed with {_headline(error)}"]
    if is_tainted:
        lines.append(
            "Run 1 passed, and its schedule now fails too. So the program depends on state that an "
            "earlier run left, such as a global or a cache, or on something else outside the "
            "schedule. Make its state anew in each run."
        )
    elif recurs:
        lines.append(str(story))
    else:
        lines.append(
            "The same schedule went another way when it was run again. The program depends on "
            "something outside it, such as random numbers, threads or an earlier run."
        )
    name = getattr(program, "__name__", "")
    name = name if name.isidentifier() else "program"
    lines.append(f'Replay it with: ms.testing.replay({name}, "{schedule}")')
    try:
        path = _save(recorded, trace_dir)
        lines.append(f"See its trace with: millstream view {path}")
    except (OSError, MillstreamError) as trouble:
        path = None
        lines.append(f"Its trace could not be saved: {trouble}")

    failure = ScheduleFailure("\n".join(lines))
    failure.schedule, failure.run, failure.trace_path = str(schedule), run, path
    failure.__cause__ = error
    return failure


def _headline(error: BaseException | None) -> str:
    first = leaves(error)[0]
    headline = summary(first).removesuffix(": ")
    if not isinstance(first, MillstreamError):  # Ours go on to give the race or the cycle.
        headline = headline.partition("\n")[0][:200]
    return f"{headline}\n{LOST}" if LOST in getattr(first, "__notes__", ()) else headline


def _save(recorded: Trace, folder: str | os.PathLike[str] | None) -> Path:
    if folder is not None:
        os.makedirs(folder, exist_ok=True)
    descriptor, name = tempfile.mkstemp(".json", "millstream-", folder)
    os.close(descriptor)
    return recorded.save(name)[0]
