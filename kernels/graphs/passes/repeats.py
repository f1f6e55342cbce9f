"""Drop the steps that compute again what an earlier one has."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np

from millstream.kernels.graphs.program import Base, GraphStep, KernelStep, Program, View, listed
from millstream.kernels.signature import SCALARS, attributes_key, freeze


def drop(program: Program) -> str:
    writers, returned = program.writers(), program.returned
    versions: Counter[Base] = Counter()
    earlier: dict[Hashable, GraphStep] = {}
    renamed: dict[Base, Base] = {}
    kept: list[GraphStep] = []
    dropped: list[GraphStep] = []

    def rename(view: View) -> View:
        return view._replace(base=renamed[view.base]) if view.base in renamed else view

    for step in program.steps:
        step.rewrite(rename)
        settled = all(out.base.kind == "temporary" and writers[out.base] == 1 for out in step.outs)
        if isinstance(step, KernelStep) and settled and _is_pure(step):
            first = earlier.setdefault(_key(step, versions), step)
            pairs = [(out.base, same.base) for out, same in zip(step.outs, first.outs, strict=True)]
            # Two results must stay two buffers, since the caller may change one.
            if first is not step and not any(returned.issuperset(pair) for pair in pairs):
                renamed.update(pairs)
                returned.update(same for base, same in pairs if base in returned)
                dropped.append(step)
                continue
        for view in step.writes:
            versions.update([view.base, *view.base.aliases])
        kept.append(step)
    program.steps = kept
    program.results = [rename(view) for view in program.results]
    return f"reused the results of {listed(dropped)}" if dropped else "nothing is computed twice"


def _is_pure(step: KernelStep) -> bool:
    fills = all(out == out.base.root for out in step.outs)
    plain = all(map(_is_data, step.attributes.values()))
    return fills and plain and not (step.effects or step.written or step.adds)


def _is_data(value: Any) -> bool:
    """Unlike, say, a random generator, which gives something else each time."""
    if isinstance(value, tuple | list):
        return all(map(_is_data, value))
    known = str | bytes | slice | type | np.dtype | type(...)
    return type(value) in SCALARS or isinstance(value, known)


def _key(step: KernelStep, versions: Counter[Base]) -> Hashable:
    operands = [
        (each, versions[each.base]) if type(each) is View else freeze(each)
        for each in step.operands
    ]
    layouts = tuple(out.layout for out in step.outs)
    return step.kernel, step.stream, attributes_key(step.attributes), layouts, *operands
