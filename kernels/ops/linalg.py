"""Norms, solutions and factors, as in `numpy.linalg`. Each takes a stack of matrices too."""

from typing import Any, Literal, NamedTuple, overload

import numpy as np

from millstream.base.errors import ShapeError
from millstream.kernels.ops import rules
from millstream.kernels.ops.blas_turns import products
from millstream.kernels.ops.builders import Op
from millstream.kernels.ops.computed import computed
from millstream.kernels.ops.reductions import reduced_shape
from millstream.memory.buffer import Buffer
from millstream.memory.spec import Shape, Spec

__all__ = ["cholesky", "eigh", "inv", "norm", "solve", "svd"]


class MatrixShapeError(ShapeError, np.linalg.LinAlgError):
    """An operand is no matrix, or not square. NumPy's callers expect a `LinAlgError` here."""


class EighResult(NamedTuple):
    eigenvalues: Buffer
    eigenvectors: Buffer


class SVDResult(NamedTuple):
    U: Buffer
    S: Buffer
    Vh: Buffer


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


def _matrices(a: Spec, *, square: bool = True) -> Shape:
    if a.ndim < 2:
        raise MatrixShapeError("It takes a matrix, or a stack of them along the first axes.")
    if square and a.shape[-1] != a.shape[-2]:
        raise MatrixShapeError("The matrix must be square.")
    return a.shape


def _factoring(a: Spec, *others: Spec) -> int:
    return products(a, a, axes=2)


@computed(np.linalg.norm, name="linalg.norm")
def norm(x: Spec, ord: object = None, axis: object = None, keepdims: bool = False) -> Shape:
    return reduced_shape(x, rules.optional_axes(axis), keepdims)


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
