"""Drop the steps that compute again what an earlier one has."""

from millstream.kernels.graphs.core import renamed, without_repeats
from millstream.kernels.graphs.program import Program, listed


def drop(program: Program) -> str:
    program.steps, dropped, names = without_repeats(program.steps, program.returned)
    program.results = renamed(program.results, names)
    return f"reused the results of {listed(dropped)}" if dropped else "nothing is computed twice"
