"""The namespace of the array API standard, which `Buffer.__array_namespace__` returns.

Each device has its own, since a routine that calls `xp.zeros(3)` means to use the result with the
buffer that gave it `xp`. They share their code: see `_on_device`.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from millstream.base.errors import ClosedError
from millstream.kernels import ops
from millstream.kernels.ops import rules
from millstream.kernels.ops.array_api import creation, dtypes, functions, special
from millstream.memory.buffer import Buffer

_NAME = "millstream.array_api"
_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")  # The last has all that the others do.

_OPS = """
    abs acos acosh add all any argmax argmin asin asinh atan atan2 atanh bitwise_and bitwise_invert
    bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor broadcast_to ceil concat conj
    copysign cos cosh count_nonzero cumulative_prod cumulative_sum diff divide equal exp expm1 flip
    floor floor_divide greater greater_equal hypot imag isfinite isinf isnan less less_equal log
    log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor matmul
    matrix_transpose max maximum mean min minimum multiply negative nextafter nonzero not_equal
    positive pow prod real reciprocal remainder repeat roll round sign signbit sin sinh sqrt square
    squeeze stack std subtract sum take take_along_axis tan tanh tensordot tile tril triu trunc var
    where
"""
"""The ops that the standard's functions of the same names can be, as they are."""

_CONSTANTS = {"e": math.e, "inf": math.inf, "nan": math.nan, "newaxis": None, "pi": math.pi}

_Functions = dict[str, Callable[..., Any]]
_namespaces: weakref.WeakKeyDictionary[Any, ModuleType] = weakref.WeakKeyDictionary()


def namespace_of(device: Any, api_version: str | None) -> ModuleType:
    if api_version is not None:
        rules.one_of(api_version, "api_version", _VERSIONS)
    return _namespaces.get(device) or _namespaces.setdefault(device, _build(weakref.ref(device)))


def _build(device: "weakref.ref[Any]") -> ModuleType:
    """The reference is weak because libraries keep the namespaces that they have seen."""

    def module(name: str, members: _Functions, **others: object) -> ModuleType:
        made = ModuleType(name, "Functions of the array API standard, on the buffers of a device.")
        bound = {key: _on_device(device, each) for key, each in members.items()}
        vars(made).update(bound, **others)
        return made

    linalg = _members(ops.linalg) | {"pinv": functions.pinv}
    fft = _members(ops.fft) | {"fftfreq": creation.fftfreq, "rfftfreq": creation.rfftfreq}
    find_special = functools.cache(lambda name: _on_device(device, special.find(name)))
    return module(
        _NAME,
        _members(ops, _OPS.split()) | _members(creation) | _members(functions),
        **_members(dtypes),
        **_CONSTANTS,
        **dtypes.STANDARD,
        float16=np.dtype("float16"),
        linalg=module(f"{_NAME}.linalg", linalg),
        fft=module(f"{_NAME}.fft", fft),
        special=module(f"{_NAME}.special", {}, __getattr__=find_special),
        __array_api_version__=_VERSIONS[-1],
        __array_namespace_info__=lambda: dtypes.Info(_alive(device)),
    )


def _members(module: Any, names: Iterable[str] = ()) -> _Functions:
    return {name: getattr(module, name) for name in names or module.__all__}


def _on_device(device: "weakref.ref[Any]", function: Callable[..., Any]) -> Callable[..., Any]:
    """With the device's stream as the ambient one, a call that is given no buffer goes there."""

    @functools.wraps(function, updated=())
    def call(*args: object, **keywords: object) -> Any:
        if (args and isinstance(args[0], Buffer)) or keywords.get("device") is not None:
            return function(*args, **keywords)
        with _alive(device).context.current_stream():
            return function(*args, **keywords)

    return call


def _alive(device: "weakref.ref[Any]") -> Any:
    if (found := device()) is None:
        raise ClosedError("This namespace's device has closed. Ask a live buffer for its own.")
    return found
