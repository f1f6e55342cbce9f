"""The transforms of `numpy.fft`, and its shifts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from millstream.base.errors import ShapeError
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Op
from millstream.kernels.ops.computed import computed
from millstream.memory.buffer import Buffer
from millstream.memory.spec import Shape, Spec, as_integers

__all__ = [
    "fft",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftn",
]


def _transform(
    function: Callable[..., object], *, takes_half: bool = False, gives_half: bool = False
) -> Op[Buffer]:
    """Half of a real signal's spectrum says all: that is `n // 2 + 1` values for `n` points."""

    def shape(
        a: Spec, n: object = None, axis: object = -1, norm: object = None, out: object = None
    ) -> Shape:
        axis = rules.positive_axis(rules.integer(axis), a.ndim)
        if n is None:
            n = 2 * (a.shape[axis] - 1) if takes_half else a.shape[axis]
        if (points := rules.integer(n, "n")) < 1:
            raise ShapeError(f"A transform needs at least one point, not {points}.")
        length = points // 2 + 1 if gives_half else points
        return (*a.shape[:axis], length, *a.shape[axis + 1 :])

    return computed(function, name=f"fft.{function.__name__}", trial={"n": 4}, casts_out=True)(
        shape
    )


fft = _transform(np.fft.fft)
ifft = _transform(np.fft.ifft)
rfft = _transform(np.fft.rfft, gives_half=True)
irfft = _transform(np.fft.irfft, takes_half=True)
hfft = _transform(np.fft.hfft, takes_half=True)
ihfft = _transform(np.fft.ihfft, gives_half=True)


def _chosen_axes(ndim: int, s: Any, axes: Any) -> Shape:
    if axes is None:
        axes = range(-(ndim if s is None else len(s)), 0)
    return rules.positive_axes(axes, ndim)


def _along_axes(
    function: Callable[..., object], *, takes_half: bool = False, gives_half: bool = False
) -> Op[Buffer]:
    """Only the last of the axes has half a spectrum."""

    def shape(a: Spec, s: Any = None, axes: Any = None, norm: object = None) -> Shape:
        s = None if s is None else as_integers(s)
        axes, lengths = _chosen_axes(a.ndim, s, axes), list(a.shape)
        if not axes or (s is not None and len(s) != len(axes)):
            raise ShapeError("It needs at least one axis, and s= needs a length for each.")
        if s is None and takes_half:
            lengths[axes[-1]] = 2 * (lengths[axes[-1]] - 1)
        for axis, n in zip(axes, s or (), strict=False):
            lengths[axis] = lengths[axis] if n == -1 else n
        if (points := min(lengths[axis] for axis in axes)) < 1:
            raise ShapeError(f"A transform needs at least one point, not {points}.")
        if gives_half:
            lengths[axes[-1]] = lengths[axes[-1]] // 2 + 1
        return tuple(lengths)

    def call(a: Any, s: Any = None, axes: Any = None, norm: Any = None, small: bool = False) -> Any:
        axes = _chosen_axes(np.ndim(a), s, axes)
        return function(a, (2,) * len(axes) if small else s, axes, norm)

    return computed(call, name=f"fft.{function.__name__}", trial={"small": True})(shape)


fftn = _along_axes(np.fft.fftn)
ifftn = _along_axes(np.fft.ifftn)
rfftn = _along_axes(np.fft.rfftn, gives_half=True)
irfftn = _along_axes(np.fft.irfftn, takes_half=True)


def _shifted(x: Spec, axes: object = None) -> Shape:
    return x.shape


fftshift = computed(np.fft.fftshift, name="fft.fftshift", inline=True)(_shifted)
ifftshift = computed(np.fft.ifftshift, name="fft.ifftshift", inline=True)(_shifted)
