"""The array API standard's namespace, against array-api-strict."""

import gc
import inspect
import subprocess
import sys
import weakref

import numpy as np
import pytest

import millstream as ms
from support.arrays import assert_close, hide_shape, quiet

strict = pytest.importorskip("array_api_strict")

pytestmark = quiet

_random = np.random.default_rng(0)
_root = _random.normal(size=(2, 3, 3))
ARRAYS = {
    "x": _random.normal(size=(2, 3, 4)).astype("float32"),
    "y": _random.normal(size=(3, 4)),
    "z": (_random.normal(size=(3, 4)) + 1j * _random.normal(size=(3, 4))).astype("complex64"),
    "v": np.array([2.0, np.nan, -0.0, 2.0, np.nan, 0.0, -np.inf]),
    "i": _random.integers(0, 3, (3, 4)).astype("int16"),
    "k": np.array([2, 0, 1]),
    "b": _random.random((3, 4)) < 0.5,
    "s": _root @ _root.mT + np.eye(3),
}

UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh exp expm1 floor isfinite isinf isnan
    log log10 log1p log2 negative positive reciprocal round sign signbit sin sinh sqrt square tan
    tanh trunc"""
BINARY = """add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal
    logaddexp maximum minimum multiply nextafter not_equal pow remainder subtract"""


def each(template, names):
    return [template.format(name) for name in names.split()]


CALLS = [
    *each("xp.{0}(x), xp.{0}(v)", UNARY),
    *each("xp.{0}(x, y), xp.{0}(x, 2), xp.{0}(0.5, x)", BINARY),
    *each("xp.{}(i)", "abs bitwise_invert ceil floor round sign trunc"),
    *each("xp.{}(z)", "abs conj imag real round sign sqrt mean"),
    *each("xp.bitwise_{0}(i, i), xp.bitwise_{0}(i, 1)", "and or xor left_shift right_shift"),
    *each("xp.logical_{0}(b, b[0, :]), xp.logical_{0}(b, True)", "and or xor"),
    "xp.logical_not(b), xp.where(b, x, 0), xp.where(b, 1, i)",
    "xp.clip(x, -1, 1), xp.clip(x, max=y), xp.clip(i, min=1), xp.clip(x)",
    *each(
        "xp.{0}(x), xp.{0}(x, axis=(0, -1), keepdims=True)",
        "all any count_nonzero max mean min prod std sum var",
    ),
    *each("xp.{0}(x), xp.{0}(i, axis=1, keepdims=True)", "argmax argmin"),
    *each("xp.{0}(i), xp.{0}(x, axis=0, dtype=xp.float64)", "prod sum"),
    *each("xp.{}(x, axis=1, correction=1.5)", "std var"),
    *each("xp.cumulative_{0}(k), xp.cumulative_{0}(i, axis=0, include_initial=True)", "sum prod"),
    "xp.diff(y), xp.diff(y, axis=0, n=2, prepend=y, append=y)",
    *each("xp.{0}(i), xp.{0}(i, axis=0, descending=True), xp.{0}(v)", "sort argsort"),
    "xp.argsort(i[i > 0], descending=True), xp.signbit(xp.sort(v, descending=True))",
    "xp.searchsorted(xp.sort(k), k, side='right'), xp.searchsorted(k, k, sorter=xp.argsort(k))",
    "xp.nonzero(i)",
    *each("xp.unique_{}(i)", "all counts inverse"),
    "xp.sort(xp.unique_values(v)), xp.unique_counts(v).counts, xp.unique_inverse(i[b])[1]",
    "xp.take(k, k), xp.take(y, k, axis=1), xp.take_along_axis(y, xp.argsort(y))",
    "xp.broadcast_arrays(x, y, y[:, :1])",
    "xp.broadcast_to(k, shape=(2, 3)), xp.expand_dims(y, axis=-1), xp.squeeze(y[:1, :], axis=0)",
    "xp.concat([y, y]), xp.concat((x, y), axis=None), xp.stack([y, y], axis=-1)",
    "xp.flip(x), xp.flip(x, axis=(0, 2)), xp.roll(x, 1), xp.roll(x, (1, 2), axis=(0, 2))",
    "xp.moveaxis(x, 0, -1), xp.permute_dims(x, axes=(1, 0, 2)), xp.matrix_transpose(x)",
    "xp.repeat(y, 2), xp.repeat(y, k, axis=0), xp.tile(y, (2, 1, 2))",
    *each("xp.reshape(x, (4, -1), copy={})", "None True False"),
    "xp.unstack(x, axis=1)",
    "xp.tril(x, k=1), xp.triu(x, k=-1)",
    "xp.meshgrid(k, k[:2], k[:1])",
    "xp.meshgrid(k, k[:2], indexing='ij')",
    "xp.meshgrid(k)",
    "xp.astype(x, xp.int8), xp.astype(b, xp.float32, copy=False, device=x.device)",
    "xp.asarray(1), xp.asarray([[True]]), xp.asarray(2j), xp.asarray([1, 2], dtype=xp.float32)",
    "xp.asarray(x, dtype=xp.float64), xp.asarray(x[0, 0, 0], copy=True), xp.from_dlpack(x)",
    "xp.arange(4), xp.arange(1, 2, 0.25), xp.arange(5, step=2, dtype=xp.uint8), xp.arange(3, 1)",
    "xp.zeros(2), xp.ones((2, 0), dtype=xp.bool), xp.empty((2, 3), device=x.device) * 0 > 1",
    "xp.full(2, 1), xp.full((), True), xp.full((2,), 1.5, dtype=xp.complex64)",
    "xp.zeros_like(x), xp.ones_like(x, dtype=xp.int8), xp.full_like(i, 2), xp.empty_like(i) * 0",
    "[xp.eye(n, m, k=k) for n in (0, 2, 4) for m in (None, 0, 3) for k in (-5, -1, 0, 2, 5)]",
    "xp.linspace(0, 1, 5), xp.linspace(0, 1j, num=4, endpoint=False, dtype=xp.complex64)",
    *each("{0}.matmul(s, y), {0}.vecdot(z, z), {0}.vecdot(x, y, axis=-2)", "xp xp.linalg"),
    *each("{0}.tensordot(x, y), {0}.tensordot(s, y, axes=((1,), (0,)))", "xp xp.linalg"),
    *each(
        "xp.linalg.{}(s)",
        """cholesky det diagonal eigh eigvalsh inv matrix_norm matrix_rank matrix_transpose pinv qr
        slogdet svd svdvals trace vector_norm""",
    ),
    "xp.linalg.cholesky(s, upper=True), xp.linalg.matrix_power(s, -2), xp.linalg.cross(s, s.mT)",
    "xp.linalg.diagonal(x, offset=1), xp.linalg.trace(i, offset=-1), xp.linalg.outer(k, k)",
    "xp.linalg.matrix_norm(x, ord='nuc', keepdims=True), xp.linalg.matrix_rank(x, rtol=0.5)",
    "xp.linalg.vector_norm(x, axis=(0, 2), ord=1), xp.linalg.pinv(x, rtol=0.5)",
    "xp.linalg.pinv(xp.asarray([[1, 0], [0, 1e-9]], dtype=xp.float32))",
    "xp.linalg.solve(s, y), xp.linalg.solve(s, y[:, 0])",
    "xp.linalg.qr(x.mT, mode='complete')",
    "xp.linalg.svd(x, full_matrices=False)",
    *each("xp.fft.{0}(z), xp.fft.{0}(z, n=5, axis=0, norm='ortho')", "fft ifft irfft hfft"),
    *each("xp.fft.{0}(x), xp.fft.{0}(x, n=5, axis=0, norm='forward')", "rfft ihfft"),
    *each("xp.fft.{0}(z), xp.fft.{0}(z, s=(5, -1), axes=(1, 0))", "fftn ifftn irfftn"),
    "xp.fft.rfftn(x, axes=(2, 1)), xp.fft.fftshift(x), xp.fft.ifftshift(x, axes=1)",
    "xp.fft.fftfreq(5, d=0.1), xp.fft.rfftfreq(6, dtype=xp.float32, device=x.device)",
]


@pytest.fixture(autouse=True)
def version():
    with strict.ArrayAPIStrictFlags(api_version="2024.12"):
        yield


@pytest.fixture
async def xp(cases):
    return cases.stream.upload(0).__array_namespace__()


def as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


@pytest.mark.parametrize("code", CALLS)
async def test_a_call_gives_what_array_api_strict_does(cases, code):
    call = eval(f"lambda xp, {', '.join(ARRAYS)}: ({code})", {})

    def routine(*arrays):
        return call(arrays[0].__array_namespace__(), *arrays)

    expected, graph = routine(*map(strict.asarray, ARRAYS.values())), ms.graph(routine)
    for run in (routine, graph, graph):
        found = run(*map(cases.stream.upload, ARRAYS.values()))
        assert getattr(found, "_fields", None) == getattr(expected, "_fields", None)
        for buffer, array in zip(as_list(found), as_list(expected), strict=True):
            assert_close(await buffer.numpy(), np.from_dlpack(array), ulps=4)
    assert graph.recordings == 1


async def test_every_name_is_there_with_the_standards_parameters(xp):
    later = {"broadcast_shapes", "eig", "eigvals", "isin"}  # They came after 2024.12.
    tested = " ".join(CALLS) + inspect.getsource(test_questions_about_dtypes)
    for theirs, ours in [(strict, xp), (strict.linalg, xp.linalg), (strict.fft, xp.fft)]:
        for name in set(theirs.__all__) - later:
            model = getattr(theirs, name)
            if "strict" in name.lower() or name in ("Device", "__version__", "ModuleType"):
                continue
            function = getattr(ours, name)
            if inspect.isfunction(model) and name[0] != "_":
                assert f".{name}(" in tested
                every = inspect.signature(model).parameters.values()
                placed = [None for one in every if one.kind is one.POSITIONAL_ONLY]
                named = [
                    p.name for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
                ]
                inspect.signature(function).bind(*placed, **dict.fromkeys(named))
    assert (xp.e, xp.inf, xp.pi, xp.newaxis, xp.nan != xp.nan) == (np.e, np.inf, np.pi, None, True)


async def test_questions_about_dtypes(xp):
    info, their_info = xp.__array_namespace_info__(), strict.__array_namespace_info__()
    ours, theirs = info.dtypes(), their_info.dtypes()
    names = {dtype: name for name, dtype in theirs.items()}
    assert info.default_dtypes() == {
        k: ours[names[v]] for k, v in their_info.default_dtypes().items()
    }
    assert info.capabilities().keys() == their_info.capabilities().keys()
    for kind in ["bool", "integral", "numeric", ("unsigned integer", "complex floating")]:
        assert info.dtypes(kind=kind).keys() == their_info.dtypes(kind=kind).keys()
    for name, dtype in theirs.items():
        x = xp.zeros(1, dtype=getattr(xp, name))
        assert xp.isdtype(x.dtype, "real floating") == strict.isdtype(dtype, "real floating")
        for other, their_other in theirs.items():
            if strict.can_cast(dtype, their_other):
                assert xp.can_cast(x, ours[other])
                assert xp.result_type(x, ours[other]) == ours[other]
        if name != "bool":
            is_integer = "int" in name
            found = xp.iinfo(x) if is_integer else xp.finfo(x)
            limits = vars(strict.iinfo(dtype) if is_integer else strict.finfo(dtype)).copy()
            assert found.dtype == ours[names[limits.pop("dtype")]]
            assert all(repr(getattr(found, key)) == repr(value) for key, value in limits.items())
    assert xp.result_type(xp.float32, 1.0, 1j) == xp.complex64
    assert not xp.can_cast(xp.float64, xp.float32)


async def test_bfloat16_is_a_real_floating_dtype(xp):
    pytest.importorskip("ml_dtypes")
    dtype = xp.zeros(1, dtype="bfloat16").dtype
    assert xp.isdtype(dtype, "real floating") and xp.isdtype(dtype, (xp.int8, dtype))
    assert not xp.isdtype(dtype, ("integral", xp.float16))


async def test_what_shares_memory(xp):
    x = xp.zeros((2, 3))
    for shares, make in [
        (True, lambda: xp.asarray(x, copy=False)),
        (True, lambda: xp.astype(x, x.dtype, copy=False)),
        (True, lambda: xp.reshape(x[:, ::2], (2, 1, 2), copy=False)),
        (True, lambda: xp.unstack(x)[0]),
        (True, lambda: x.to_device(x.device)),
        (False, lambda: xp.asarray(x, copy=True)),
        (False, lambda: xp.astype(x, x.dtype, device=x.device)),
        (False, lambda: xp.reshape(x, (6,), copy=True)),
        (False, lambda: xp.meshgrid(x[0])[0]),
    ]:
        x[...] = 0
        make()[...] = 1
        assert (await x.numpy()).any() == shares

    array = np.zeros(2)
    copied, shared = xp.from_dlpack(array), xp.from_dlpack(array, copy=False)
    shared += 1
    assert ((await shared.numpy()).sum(), array.sum(), (await copied.numpy()).sum()) == (2, 2, 0)


async def test_a_list_may_hold_buffers(xp):
    x = xp.arange(3.0)
    found = xp.asarray([[x[2], 5], [x.sum(), x[1]]], dtype=xp.float32)
    assert_close(await found.numpy(), np.float32([[2, 5], [3, 1]]))


async def test_what_is_refused_says_what_to_write(xp):
    x = xp.zeros((2, 3))
    for error, match, call in [
        (ValueError, "2024.12", lambda: x.__array_namespace__(api_version="2099.12")),
        (ValueError, "copy=None", lambda: xp.asarray([1], copy=False)),
        (ValueError, "copy=None", lambda: xp.asarray(x, dtype=xp.int8, copy=False)),
        (ValueError, "copy=None", lambda: xp.reshape(x.T, (6,), copy=False)),
        (ValueError, "with stream", lambda: x.to_device(x.device, stream=1)),
        (TypeError, r"\.device", lambda: xp.zeros(1, device="cpu")),
        (TypeError, "integer dtypes", lambda: xp.iinfo(x)),
        (TypeError, "assume_finite", lambda: bool(xp.any(x))),
        (BufferError, "borrow", lambda: np.from_dlpack(x)),
    ]:
        with pytest.raises(error, match=match) as caught:
            call()
        assert isinstance(caught.value, ms.MillstreamError)
    assert x.__array_namespace__(api_version="2023.12").__array_api_version__ == "2024.12"


def creations(xp, **device):
    return [
        *(make(2, **device) for make in (xp.zeros, xp.ones, xp.empty, xp.arange, xp.eye)),
        *(make(2, **device) for make in (xp.asarray, xp.fft.fftfreq, xp.fft.rfftfreq)),
        *(make(2, 3, **device) for make in (xp.full, xp.arange)),
        *(make(np.ones(2), **device) for make in (xp.from_dlpack, xp.zeros_like, xp.asarray)),
        xp.linspace(0, 1, 3, **device),
    ]


async def test_a_namespace_makes_buffers_on_its_own_device():
    async with ms.open_device() as first, ms.open_device() as second:
        x = first.zeros(2)
        xp, info = x.__array_namespace__(), x.__array_namespace__().__array_namespace_info__()
        assert xp is first.zeros(1).__array_namespace__()
        assert info.default_device() is first and info.devices()[-2:] == [first, second]
        with second.stream():
            assert {each.device for each in [*creations(xp), xp.exp(1.0)]} == {first}
        assert {each.device for each in creations(xp, device=second)} == {second}
        assert xp.ones_like(second.zeros(2)).device is second
        for moved in [
            xp.asarray(x + 1, device=second),
            xp.astype(x + 1, xp.int8, device=second),
            xp.ones_like(x, device=second),
            xp.ones_like(hide_shape(x), device=second),
            (x + 1).to_device(second),
        ]:
            assert moved.device is second and (await moved.numpy()).tolist() == [1, 1]

        for graph in [
            ms.graph(lambda x: creations(x.__array_namespace__())),
            ms.graph(lambda x: creations(xp)),
        ]:
            assert {each.device for _ in range(2) for each in graph(x)} == {first}
            assert graph.recordings == 1


async def test_creation_goes_to_the_current_stream(xp, cases):
    with ms.trace() as trace, cases.stream.device.stream("side"):
        await xp.ones(2).numpy()
    assert [task.stream for task in trace.tasks() if task.name == "full"] == ["side"]


async def test_a_namespace_does_not_keep_its_device():
    async with ms.open_device() as device:
        xp, gone = device.zeros(1).__array_namespace__(), weakref.ref(device)
    with pytest.raises(ms.ClosedError):
        xp.zeros(1)
    del device
    gc.collect()
    assert gone() is None
    with pytest.raises(ms.ClosedError):
        xp.zeros(1)


def test_nothing_loads_before_it_is_needed():
    program = """
import asyncio, sys
import millstream as ms

async def main():
    x = ms.graph(lambda x: x + 1)(ms.default_device().zeros(1))
    assert "millstream.kernels.ops.array_api" not in sys.modules
    await x.__array_namespace__().ones(1).numpy()
    assert not {"scipy", "sklearn", "array_api_strict", "array_api_extra"} & sys.modules.keys()

asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", program], check=True)
