"""NumPy's own functions and ufuncs, given buffers."""

import inspect

import numpy as np
import pytest
from numpy.testing import overrides

import millstream as ms
from millstream import ops
from support import conformance
from support.arrays import assert_close, hide_shape, quiet

A = np.array([[3.0, -1.0, 2.0], [0.0, 5.0, 4.0]])


def assigned(x, change):
    change(x)
    return x


CALLS = {
    "ufunc": lambda x: np.exp(x),
    "two outputs": lambda x: np.divmod(x, 2),
    "two outputs, given": lambda x: np.modf(x / 2, x.copy(), x),
    "array on the left": lambda x: (
        A - x,
        A.T @ x,
        A.__lt__(x),
        np.float32(2) ** x,
        np.int8(2) >= x,
    ),
    "dtype": lambda x: np.add(x, 1, dtype="float32", order="C", subok=True, casting="same_kind"),
    "out": lambda x: (np.add(x, 1, x), np.multiply(A, 2, out=x[::-1]), np.sum(x, 0, None, x[0])),
    "where": lambda x: np.divide(1, x, out=np.full_like(x, 7), where=x != 0),
    "where, in place": lambda x: np.negative(x[::-1], out=x, where=[True, False, True]),
    "casting": lambda x: np.multiply(x, 1.5, out=np.zeros_like(x, int), casting="unsafe"),
    "casting alone": lambda x: np.add(x, 1.5, dtype=int, casting="unsafe"),
    "reduce": lambda x: (np.add.reduce(x), np.maximum.reduce(x, None), np.hypot.reduce(array=x)),
    "reduce with options": lambda x: np.add.reduce(
        x, 1, "f", keepdims=True, initial=2, where=x > 0
    ),
    "accumulate": lambda x: (np.add.accumulate(x), np.minimum.accumulate(x, axis=1)),
    "outer": lambda x: np.multiply.outer(x, [1, 2]),
    "reduceat": lambda x: np.add.reduceat(x, [0, 2], axis=1),
    "at": lambda x: assigned(x, lambda x: np.maximum.at(x, ([0, 0], [1, 1]), x[1, 1:])),
    "at, with no values": lambda x: assigned(x, lambda x: np.negative.at(x, (x > 2).nonzero())),
    "vecdot": lambda x: np.vecdot(x, x),
    "initial": lambda x: (np.amax(x[:0], initial=1), np.sum(x, 1, where=x > 0), np.min(a=x)),
    "where alone": lambda x: (*np.where(x > 2), np.where(x > 2, x, 0)),
    "operands by name": lambda x: (
        np.take(a=x, indices=[1], axis=1),
        np.searchsorted(x[1, :2], v=x),
        np.tile(A=x, reps=2),
        np.full_like(fill_value=2, a=x),
        np.swapaxes(axis2=0, axis1=1, a=x),
    ),
    "options by position": lambda x: (
        np.zeros_like(x, "f", "K", True, (2,)),
        np.argsort(x, 0, "stable", None),
        np.std(x, 0, None, None, 1, True),
        np.reshape(x, -1, "C"),
        np.linalg.norm(x, 1, 0, True),
    ),
    "other spellings": lambda x: (
        np.around(x / 3, decimals=1),
        np.permute_dims(x, (1, 0)),
        np.concat([x, A]),
        np.hstack([x, A], dtype="i", casting="unsafe"),
        np.astype(x, "f"),
        np.copy(x, order="C"),
        np.clip(x, None, 2),
        np.var(x, correction=1),
        np.einsum("ij->j", x, order="K"),
    ),
    "views": lambda x: (np.fliplr(x), np.flipud(x), *np.hsplit(x, [1]), *np.unstack(x), x.mT),
    "more axes": lambda x: (np.atleast_2d(x[0]), *np.atleast_1d(x[0, 0], x), np.atleast_2d(x)),
    "methods": lambda x: (x.dot(A.T), x.trace(), x.diagonal(1), x.conjugate(), x.real, x.imag),
    "like": lambda x: (
        np.zeros(2, int, like=x),
        np.ones((1, 2), like=x),
        np.full(2, 3.0, like=x),
        np.arange(1, 5, step=2, like=x),
        np.eye(2, k=1, like=x),
        np.array([1, 2], "f", like=x),
        np.asarray(x, "f", like=x),
        np.ascontiguousarray(x.T, like=x),
    ),
}


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("name", CALLS)
async def test_a_call_gives_buffers_of_what_it_gives_for_arrays(cases, name, recorded):
    call = CALLS[name]
    expected = call(A.copy())
    found = (ms.graph(call) if recorded else call)(cases.stream.upload(A))
    if not isinstance(expected, tuple):
        expected, found = [expected], [found]
    for number, (buffer, values) in enumerate(zip(found, expected, strict=True)):
        assert_close(await buffer.numpy(), np.asarray(values), case=number)


@quiet
@pytest.mark.parametrize("method", ["reduce", "accumulate", "reduceat", "outer"])
async def test_a_ufuncs_method_gives_or_refuses_what_it_does_for_arrays(cases, method):
    for _ in range(100):
        function = getattr(cases.pick(np.add, np.maximum, np.subtract, np.logical_or), method)
        x = cases.array(cases.shape(min_ndim=1), cases.pick("?", "b", "q"))
        others = {"outer": [cases.array()], "reduceat": [np.abs(cases.indices(2, (3,)))]}
        args = others.get(method, [])
        options = {} if method == "outer" else {"axis": cases.axis(x.ndim)}
        try:
            expected = function(x, *args, **options)
        except (TypeError, ValueError, IndexError):
            with pytest.raises((TypeError, ValueError, IndexError)):
                await function(cases.strided(x), *args, **options).numpy()
        else:
            buffer = cases.pick(cases.strided, hide_shape)(x)
            assert_close(await function(buffer, *args, **options).numpy(), np.asarray(expected))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_no_function_of_numpys_answers_without_the_values(cases):
    """Each gives buffers, or what shapes and dtypes alone tell, or else it raises."""
    x, answers = cases.stream.upload(np.eye(2)), set()
    for function in overrides.get_overridable_numpy_array_functions():
        for args in [(x,), (x, x), ([x, x],)]:
            try:
                found = function(*args)
            except (TypeError, ValueError, IndexError, AttributeError):
                continue
            each = found[0] if isinstance(found, tuple | list) else found
            if not isinstance(each, ms.Buffer):
                answers.add(function.__name__)
            elif function is np.repeat or function is np.bincount:
                with pytest.raises(ms.DTypeError):
                    await each.numpy()
    assert answers == {
        *("shape", "ndim", "size", "diag_indices_from", "tril_indices_from", "triu_indices_from"),
        *("can_cast", "common_type", "result_type", "iscomplexobj", "isrealobj"),
    }


def test_an_option_that_is_left_at_numpys_default_means_the_same_to_the_op():
    compared = 0
    for theirs, ours in [(np, ops), (np.fft, ops.fft), (np.linalg, ops.linalg)]:
        for name in ours.__all__:
            function = getattr(theirs, name, None)
            if not inspect.isfunction(getattr(function, "__wrapped__", None)):
                continue
            given = inspect.signature(function).parameters
            for each in inspect.signature(getattr(ours, name)).parameters.values():
                if each.name in given and each.default not in (each.empty, None):
                    default = given[each.name].default
                    assert default in (each.default, each.empty, np._NoValue), (name, each)
                    compared += 1
    assert compared > 50


async def test_what_has_no_op_names_ms_kernel(cases):
    x = cases.stream.upload(A)
    for name, call in [
        ("np.ptp", lambda: np.ptp(x)),
        ("np.linalg.eig", lambda: np.linalg.eig(x)),
        ("np.array_equiv", lambda: np.array_equiv(x, x)),
        ("np.isnat", lambda: np.isnat(x)),
        ("np.divmod.outer", lambda: np.divmod.outer(x, x)),
        ("order='F'", lambda: np.reshape(x, -1, order="F")),
        ("axis=0", lambda: np.vecdot(x, x, axis=0)),
    ]:
        with pytest.raises(ms.DTypeError, match=f"{name}.*ms.kernel"):
            call()
    assert_close(await ms.kernel(np.ptp)(x, axis=0).numpy(), np.ptp(A, axis=0))
    values, _ = ms.kernel(np.linalg.eig, outputs=2)(x[:2, :2])
    assert_close(await values.numpy(), np.linalg.eig(A[:2, :2])[0])


async def test_an_array_is_never_written(cases):
    x, array = cases.stream.upload(A), A.copy()
    for call in [
        lambda: array.__iadd__(x),
        lambda: np.exp(x, out=array),
        lambda: np.add.at(array, [0, 1], x),
        lambda: np.cumsum(x, 0, out=array),
    ]:
        with pytest.raises(ms.DTypeError, match=r"a = a \+ b.*zeros_like"):
            call()
    with pytest.raises(ms.DTypeError, match="into a Buffer"):
        np.copyto(array, x)
    with pytest.raises(ms.UsageError, match="needs out="):
        np.exp(x, where=x > 0)
    assert_close(array, A)


async def test_a_conversion_to_an_array_says_what_to_write(cases):
    x = cases.stream.upload([0, 1])
    for call in [lambda: np.asarray(x), lambda: np.array([x, x]), lambda: A[x]]:
        with pytest.raises(ms.DTypeError, match=r"like=x.*np\.stack.*ops\.take"):
            call()
    assert np.asarray(x, like=x) is x is np.asarray(x, int, like=x) is not np.array(x, like=x)
    with pytest.raises(ms.UsageError, match="has to copy"):
        np.asarray(x, float, copy=False, like=x)
    assert_close(await ops.take(A, x, 0).numpy(), A)


async def test_like_chooses_the_device(cases):
    x = cases.stream.upload(A)
    async with ms.open_device():
        made = [np.zeros(2, like=x), np.empty(2, like=x), np.eye(2, like=x), np.empty_like(x)]
        assert {each.device for each in made} == {x.device}


@conformance
async def test_shapes_and_dtypes_are_told_or_refused_but_never_guessed(device):
    x = device.default_stream.upload(A)
    assert (np.shape(x), np.ndim(x), np.size(x), np.size(x, 1)) == ((2, 3), 2, 6, 3)
    assert np.result_type(x, 1j) == np.dtype(complex) and not np.iscomplexobj(x)
    async with x.borrow(write=True):
        unknown = hide_shape(x)
        for function in (np.shape, np.ndim, np.iscomplexobj):
            with pytest.raises(ms.ShapeError, match="not known yet"):
                function(unknown)
    await unknown.numpy()
    assert np.shape(unknown) == (2, 3)


async def test_another_librarys_array_gets_its_turn(cases):
    class Other:
        def __array_ufunc__(self, *args, **keywords):
            return "other"

        __array_function__ = __array_ufunc__

    x = cases.stream.upload(A)
    assert np.add(x, Other()) == np.concatenate([x, Other()]) == "other"


async def test_a_failure_names_the_line_that_called_numpy(cases):
    x = cases.stream.upload(A)
    for result in [np.take(x, [9]), np.add.reduceat(x, [9]), np.linalg.inv(x[:1, :1] * 0)]:
        with pytest.raises((IndexError, ValueError)) as caught:
            await result.numpy()
        assert "for result in [np.take" in caught.value.__notes__[0]


@pytest.mark.parametrize("recorded", [False, True])
@conformance
async def test_the_parts_of_complex_numbers_are_views(device, recorded):
    def change(z):
        real = np.real(z[::-1])
        z *= 2
        real += z.imag
        z[:, 1:].imag = real[:, :2]
        return real, (z * z).imag

    z = (A + 1j * A[::-1]).astype("complex64")
    buffer = device.default_stream.upload(z)
    found = (ms.graph(change) if recorded else change)(buffer)
    for part, values in zip((*found, buffer), (*change(z), z), strict=True):
        assert_close(await part.numpy(), values)


async def test_a_part_that_would_be_a_copy_cannot_be_set(cases):
    for buffer in (cases.stream.upload(A), hide_shape(A * 1j)):
        with pytest.raises(ms.DTypeError, match="known to be complex"):
            buffer.imag = 1
    assert_close(await hide_shape(A * 1j).imag.numpy(), A)


@pytest.mark.parametrize("recorded", [False, True])
async def test_elementwise_calls_may_be_split_among_workers_and_fused(cases, recorded):
    def chain(x):
        z = x + 1j * x[::-1]
        safe = np.divide(1, x, out=x * 2, where=~np.isclose(x, 0, atol=0.5))
        np.negative(safe[:-1], out=safe[1:], where=x[1:] > 0)
        return np.nan_to_num(safe) + (z * 2).imag + np.where(np.angle(z) > 0, z.real, 0)

    x = cases.array((600_000,), "float64")
    found = (ms.graph(chain) if recorded else chain)(cases.stream.upload(x))
    assert_close(await found.numpy(), chain(x))


async def test_a_numpy_scalar_on_the_left_is_not_uploaded(cases):
    x = cases.stream.upload(A)
    before = x.device.statistics().tasks.submitted
    assert_close(await (np.float32(2) < x).numpy(), A > 2)
    between = x.device.statistics().tasks.submitted
    await (x > 2).numpy()
    assert x.device.statistics().tasks.submitted - between == between - before


BFLOAT16_CALLS = {
    "dot": lambda x: np.dot(x, x.T),
    "einsum": lambda x: np.einsum("ij->i", x),
    "norm": lambda x: np.linalg.norm(x, axis=1),
    "reduce": lambda x: np.sum(x, initial=1),
    "reduce in a dtype": lambda x: np.add.reduce(x.astype("f"), 1, str(x.dtype)),
    "where": lambda x: np.divide(1, x, out=np.zeros_like(x), where=x > 1),
    "at": lambda x: assigned(x, lambda x: np.add.at(x, ([0, 0], [1, 1]), 2)),
    "transform": lambda x: np.fft.irfft(x[:, :3]),
    "parts": lambda x: x.real + x.imag + np.nan_to_num(x),
    "moving": lambda x: np.vstack([np.roll(x, 1), np.triu(x), np.pad(x, [(1, 0), (0, 0)])[[0, 2]]]),
}


@pytest.mark.parametrize("name", BFLOAT16_CALLS)
async def test_bfloat16_is_computed_in_float32_and_rounded_once(cases, name):
    pytest.importorskip("ml_dtypes")
    call, array = BFLOAT16_CALLS[name], cases.random.integers(1, 4, (2, 1000)).astype("float32")
    found = await call(cases.stream.upload(array).astype("bfloat16")).numpy()
    assert str(found.dtype) == "bfloat16"
    assert_close(found, np.asarray(call(array)).astype(found.dtype))


async def test_nan_to_num_keeps_bfloat16_finite(cases):
    largest = float(pytest.importorskip("ml_dtypes").finfo("bfloat16").max)
    x = cases.stream.upload([np.inf, -np.inf, np.nan]).astype("bfloat16")
    assert (await np.nan_to_num(x, nan=2).numpy()).tolist() == [largest, -largest, 2]
