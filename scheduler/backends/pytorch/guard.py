"""How a user's function of tensors, or module, is called as a kernel."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from millstream.base.errors import DTypeError, ShapeError, UsageError
from millstream.scheduler.backends.pytorch.arrays import dtype_of, may_overlap


class Guarded:
    """Runs without autograd, on tensor objects of the call's own, and checks the outputs.

    A function that has no `out` parameter returns its results, and they are copied into place.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., object],
        needs_out: bool,
        written: Sequence[int],
        device: torch.device,
    ) -> None:
        self._name = name
        self._run = run
        self._written = written
        self._device = device
        self._needs_out = needs_out
        self._takes_out = needs_out or _takes_out(run)

    def __call__(self, *operands: object, out: object = None, **options: object) -> Any:
        outs = () if out is None else out if isinstance(out, tuple) else (out,)
        # An op changes the shape of an `out=` that doesn't fit, even if it then fails.
        lent = tuple(map(_alias, outs))
        if outs and self._takes_out:
            options["out"] = lent if isinstance(out, tuple) else lent[0]
        if "workspace" in options:
            options["workspace"] = _alias(options["workspace"])
        versions = list(map(_version, operands))
        with torch.no_grad():
            result = self._run(*map(_alias, operands), **options)
            self._check_unchanged(operands, versions)
            if not outs:
                return None if result is None else _pack(self._tensors(result, operands), result)
            if not self._takes_out:
                self._store(self._tensors(result, outs), outs)
                return None
            for before, after in zip(outs, lent, strict=True):
                self._check_shape(after, before)
            if not self._needs_out and _are_others(result, outs):
                self._store(self._tensors(result, outs), outs)
        return result

    def _check_unchanged(self, operands: tuple[object, ...], versions: list[int]) -> None:
        """A tensor can't be made read-only, but it counts the changes that are made to it."""
        for position, (operand, version) in enumerate(zip(operands, versions, strict=True)):
            if _version(operand) != version and position not in self._written:
                raise UsageError(
                    f"Kernel {self._name!r} has changed operand {position + 1} in place. Pass that "
                    "as ms.writes(buffer), or change a clone() of it."
                )

    def _tensors(self, result: object, spared: tuple[object, ...]) -> list[torch.Tensor]:
        """The results as tensors on the device, none of which shares memory with `spared`."""
        tensors = []
        for each in result if isinstance(result, tuple) else (result,):
            try:
                tensor = torch.as_tensor(each, device=self._device).detach()
            except (RuntimeError, TypeError, ValueError):
                raise DTypeError(
                    f"Kernel {self._name!r} returned a {type(each).__name__}. "
                    "Return a tensor or a tuple of them, or take `out` and write into that."
                ) from None
            dtype_of(tensor)
            tensor = tensor.resolve_conj().resolve_neg()
            shared = any(may_overlap(tensor, t) for t in spared if isinstance(t, torch.Tensor))
            tensors.append(tensor.clone() if shared else tensor)
        return tensors

    def _store(self, results: list[torch.Tensor], outs: tuple[torch.Tensor, ...]) -> None:
        if len(results) != len(outs):
            raise UsageError(
                f"Kernel {self._name!r} returned {len(results)} tensors, "
                f"but its infer= promised {len(outs)}."
            )
        for result, out in zip(results, outs, strict=True):
            self._check_shape(result, out)
            if result.dtype != out.dtype:
                raise DTypeError(
                    f"Kernel {self._name!r} returned {dtype_of(result)}, "
                    f"but its infer= promised {dtype_of(out)}."
                )
            out.copy_(result)

    def _check_shape(self, result: torch.Tensor, out: torch.Tensor) -> None:
        if result.shape != out.shape:
            raise ShapeError(
                f"Kernel {self._name!r} gave shape {tuple(result.shape)}, "
                f"but its infer= promised {tuple(out.shape)}."
            )


def _are_others(result: object, outs: tuple[torch.Tensor, ...]) -> bool:
    """Whether a function that takes `out` has returned new tensors, instead of writing there."""
    results = result if isinstance(result, tuple) else (result,)
    return any(
        isinstance(each, torch.Tensor)
        and each.numel()
        and (each.ndim or not out.ndim)
        and not any(may_overlap(each, other) for other in outs)
        for each, out in zip(results, outs, strict=False)
    )


def _version(operand: object) -> int:
    return int(operand._version) if isinstance(operand, torch.Tensor) else 0


def _takes_out(run: Any) -> bool:
    run = getattr(run, "__wrapped__", run)
    while isinstance(run, functools.partial):
        run = run.func
    try:
        return "out" in inspect.signature(getattr(run, "forward", run)).parameters
    except (TypeError, ValueError):  # PyTorch's own functions have no signature.
        return False


def _alias(operand: object) -> Any:
    return operand.detach() if isinstance(operand, torch.Tensor) else operand


def _pack(tensors: list[torch.Tensor], like: object) -> Any:
    return tuple(tensors) if isinstance(like, tuple) else tensors[0]
