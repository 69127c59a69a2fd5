"""Linear algebra, as the Array API standard has it. Each function takes stacks of matrices too.

Products and norms are ops. Factorizations are done by NumPy's LAPACK on the host, and only in eager Python.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from shunter._dtypes import FLOAT32, FLOAT64, Array, shape_text
from shunter._errors import ArgumentError, DTypeError, ShapeError, ShunterError
from shunter._execution.operands import to_operands
from shunter._execution.placing import device_among
from shunter._execution.recording import recorder
from shunter._execution.tensors import copy_in
from shunter._functions import generated
from shunter._functions.calling import Integers, Operand, as_tensor, engine_for
from shunter._functions.creation import asarray
from shunter._functions.generated import (
    cross,
    diagonal,
    matmul,
    matrix_transpose,
    outer,
    tensordot,
    trace,
    vecdot,
    vector_norm,
)
from shunter._ops import OPS
from shunter._ops.composites.linalg import BY_SINGULAR_VALUES, only_eagerly, require_matrices
from shunter._ops.movement import CONCAT
from shunter._tensor import Tensor

__all__ = [
    "LinAlgError",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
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


class LinAlgError(ShunterError, np.linalg.LinAlgError):
    """A matrix that has no such factorization."""


class Eig(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class Slogdet(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _by_lapack(function: Callable[..., Any], *operands: Operand, square: bool = False, **options: Any) -> list[Tensor]:
    """LAPACK has no float16, so that is computed in float32. Integers give float64."""
    name, engine = function.__name__, engine_for(*operands)
    if recorder.get():
        raise only_eagerly(name)
    try:
        arrays = [engine.memory.read(x) for x in to_operands(engine, CONCAT, operands)]
        require_matrices(arrays[0].shape, square)
    except ShunterError as error:
        raise type(error)(f"{name}: {str(error).removeprefix('concat: ')}") from None
    common = np.result_type(*arrays)
    dtype = common if common.kind == "f" else FLOAT64
    try:
        found = function(*(x.astype(np.promote_types(dtype, FLOAT32), copy=False) for x in arrays), **options)
    except np.linalg.LinAlgError as error:
        raise LinAlgError(f"{name}: {str(error).lower()}; check x for NaN, or use pinv if it may be singular") from None
    except ValueError:
        raise ShapeError(f"{name}: {' and '.join(shape_text(x.shape) for x in arrays)} do not fit together") from None
    device = device_among(name, operands)

    def tensor(array: Array) -> Tensor:
        if array.dtype.kind == "c":
            if array.imag.any():
                raise DTypeError(f"{name}: the result is complex, and no dtype is; use eigh, or np.linalg.{name}")
            array = array.real
        result = cast(Tensor, copy_in(engine, array, dtype if array.dtype.kind == "f" else None))
        result._device, result._role = device, "array" if array.ndim else "result"
        return result

    return [tensor(np.asarray(x)) for x in (found if isinstance(found, tuple) else (found,))]


def cholesky(x: Operand, /, *, upper: bool = False) -> Tensor:
    """The triangular L with L @ L.mT == x, or its transpose."""
    return _by_lapack(np.linalg.cholesky, x, square=True, upper=upper)[0]


def det(x: Operand, /) -> Tensor:
    """The determinant."""
    return _by_lapack(np.linalg.det, x, square=True)[0]


def slogdet(x: Operand, /) -> Slogdet:
    """The determinant's sign, and the logarithm of its absolute value."""
    return Slogdet(*_by_lapack(np.linalg.slogdet, x, square=True))


def eig(x: Operand, /) -> Eig:
    """The eigenvalues and eigenvectors, if they are real."""
    return Eig(*_by_lapack(np.linalg.eig, x, square=True))


def eigvals(x: Operand, /) -> Tensor:
    """The eigenvalues, if they are real."""
    return _by_lapack(np.linalg.eigvals, x, square=True)[0]


def eigh(x: Operand, /) -> Eig:
    """The eigenvalues of a symmetric matrix, from the least, and its eigenvectors."""
    return Eig(*_by_lapack(np.linalg.eigh, x, square=True))


def eigvalsh(x: Operand, /) -> Tensor:
    """The eigenvalues of a symmetric matrix, from the least."""
    return _by_lapack(np.linalg.eigvalsh, x, square=True)[0]


def inv(x: Operand, /) -> Tensor:
    """The inverse."""
    return _by_lapack(np.linalg.inv, x, square=True)[0]


def pinv(x: Operand, /, *, rtol: Operand | None = None) -> Tensor:
    """The pseudo-inverse. Singular values up to rtol times the largest count as 0."""
    return _by_lapack(np.linalg.pinv, x, rtol=_tolerance(rtol))[0]


def matrix_rank(x: Operand, /, *, rtol: Operand | None = None) -> Tensor:
    """How many singular values are above rtol times the largest."""
    return _by_lapack(np.linalg.matrix_rank, x, rtol=_tolerance(rtol))[0]


def _tolerance(rtol: Operand | None) -> Array | None:
    return None if rtol is None or recorder.get() else asarray(rtol, FLOAT64).numpy()


def qr(x: Operand, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QR:
    """An orthonormal Q and an upper triangular R with Q @ R == x."""
    if mode not in ("reduced", "complete"):
        raise ArgumentError(f'qr: mode must be "reduced" or "complete", not {mode!r:.40}')
    return QR(*_by_lapack(np.linalg.qr, x, mode=mode))


def solve(a: Operand, b: Operand, /) -> Tensor:
    """The x with a @ x == b."""
    return _by_lapack(np.linalg.solve, a, b, square=True)[0]


def svd(x: Operand, /, *, full_matrices: bool = True) -> SVD:
    """The singular value decomposition."""
    return SVD(*_by_lapack(np.linalg.svd, x, full_matrices=full_matrices))


def svdvals(x: Operand, /) -> Tensor:
    """The singular values, from the largest."""
    return _by_lapack(np.linalg.svdvals, x)[0]


def matrix_power(x: Operand, n: int, *, out: Any = None) -> Tensor:
    """A square matrix times itself, n times. A negative power needs its inverse."""
    is_negative = isinstance(n, int | np.integer) and n < 0 and not recorder.get()
    return generated.matrix_power(inv(x), -int(n), out=out) if is_negative else generated.matrix_power(x, n, out=out)


def matrix_norm(x: Operand, keepdims: bool = False, ord: float | str = "fro", *, out: Any = None) -> Tensor:
    """Over the last two axes: "fro", 1, -1, inf or -inf; or by the singular values, 2, -2 or "nuc"."""
    order = OPS["matrix_norm"].settle((keepdims, ord))[1]
    if order not in BY_SINGULAR_VALUES or recorder.get():
        return generated.matrix_norm(x, keepdims, order, out=out)
    values = svdvals(x)[..., None]
    return generated.vector_norm(values, (-2, -1), keepdims, {"2": np.inf, "-2": -np.inf, "nuc": 1}[order], out=out)


def norm(x: Operand, ord: float | str | None = None, axis: Integers | None = None, keepdims: bool = False) -> Tensor:
    """NumPy's: vector_norm along one axis, or matrix_norm along two."""
    x = as_tensor(x)
    axes = tuple(range(x.ndim)) if axis is None else tuple(axis) if isinstance(axis, Sequence) else (axis,)
    if ord is None or len(axes) == 1:
        return vector_norm(x, axes, keepdims, cast(float, 2 if ord is None else ord))
    if len(axes) != 2:
        raise ShapeError(f"norm: with an ord it takes one axis or two, not {len(axes)}; name them, or use vector_norm")
    result = matrix_norm(generated.moveaxis(x, axes, (-2, -1)), ord=ord)
    return generated.expand_dims(result, axes) if keepdims else result
