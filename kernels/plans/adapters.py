"""What stands between a launch's memory and a plan that wants it in another form."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs
import numpy as np

from millstream.base.errors import DTypeError, ShapeError, UsageError
from millstream.kernels.values import is_array
from millstream.memory.allocator import Allocator, Array
from millstream.streams import locals as worker_locals
from millstream.streams.copies.transfers import snapshot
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
    may_return: bool  # Whether what it returns can only be meant for its outputs.
    per_worker: Callable[[], AbstractContextManager[Any]] | None
    engine: Engine

    def __call__(self, *arrays: object, out: object) -> Any:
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
        if self.guarded and outs and result is not None:
            if self.may_return and (not several or isinstance(result, tuple | list)):
                self._store(result if several else (result,), outs)
            elif isinstance(result, np.ndarray) and result.size and not _is_part(result, outs):
                raise UsageError(
                    f"Kernel {self.name!r} accumulates, is bounded or has several outputs, so it "
                    "must write into `out`, but it returned another array."
                )
        return result

    def _store(self, results: Any, outs: list[Any]) -> None:
        """Copy in what was returned instead of being written. A status or a count is let be."""
        if len(results) != len(outs):
            if any(isinstance(each, np.ndarray) and not _is_part(each, outs) for each in results):
                raise UsageError(
                    f"Kernel {self.name!r} returned {len(results)} values, "
                    f"but its infer= promised {len(outs)}."
                )
            return
        pairs = [pair for pair in zip(results, outs, strict=True) if _is_result(*pair)]
        # All are copied first, since one may be a view of an operand that another overwrites.
        for values, out in [(self._fitted(*pair), pair[1]) for pair in pairs]:
            out[...] = values

    def _fitted(self, result: Any, out: Any) -> Any:
        values = snapshot(result)
        if values.shape != out.shape and not values.size == out.size == 1:
            raise ShapeError(
                f"Kernel {self.name!r} returned shape {values.shape}, "
                f"but its infer= promised {out.shape}."
            )
        whole = values.dtype.kind in "iu" and out.dtype.kind in "iu"
        if not (np.can_cast(values.dtype, out.dtype, "same_kind") or whole):
            raise DTypeError(
                f"Kernel {self.name!r} returned {values.dtype}, "
                f"but its infer= promised {out.dtype}."
            )
        return values.reshape(out.shape)


def _is_part(array: object, outs: Sequence[object]) -> bool:
    return any(np.may_share_memory(array, each) for each in outs)


def _is_result(returned: Any, out: Any) -> bool:
    if np.isscalar(returned):
        return bool(out.size == 1)
    if isinstance(returned, np.ndarray):
        return bool(returned.size) and not _is_part(returned, [out])
    if isinstance(returned, tuple | list):
        return not any(isinstance(each, np.ndarray) and _is_part(each, [out]) for each in returned)
    return is_array(returned)


def _view(operand: object, *, writable: bool) -> Any:
    """An array object of the call's own, whose shape and flags it can't change for others."""
    if not isinstance(operand, np.ndarray):
        return operand
    view = operand.view()
    if not writable:
        view.flags.writeable = False
    return view
