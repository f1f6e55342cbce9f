"""The one-dimensional transforms of `numpy.fft`, and its shifts."""

from collections.abc import Callable

import numpy as np

from millstream.base.errors import ShapeError
from millstream.kernels.ops import rules
from millstream.kernels.ops.builders import Op
from millstream.kernels.ops.computed import computed
from millstream.memory.buffer import Buffer
from millstream.memory.spec import Shape, Spec

__all__ = ["fft", "fftshift", "hfft", "ifft", "ifftshift", "ihfft", "irfft", "rfft"]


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


def _shifted(x: Spec, axes: object = None) -> Shape:
    return x.shape


fftshift = computed(np.fft.fftshift, name="fft.fftshift", inline=True)(_shifted)
ifftshift = computed(np.fft.ifftshift, name="fft.ifftshift", inline=True)(_shifted)
