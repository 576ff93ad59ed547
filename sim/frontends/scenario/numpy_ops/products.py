"""Matrix products."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from tpusim.frontends.scenario.numpy_ops.elementwise import at_least
from tpusim.frontends.scenario.tensor import Tensor, apply, as_tensor, cast, promoted
from tpusim.frontends.scenario.values import INTEGER


def _matmul(a: Any, b: Any) -> Tensor:
    left, right = promoted(a, b)
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[-min(2, right.ndim)]:
        raise ValueError(f"the shapes {left.shape} and {right.shape} do not line up")
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    rows, columns = left.shape[-2:-1], right.shape[-1:] if right.ndim > 1 else ()
    matrices = (left if rows else left[None, :], right if columns else right[:, None])
    product = apply("BatchMatMulV2" if batch else "MatMul", *(at_least(INTEGER, each) for each in matrices))
    return cast(product, left.dtype).reshape((*batch, *rows, *columns))


def _dot(a: Any, b: Any) -> Any:
    left, right = promoted(a, b)
    if right.ndim > 2 and left.ndim > 1:
        raise ValueError("a stack of matrices on the right cannot be traced. Use np.matmul or np.einsum")
    return _matmul(left, right) if left.ndim and right.ndim else left * right


def _einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Tensor:
    if not isinstance(subscripts, str) or len(operands) > 2:
        raise ValueError("it takes an equation and one or two operands in a step. Chain several calls")
    equation = subscripts.replace(" ", "")
    if "->" not in equation:
        once = sorted(letter for letter in equation if letter.isalpha() and equation.count(letter) == 1)
        equation += "->" + "..." * ("..." in equation) + "".join(once)
    return apply("Einsum", *promoted(*operands), equation=equation.encode(), N=len(operands))


IMPLEMENTATIONS: Mapping[Any, Callable[..., Any]] = MappingProxyType(
    {
        np.dot: _dot,
        np.einsum: _einsum,
        np.matmul: _matmul,
        np.outer: lambda a, b: as_tensor(a).reshape(-1, 1) * as_tensor(b).reshape(1, -1),
    }
)
