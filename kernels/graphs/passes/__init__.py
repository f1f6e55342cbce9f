"""The passes, in order. Each rewrites a program in place, and says what it did."""

from collections.abc import Callable, Collection

from millstream.base.errors import UsageError
from millstream.kernels.graphs.passes import (
    arena,
    branches,
    buckets,
    cleans,
    constants,
    dead,
    fusion,
    in_place,
    repeats,
    segments,
    solo,
)
from millstream.kernels.graphs.program import Program

Pass = Callable[[Program], str]

_PIPELINE: list[tuple[str, Pass, bool]] = [  # With whether it may be skipped.
    ("dead", dead.drop, True),
    ("repeats", repeats.drop, True),
    ("select", cleans.insert, False),
    ("cleans", cleans.merge, True),
    ("constants", constants.fold, True),
    ("solo", solo.simplify, True),
    ("buckets", buckets.fill, True),
    ("in_place", in_place.overwrite, True),
    ("fusion", fusion.fuse, True),
    ("branches", branches.assign, True),
    ("waits", segments.cut, False),
    ("arena", arena.plan, True),
]

OPTIONAL = tuple(name for name, _, optional in _PIPELINE if optional)


def check_names(names: Collection[str]) -> frozenset[str]:
    chosen = frozenset([names] if isinstance(names, str) else names)
    if unknown := chosen.difference(OPTIONAL):
        raise UsageError(
            f"skip= can't take {', '.join(sorted(map(repr, unknown)))}. "
            f"The passes that can be skipped are {', '.join(OPTIONAL)}."
        )
    return chosen


def optimise(program: Program, skip: Collection[str]) -> dict[str, str]:
    """Returns each pass's report."""
    return {name: "skipped" if name in skip else run(program) for name, run, _ in _PIPELINE}
