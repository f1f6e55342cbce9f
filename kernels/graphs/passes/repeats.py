"""Drop the steps that compute again what an earlier one has."""

from collections import Counter
from collections.abc import Hashable

from millstream.kernels.graphs.ambient import add_settings
from millstream.kernels.graphs.program import Base, GraphStep, KernelStep, Program, View, listed
from millstream.kernels.signature import attributes_key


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
    return fills and not (step.effects or step.written or step.adds)


def _key(step: KernelStep, versions: Counter[Base]) -> Hashable:
    key = attributes_key(step.attributes)
    for each in step.operands:
        if type(each) is View:
            key.items += each, versions[each.base]
        else:
            key.add(each)
    add_settings(key, step.settings)
    layouts = tuple(out.layout for out in step.outs)
    return step if key.unknown else (step.kernel, step.stream, layouts, *key.items)
