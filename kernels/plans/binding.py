"""The first three steps of a launch, which a cached plan skips: select, infer and plan."""

import warnings
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from millstream.base.errors import DTypeError, ShapeError, UsageError
from millstream.base.options import at_least
from millstream.base.sites import caller, locate
from millstream.kernels.axis_order import arranged
from millstream.kernels.definition import Definition
from millstream.kernels.launch.core import Binding
from millstream.kernels.loops import tiles
from millstream.kernels.plans.adapters import Staging
from millstream.kernels.plans.cache import Plan, PlanCache, release_plan
from millstream.kernels.plans.context import KernelContext
from millstream.kernels.plans.family import Family
from millstream.kernels.selection import HOST, Choice, choices
from millstream.kernels.signature import (
    Form,
    Signature,
    attributes_key,
    keep_attributes,
    spec_of,
)
from millstream.kernels.values import Key
from millstream.memory.layout import Layout, layout_like, layout_of
from millstream.memory.spec import Spec
from millstream.memory.views import broadcasts
from millstream.streams.engine.core import running
from millstream.streams.engine.helpers import most_threads
from millstream.streams.engine.work import Kind


def obtain(
    kernel: Definition,
    context: KernelContext,
    signature: Signature,
    options: Key,
    plans: PlanCache | None,
) -> Binding:
    """The binding, from the cache if it is there. `options` is the key of the attributes."""
    inferred = None
    if signature.values and kernel.infer is not None:
        # A plan is made for the shapes that the values give, and never for the values.
        inferred = _infer(kernel, signature.operands, signature)
    is_cached = kernel.caches_plans or not (plans is None or plans is context.plans)
    plans = context.plans if plans is None else plans
    binding = plans.find(signature.key(kernel.token, options, inferred) if is_cached else None)
    if binding is None:
        signature = attrs.evolve(signature, attributes=keep_attributes(signature.attributes))
        options = attributes_key(signature.attributes)  # So that it shares the kept arrays' bytes.
        key = signature.key(kernel.token, options, inferred) if is_cached else None
        binding = _bind(kernel, context, signature)
        # A kernel may be a model's method or closure, so its plans go when it does.
        owners = [] if kernel.pure else [kernel]
        plans.keep(key, binding, [*owners, *options.identified], options.nbytes)
        # Its attributes may tie a plan to some objects, or to its lengths.
        is_tied = options.identified or np.size(signature.attributes.get("shape", ()))
        if kernel.pure and plans is context.plans and not is_tied:
            plans.found_family(binding)
    return binding


def _bind(kernel: Definition, context: KernelContext, signature: Signature) -> Binding:
    kernel.check_call(len(signature.operands), signature.attributes)
    kinds = dict.fromkeys([*context.kernel_kinds, HOST])
    offered = choices(kernel.implementations, list(kinds), signature, context.allocator)
    for choice in offered:
        results, several = _infer(kernel, choice.operands, signature)
        if not all(map(choice.takes, results)):
            continue
        if signature.outs is None and not kernel.bounded:
            results = arranged(kernel, signature.operands, signature.attributes, results)
        targets = _targets(kernel, results, signature, choice)
        options = dict(signature.attributes)
        if targets and choice.implementation.device == HOST:  # Others may return their result.
            kernel.check_takes_out()
        if targets:
            specs = tuple(layout.spec for layout, _ in targets)
            options["out"] = specs if several else specs[0]
        plan = choice.implementation.plan(*map(spec_of, choice.operands), **options)
        if plan is NotImplemented:
            continue
        if not isinstance(plan, Plan):
            raise UsageError(f"The plan step of {kernel.name!r} must return an ms.Plan: {plan!r}.")
        try:
            binding = _assemble(kernel, context, signature, choice, plan, results, targets, several)
        except BaseException:
            if plan.release is not None:
                release_plan(plan.release)
            raise
        if plan.release is not None:
            context.plans.release_with(binding, plan.release)
        if len(offered) > 1:  # Other lengths may suit another implementation.
            binding.family = None
        return binding
    given = ", ".join(_describe(form) for form in signature.operands)
    kind = context.engine.origin.kind
    supported = "".join(f"\n  {each}" for each in kernel.implementations) or " nothing yet."
    raise DTypeError(
        f"Kernel {kernel.name!r} has no implementation for ({given}) on {kind!r}, even "
        f"with casts that lose nothing. Convert the operands with astype(). It supports:{supported}"
    )


def _describe(form: Form) -> str:
    return str(form.dtype) if isinstance(form, Layout) else form.__name__


def _infer(
    kernel: Definition, operands: Sequence[Form], signature: Signature
) -> tuple[tuple[Layout, ...], bool]:
    """The outputs' layouts, and whether they come as a tuple."""
    if kernel.infer is None:
        return (), False
    given = [signature.values.get(place, spec_of(form)) for place, form in enumerate(operands)]
    try:
        found = kernel.infer(*given, **signature.attributes)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next:
            raise
        raise DTypeError(
            f"infer= of {kernel.name!r} must take the same attributes and operands: {error}."
        ) from None
    several = isinstance(found, tuple | list)
    specs = found if several else () if found is None else (found,)
    if not all(isinstance(spec, Spec) for spec in specs):
        raise UsageError(
            f"infer= of {kernel.name!r} must return an ms.Spec or a tuple of them, not {found!r}."
        )
    return tuple(layout_of(spec.shape, spec.dtype) for spec in specs), several and bool(specs)


def check_out(kernel: Definition, result: Layout | Spec, out: Layout) -> None:
    """Raise unless `out` can take this result."""
    spreads = kernel.elementwise and broadcasts(result.shape, out.shape)
    if result.shape != out.shape and not spreads:
        raise ShapeError(
            f"{kernel.name!r} gives shape {result.shape}, but its output buffer has {out.shape}."
        )
    if not np.can_cast(result.dtype, out.dtype, kernel.casting):
        raise DTypeError(
            f"{kernel.name!r} gives {result.dtype}, but its output buffer is {out.dtype}. "
            "Use a buffer of that dtype, or convert the result with astype()."
        )


def _targets(
    kernel: Definition, results: tuple[Layout, ...], signature: Signature, choice: Choice
) -> list[tuple[Layout, bool]]:
    """The layout that the plan writes each result in, and whether that is scratch."""
    if signature.outs is None:
        return [
            (each, False) if choice.takes(each) else (layout_of(each.shape, each.dtype), True)
            for each in results
        ]
    if len(signature.outs) != len(results):
        raise ShapeError(
            f"{kernel.name!r} has {len(results)} outputs, but was given {len(signature.outs)}."
        )
    targets = []
    for result, out in zip(results, signature.outs, strict=True):
        check_out(kernel, result, out)
        if signature.adds and not np.can_cast(out.dtype, result.dtype, "safe"):
            raise DTypeError(
                f"{kernel.name!r} sums in {result.dtype}, which would narrow what add_to= holds "
                f"in {out.dtype}. Convert the operands with astype()."
            )
        dtype = out.dtype if kernel.casts_out else result.dtype
        if not (signature.aliased or dtype != out.dtype) and choice.takes(out):
            targets.append((out, False))
        else:
            like = layout_like(out, dtype)
            targets.append((like if choice.takes(like) else layout_of(out.shape, dtype), True))
    return targets


def _assemble(
    kernel: Definition,
    context: KernelContext,
    signature: Signature,
    choice: Choice,
    plan: Plan,
    results: tuple[Layout, ...],
    targets: list[tuple[Layout, bool]],
    several: bool,
) -> Binding:
    outputs = signature.outs or results
    scratch: list[Layout] = []

    def spare(layout: Any) -> int:
        scratch.append(layout)
        return len(scratch) - 1

    pairs = enumerate(zip(signature.operands, choice.operands, strict=True))
    staged_operands = {place: spare(new) for place, (old, new) in pairs if old is not new}
    staged_outputs = {place: spare(new) for place, (new, staged) in enumerate(targets) if staged}
    workspace = None if plan.workspace is None else spare(_workspace_layout(plan.workspace))
    cleans = [
        len(outputs) + staged_outputs[place] if place in staged_outputs else place
        for place in range(len(outputs))
        if kernel.accumulates_into(place) and not signature.adds
    ]
    if workspace is not None and plan.clean_workspace:
        cleans.append(len(outputs) + workspace)

    on_host = choice.implementation.device == HOST or context.allocator.on_host
    backed_off = choice.implementation.device not in context.kernel_kinds
    if backed_off and kernel.name not in context.backed_off:
        context.backed_off.add(kernel.name)
        kind = context.engine.origin.kind
        message = f"{kind!r} has no {kernel.name!r} for these operands, so the CPU runs it."
        task = running.get()  # Which is this launch, if it is planned late.
        site = task.site if task is not None and task.kind is Kind.KERNEL else None
        warnings.warn_explicit(message, RuntimeWarning, *locate(site or caller()))
    is_first = choice.implementation is kernel.implementations[0]
    # The program may have added an implementation to a built-in op.
    guarded = on_host and not (is_first if kernel.pure else kernel.inline)
    call = plan.run
    if not (on_host or kernel.inline):
        needs_out = bool(kernel.accumulates or kernel.bounded)
        changes = range(len(signature.operands)) if kernel.pure else signature.written
        call = context.allocator.guard(kernel.name, call, needs_out, changes)
    if scratch or backed_off or guarded or kernel.per_worker or not outputs:
        call = Staging(
            kernel.name,
            call,
            context.allocator,
            arity=len(signature.operands),
            written=signature.written,
            staged_operands=staged_operands,
            staged_outputs=staged_outputs,
            adds=signature.adds,
            workspace=workspace,
            backed_off=backed_off,
            guarded=guarded,
            may_return=guarded and not (kernel.bounded or kernel.accumulates),
            per_worker=kernel.per_worker,
            engine=context.engine,
        )
    layouts = [form for form in (*signature.operands, *outputs) if isinstance(form, Layout)]
    alone = not (kernel.gates or kernel.per_worker or backed_off)
    has_scalars = not all(isinstance(form, Layout) for form in signature.operands)
    unstaged = alone and context.allocator.on_host and not (staged_operands or staged_outputs)
    fills = len(outputs) == 1 and not (several or cleans or signature.adds or signature.written)
    fits = fills and all(broadcasts(each.shape, outputs[0].shape) for each in layouts)
    is_divisible = plan.divisible and unstaged and fits and workspace is None
    recipe = family = None
    is_own = unstaged and is_first and not guarded
    if is_own and len(outputs) == 1 and outputs[0].dtype == results[0].dtype:
        if kernel.recipe is not None and kernel.inline:
            recipe = kernel.recipe(*signature.operands, out=outputs[0], **signature.attributes)
        if kernel.shape is not None and (kernel.plain or kernel.bounded):
            contiguous = choice.implementation.contiguous
            family = Family(kernel, signature, outputs[0].dtype, contiguous=contiguous)
    return Binding(
        kernel.name,
        call,
        layouts,
        outputs,
        tuple(scratch),
        tuple(cleans),
        several,
        built_in=kernel.inline,
        alone=alone,
        backed_off=backed_off,
        on_host=on_host,
        gates=kernel.gates,
        check=plan.check if has_scalars else None,
        recipe=recipe,
        family=family,
        by_block=plan.run if is_divisible else None,
        threads=most_threads(context.engine.executor) if is_divisible else 1,
        weight=tiles.weight(kernel.name),
    )


def _workspace_layout(workspace: int | Spec) -> Layout:
    if isinstance(workspace, Spec):
        return layout_of(workspace.shape, workspace.dtype)
    return layout_of((at_least(0, "A plan's workspace", workspace),), np.dtype("uint8"))
