"""Linear algebra and Fourier transforms, with the custom calls that JAX emits for a TPU.

Matrices may come in batches. A factorisation that fails gives NaNs, as XLA's does, and never raises.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tpusim.devices.executors.numpy.kernel import Kernel, Op
from tpusim.devices.hlo.elements import working_dtype
from tpusim.devices.hlo.types import Array


def _in_working_type(op: Op, function: Callable[..., Any]) -> Kernel:
    """Gives the function copies that it may overwrite, and rounds the list of arrays that it returns."""
    working, results = working_dtype(op.operands[0].dtype), op.results

    def run(*operands: Array) -> list[Array]:
        arrays = function(*(np.array(x, working, order="C") for x in operands))
        return [x.astype(result.dtype, copy=False) for x, result in zip(arrays, results, strict=True)]

    return op.returning(run)


def _adjoint(x: Array) -> Array:
    return x.swapaxes(-1, -2).conj()


def fft(op: Op) -> Kernel:
    lengths, result = op.attrs["fft_length"], op.result
    if result.size == 0 or op.operands[0].size == 0:
        return lambda _: np.zeros(result.shape, result.dtype)
    transform = getattr(np.fft, f"{op.attrs['fft_type'].lower()}n")
    return lambda x: transform(x, lengths, range(-len(lengths), 0)).astype(result.dtype)


def _lower_cholesky(a: Array) -> Array:
    try:
        factor: Array = np.linalg.cholesky(a)
    except np.linalg.LinAlgError:  # LAPACK refuses the whole batch, where only the bad matrices are to be NaN.
        return np.full_like(a, np.nan) if a.ndim == 2 else np.stack([_lower_cholesky(each) for each in a])
    factor[np.isnan(factor.diagonal(0, -2, -1)).any(-1)] = np.nan  # LAPACK does not always notice a NaN.
    return factor


def cholesky(op: Op) -> Kernel:
    if op.attrs["cholesky_options"]["lower"]:
        return _in_working_type(op, lambda a: [_lower_cholesky(a)])
    return _in_working_type(op, lambda a: [_adjoint(_lower_cholesky(_adjoint(a)))])


def _substitute(a: Array, b: Array, is_lower: bool, unit_diagonal: bool) -> None:
    """Overwrites b with the solution of a x = b, half of the rows at a time."""
    size = a.shape[-1]
    if size > 1:
        halves = slice(size // 2), slice(size // 2, size)
        first, second = halves if is_lower else halves[::-1]
        _substitute(a[..., first, first], b[..., first, :], is_lower, unit_diagonal)
        b[..., second, :] -= a[..., second, first] @ b[..., first, :]
        _substitute(a[..., second, second], b[..., second, :], is_lower, unit_diagonal)
    elif size == 1 and not unit_diagonal:
        b /= a


def triangular_solve(op: Op) -> Kernel:
    options = op.attrs["triangular_solve_options"]
    # Solving x a = b is solving the transposed system.
    transposes = (options["transpose_a"] != "NO_TRANSPOSE") == options["left_side"]

    def solve(a: Array, b: Array) -> list[Array]:
        a = a.conj() if options["transpose_a"] == "ADJOINT" else a
        rows = b if options["left_side"] else b.swapaxes(-1, -2)
        _substitute(
            a.swapaxes(-1, -2) if transposes else a, rows, options["lower"] != transposes, options["unit_diagonal"]
        )
        return [b]

    return _in_working_type(op, solve)


def qr(op: Op) -> Kernel:
    def factor(a: Array) -> list[Array]:
        packed, scales = np.linalg.qr(a, "raw")
        return [packed.swapaxes(-1, -2), scales]

    return _in_working_type(op, factor)


def householder_product(op: Op) -> Kernel:
    def multiply(packed: Array, scales: Array) -> list[Array]:
        q = np.zeros_like(packed) + np.eye(*packed.shape[-2:], dtype=packed.dtype)
        for step in reversed(range(scales.shape[-1])):
            vector, corner = packed[..., step:, step, None], q[..., step:, step:]
            vector[..., 0, 0] = 1
            corner -= scales[..., step, None, None] * vector * (_adjoint(vector) @ corner)
        return [q]

    return _in_working_type(op, multiply)


def eigh(op: Op) -> Kernel:
    """Eigenvalues always ascend. The configuration is text: "lower,sort,iterations,tolerance"."""
    triangle: Any = "U" if op.attrs["backend_config"].startswith(b"0") else "L"

    def decompose(a: Array) -> list[Array]:
        is_bad = ~np.isfinite(np.tril(a) if triangle == "L" else np.triu(a)).all((-1, -2))
        a[is_bad] = 0
        values, vectors = np.linalg.eigh(a, triangle)
        values[is_bad] = vectors[is_bad] = np.nan
        return [vectors, values]

    return _in_working_type(op, decompose)


def lu_decomposition(op: Op) -> Kernel:
    """Gaussian elimination with partial pivoting. Gives the packed factors, the swaps, and the order of the rows."""
    *batch, rows, columns = op.operands[0].shape

    def factor(matrices: Array) -> list[Array]:
        a = matrices.reshape(np.prod(batch, dtype=int), rows, columns)
        each = np.arange(len(a))
        pivots, order = np.zeros((len(a), min(rows, columns)), np.int32), np.tile(np.arange(rows), (len(a), 1))
        for step in range(min(rows, columns)):
            column = a[:, step:, step]
            pivots[:, step] = pivot = step + np.argmax(np.abs(column.real) + np.abs(column.imag), 1)
            for swapped in (a, order):
                swapped[each, step], swapped[each, pivot] = swapped[each, pivot], swapped[each, step]
            diagonal, below = a[:, step, step, None], a[:, step + 1 :, step]
            below /= np.where(diagonal == 0, 1, diagonal)
            a[:, step + 1 :, step + 1 :] -= below[:, :, None] * a[:, step, None, step + 1 :]
        factors: list[Array] = [a, pivots, order]
        return [x.reshape(result.shape) for x, result in zip(factors, op.results, strict=True)]

    return _in_working_type(op, factor)


def batch_norm(op: Op) -> Kernel:
    rank, feature, opcode = op.operands[0].rank, op.attrs["feature_index"], op.instruction.opcode
    axes, epsilon = tuple(axis for axis in range(rank) if axis != feature), op.attrs["epsilon"]

    def spread(x: Array) -> Array:
        return np.expand_dims(x, axes)

    def mean_of(x: Array) -> Any:
        return x.sum(axes) / np.prod([x.shape[axis] for axis in axes], dtype=x.dtype)

    def infer(x: Array, scale: Array, offset: Array, mean: Array, variance: Array) -> list[Array]:
        return [(x - spread(mean)) * spread(scale / np.sqrt(variance + epsilon)) + spread(offset)]

    def train(x: Array, scale: Array, offset: Array) -> list[Array]:
        mean = mean_of(x)
        variance = mean_of(np.square(x - spread(mean)))
        return [*infer(x, scale, offset, mean, variance), mean, variance]

    def differentiate(x: Array, scale: Array, mean: Array, variance: Array, gradient: Array) -> list[Array]:
        deviation = spread(np.sqrt(variance + epsilon))
        normal = (x - spread(mean)) / deviation
        centred = gradient - spread(mean_of(gradient)) - normal * spread(mean_of(gradient * normal))
        return [centred * spread(scale) / deviation, (gradient * normal).sum(axes), gradient.sum(axes)]

    functions: dict[str, Kernel] = {"inference": infer, "training": train, "grad": differentiate}
    return _in_working_type(op, functions[opcode.removeprefix("batch-norm-")])
