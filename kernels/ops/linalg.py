"""Norms, solutions and factors, as in `numpy.linalg`. Each takes a stack of matrices too."""

from typing import Any, Literal, NamedTuple, overload

import numpy as np

from millstream.base.errors import ShapeError
from millstream.kernels.ops import arrange, rules
from millstream.kernels.ops.blas_turns import products
from millstream.kernels.ops.builders import Op, Viewing
from millstream.kernels.ops.computed import computed
from millstream.kernels.ops.index import getitem
from millstream.kernels.ops.products import matmul, tensordot
from millstream.kernels.ops.recipes import like_a_reduction
from millstream.kernels.ops.reductions import reduced_shape
from millstream.kernels.ops.views import matrix_transpose
from millstream.memory.buffer import Buffer
from millstream.memory.layout import Layout
from millstream.memory.spec import Shape, Spec
from millstream.streams.stream import Stream

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

_PINV_RTOL: Any = 1e-15  # The default of an operand. A rule gets its spec.


class MatrixShapeError(ShapeError, np.linalg.LinAlgError):
    """An operand is no matrix, or not square. NumPy's callers expect a `LinAlgError` here."""


class EighResult(NamedTuple):
    eigenvalues: Buffer
    eigenvectors: Buffer


class SVDResult(NamedTuple):
    U: Buffer
    S: Buffer
    Vh: Buffer


class QRResult(NamedTuple):
    Q: Buffer
    R: Buffer


class SlogdetResult(NamedTuple):
    sign: Buffer
    logabsdet: Buffer


class _Slogdet(Op[SlogdetResult]):
    def __call__(self, /, *args: object, **keywords: object) -> SlogdetResult:
        return SlogdetResult(*super().__call__(*args, **keywords))


class _Qr(Op[Any]):
    @overload  # type: ignore[override]
    def __call__(
        self, a: object, mode: Literal["reduced", "complete"] = "reduced", **keywords: Any
    ) -> QRResult: ...
    @overload
    def __call__(self, a: object, mode: Literal["r"], **keywords: Any) -> Buffer: ...
    @overload
    def __call__(self, a: object, mode: str, **keywords: Any) -> Any: ...
    def __call__(self, a: object, mode: str = "reduced", **keywords: Any) -> Any:
        result = super().__call__(a, mode, **keywords)
        return result if mode in ("r", "raw") else QRResult(*result)


class _Eigh(Op[EighResult]):
    def __call__(self, /, *args: object, **keywords: object) -> EighResult:
        return EighResult(*super().__call__(*args, **keywords))


class _Svd(Op[Any]):
    @overload  # type: ignore[override]
    def __call__(
        self,
        a: object,
        full_matrices: bool = True,
        compute_uv: Literal[True] = True,
        hermitian: bool = False,
        **keywords: Any,
    ) -> SVDResult: ...
    @overload
    def __call__(self, a: object, *args: Any, **keywords: Any) -> Buffer: ...
    def __call__(self, *args: object, **keywords: object) -> Any:
        result = super().__call__(*args, **keywords)
        return SVDResult(*result) if isinstance(result, tuple) else result


def _matrices(a: Spec | Layout, *, square: bool = True) -> Shape:
    if len(a.shape) < 2:
        raise MatrixShapeError("It takes a matrix, or a stack of them along the first axes.")
    if square and a.shape[-1] != a.shape[-2]:
        raise MatrixShapeError("The matrix must be square.")
    return a.shape


def _factoring(a: Spec, *others: Spec | None) -> int:
    return products(a, a, axes=2)


@computed(np.linalg.norm, name="linalg.norm", inline=True)
def norm(x: Spec, ord: object = None, axis: object = None, keepdims: bool = False) -> Shape:
    return reduced_shape(x, rules.optional_axes(axis), keepdims)


norm.recipe = like_a_reduction


@computed(np.linalg.solve, name="linalg.solve", blas=_factoring)
def solve(a: Spec, b: Spec) -> Shape:
    *batch, rows, _ = _matrices(a)
    core = b.shape[-2:]  # With one axis it is a vector, and otherwise a stack of matrices.
    if core[:1] != (rows,):
        raise ShapeError(f"The right side must be a vector or matrices with {rows} rows.")
    return (*rules.broadcast(tuple(batch), b.shape[:-2]), *core)


@computed(np.linalg.inv, name="linalg.inv", blas=_factoring)
def inv(a: Spec) -> Shape:
    return _matrices(a)


@computed(np.linalg.cholesky, name="linalg.cholesky", blas=_factoring)
def cholesky(a: Spec, *, upper: bool = False) -> Shape:
    return _matrices(a)


@computed(np.linalg.eigh, _Eigh, name="linalg.eigh", blas=_factoring, outputs=2)
def eigh(a: Spec, UPLO: str = "L") -> list[Shape]:
    return [_matrices(a)[:-1], a.shape]


def _svd_outputs(a: Spec | None, *, compute_uv: bool = True, **others: object) -> int | None:
    return 3 if compute_uv else None


@computed(np.linalg.svd, _Svd, name="linalg.svd", blas=_factoring, outputs=_svd_outputs)
def svd(
    a: Spec, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Shape | list[Shape]:
    *batch, rows, columns = _matrices(a, square=hermitian)
    rank = min(rows, columns)
    if not compute_uv:
        return (*batch, rank)
    left, right = (rows, columns) if full_matrices else (rank, rank)
    return [(*batch, rows, left), (*batch, rank), (*batch, right, columns)]


@computed(np.linalg.svdvals, name="linalg.svdvals", blas=_factoring)
def svdvals(x: Spec) -> Shape:
    return (*_matrices(x, square=False)[:-2], min(x.shape[-2:]))


@computed(np.linalg.eigvalsh, name="linalg.eigvalsh", blas=_factoring)
def eigvalsh(a: Spec, UPLO: str = "L") -> Shape:
    return _matrices(a)[:-1]


@computed(np.linalg.det, name="linalg.det", blas=_factoring)
def det(a: Spec) -> Shape:
    return _matrices(a)[:-2]


@computed(np.linalg.slogdet, _Slogdet, name="linalg.slogdet", blas=_factoring, outputs=2)
def slogdet(a: Spec) -> list[Shape]:
    return [_matrices(a)[:-2]] * 2


def _qr_outputs(a: Spec | None, *, mode: str = "reduced") -> int | None:
    return None if mode == "r" else 2


@computed(np.linalg.qr, _Qr, name="linalg.qr", blas=_factoring, outputs=_qr_outputs)
def qr(a: Spec, mode: str = "reduced") -> Shape | list[Shape]:
    rules.one_of(mode, "mode", ("reduced", "complete", "r", "raw"))
    *batch, rows, columns = _matrices(a, square=False)
    inner = rows if mode == "complete" else min(rows, columns)
    if mode == "raw":
        return [(*batch, columns, rows), (*batch, inner)]
    triangle = (*batch, inner, columns)
    return triangle if mode == "r" else [(*batch, rows, inner), triangle]


def _padded_lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, ...]:
    """Where NumPy has no residuals for want of rank, zeros stand in, and a mask tells which."""
    x, residuals, rank, singular = np.linalg.lstsq(a, b, rcond)
    shape = _residuals(a, b)
    padded = residuals if residuals.size else np.zeros(shape, residuals.dtype)
    return x, padded, np.full(shape, bool(residuals.size)), rank, singular


def _residuals(a: Spec, b: Spec) -> Shape:
    return (b.shape[1:] or (1,)) if a.shape[0] > a.shape[1] else (0,)


@computed(_padded_lstsq, Op[tuple[Buffer, ...]], name="linalg.lstsq", blas=_factoring, outputs=5)
def _least_squares(a: Spec, b: Spec, rcond: Spec | None = None) -> list[Shape]:
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape[0] != b.shape[0]:
        raise MatrixShapeError("It takes one matrix, and a vector or a matrix with as many rows.")
    return [a.shape[1:] + b.shape[1:], *[_residuals(a, b)] * 2, (), (min(a.shape),)]


def lstsq(
    a: object, b: object, rcond: object = None, *, stream: Stream | None = None
) -> tuple[Buffer, Buffer, Buffer, Buffer]:
    """`numpy.linalg.lstsq`. Only the residuals have a dynamic shape, so they take a second task."""
    x, residuals, found, rank, singular = _least_squares(a, b, rcond, stream=stream)
    if residuals.layout is None or residuals.size:
        residuals = getitem(residuals, found, stream=stream)
    return x, residuals, rank, singular


def _tolerated(a: Spec, *tolerances: Spec | None) -> Shape:
    """The axes of a stack of matrices, each of which may have a tolerance of its own."""
    for each in tolerances:
        if isinstance(each, Spec):
            rules.check_broadcasts(each.shape, a.shape[:-2])
    return a.shape[:-2]


def _pinv(a: Any, rcond: Any = None, hermitian: bool = False, rtol: Any = None) -> Any:
    """To NumPy, `rtol=None` asks for a tolerance that suits the dtype."""
    if rcond is None:
        return np.linalg.pinv(a, hermitian=hermitian, rtol=rtol)
    return np.linalg.pinv(a, rcond, hermitian)


@computed(_pinv, name="linalg.pinv", blas=_factoring)
def pinv(
    a: Spec, rcond: Spec | None = None, hermitian: bool = False, *, rtol: Spec | None = _PINV_RTOL
) -> Shape:
    rows, columns = _matrices(a, square=hermitian)[-2:]
    return (*_tolerated(a, rcond, rtol), columns, rows)


@computed(np.linalg.matrix_rank, name="linalg.matrix_rank", blas=_factoring)
def matrix_rank(
    A: Spec, tol: Spec | None = None, hermitian: bool = False, *, rtol: Spec | None = None
) -> Shape:
    if A.ndim > 1:
        _matrices(A, square=hermitian)
    return _tolerated(A, tol, rtol)


@computed(np.linalg.matrix_power, Viewing, name="linalg.matrix_power", blas=_factoring)
def matrix_power(a: Spec, n: object) -> Shape:
    return _matrices(a)


@matrix_power.views
def _first_power(a: Buffer, *, n: object) -> Buffer | None:
    def whole(layout: Layout) -> tuple[Layout, int]:
        _matrices(layout)
        return layout, 0

    return a.view_by(whole, 0, True) if rules.integer(n, "n") == 1 else None


@computed(np.linalg.matrix_norm, name="linalg.matrix_norm")
def matrix_norm(x: Spec, *, keepdims: bool = False, ord: object = "fro") -> Shape:
    return reduced_shape(x, (-2, -1), keepdims)


@computed(np.linalg.vector_norm, name="linalg.vector_norm")
def vector_norm(x: Spec, *, axis: object = None, keepdims: bool = False, ord: object = 2) -> Shape:
    return reduced_shape(x, rules.optional_axes(axis), keepdims)


def _paired(x1: Spec, x2: Spec, axis: object) -> tuple[Shape, int]:
    """The shape that two stacks of vectors broadcast to, and the length of each vector."""
    first, second = (list(each.shape) for each in (x1, x2))
    lengths = [
        each.pop(rules.positive_axis(rules.integer(axis), len(each))) for each in (first, second)
    ]
    if lengths[0] != lengths[1]:
        raise ShapeError(f"The vectors have lengths {lengths[0]} and {lengths[1]}.")
    return rules.broadcast(tuple(first), tuple(second)), lengths[0]


@computed(np.linalg.vecdot, name="linalg.vecdot", inline=True)
def vecdot(x1: Spec, x2: Spec, *, axis: object = -1) -> Shape:
    return _paired(x1, x2, axis)[0]


@computed(np.linalg.cross, name="linalg.cross", inline=True)
def cross(x1: Spec, x2: Spec, *, axis: object = -1) -> Spec:
    stack, length = _paired(x1, x2, axis)
    if length != 3:
        raise ShapeError(f"The vectors must have 3 elements, not {length}.")
    at = rules.positive_axis(rules.integer(axis), len(stack) + 1)
    return Spec((*stack[:at], 3, *stack[at:]), rules.dtype_from(np.subtract, x1, x2))


@computed(np.linalg.outer, name="linalg.outer", inline=True)
def outer(x1: Spec, x2: Spec) -> Shape:
    return x1.shape + x2.shape


@computed(np.linalg.trace, name="linalg.trace", inline=True)
def trace(x: Spec, *, offset: object = 0, dtype: object = None) -> Shape:
    return arrange.diagonal_of(rules.as_layout(x), offset, -2, -1)[0].shape[:-1]


def diagonal(x: Buffer, *, offset: int = 0) -> Buffer:
    """A read-only view of the diagonals in the last two axes."""
    return arrange.diagonal(x, offset, -2, -1)
