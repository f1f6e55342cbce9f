"""What stands between a launch's memory and a plan that wants it in another form."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import attrs
import numpy as np

from millstream.base.errors import UsageError
from millstream.memory.allocator import Allocator, Array
from millstream.streams import locals as worker_locals
from millstream.streams.engine.engine import Engine


@attrs.frozen
class Staging:
    """Calls a plan's `run`, with casts and copies through the launch's scratch around it."""

    name: str
    run: Callable[..., Any]
    allocator: Allocator
    arity: int
    written: tuple[int, ...]
    # Positions among the operands, or among the outputs, and the scratch that stands in for each.
    staged_operands: dict[int, int]
    staged_outputs: dict[int, int]
    adds: bool
    workspace: int | None
    backed_off: bool
    guarded: bool  # Whether it is a user's function of NumPy arrays, whose slips can be caught.
    per_worker: Callable[[], AbstractContextManager[Any]] | None
    engine: Engine

    def __call__(self, *arrays: Any, out: Any) -> Any:
        copy = self.allocator.copy
        operands, scratch = list(arrays[: self.arity]), arrays[self.arity :]
        outs = [] if out is None else list(out) if isinstance(out, tuple) else [out]
        copies_back = []
        for position, spare in self.staged_operands.items():
            copy(scratch[spare], operands[position])
            if position in self.written:
                copies_back.append((operands[position], scratch[spare]))
            operands[position] = scratch[spare]
        for position, spare in self.staged_outputs.items():
            if self.adds:
                copy(scratch[spare], outs[position])
            copies_back.append((outs[position], scratch[spare]))
            outs[position] = scratch[spare]
        extras = [] if self.workspace is None else [scratch[self.workspace]]

        step = self._on_host if self.backed_off else self._run
        result = step(operands, outs, extras, isinstance(out, tuple))
        for target, source in copies_back:
            copy(target, source)
        return result

    def _on_host(
        self, operands: list[Any], outs: list[Array], extras: list[Array], several: bool
    ) -> Any:
        def fetch(arrays: list[Any]) -> list[Any]:
            to_host = self.allocator.to_host
            return [each if each is None or np.isscalar(each) else to_host(each) for each in arrays]

        host_operands, host_outs = fetch(operands), fetch(outs)
        result = self._run(host_operands, host_outs, fetch(extras), several)
        for position in self.written:
            self.allocator.from_host(operands[position], host_operands[position])
        for target, values in zip(outs, host_outs, strict=True):
            self.allocator.from_host(target, values)
        return result

    def _run(self, operands: list[Any], outs: list[Any], extras: list[Any], several: bool) -> Any:
        options = {}
        if self.guarded:
            operands = [
                _view(each, writable=position in self.written)
                for position, each in enumerate(operands)
            ]
            outs = [_view(each, writable=True) for each in outs]
        if outs:
            options["out"] = tuple(outs) if several else outs[0]
        if extras:
            options["workspace"] = extras[0]
        state = self.per_worker and worker_locals.get(self.engine, self.per_worker)
        if state is not None:
            options["state"] = state
        result = self.run(*operands, **options)
        if self.guarded and outs and isinstance(result, np.ndarray) and result.size:
            self._check_was_written(result, outs)
        return result

    def _check_was_written(self, result: Any, outs: list[Any]) -> None:
        if not any(np.may_share_memory(result, each) for each in outs):
            raise UsageError(
                f"Kernel {self.name!r} has infer=, so it must write into `out`, but it returned "
                "another array. Use `out[...] = result`, or leave infer= out."
            )


def _view(operand: Any, *, writable: bool) -> Any:
    """An array object of the call's own, whose shape and flags it can't change for others."""
    if not isinstance(operand, np.ndarray):
        return operand
    view = operand.view()
    if not writable:
        view.flags.writeable = False
    return view
