"""Functions that work element by element."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from tpusim.frontends.scenario.tensor import Tensor, apply, as_tensor, cast, promoted
from tpusim.frontends.scenario.values import BOOL, COMPLEX, INTEGER, REAL, category, is_weak, promote
from tpusim.tf.graph.dtypes import DType


def at_least(minimum: int, tensor: Tensor) -> Tensor:
    """The tensor, converted to the default type of that category if its own comes before it."""
    return cast(tensor, promote([tensor.dtype], [(False, 0, 0.0)[minimum]]))


def _operands(*operands: Any) -> list[Tensor]:
    tensors = promoted(*operands)
    try:
        np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    except ValueError:
        raise ValueError(f"the shapes {' and '.join(str(each.shape) for each in tensors)} do not broadcast") from None
    return tensors


def _numeric(op: str, minimum: int, *operands: Any) -> Tensor:
    return apply(op, *(at_least(minimum, tensor) for tensor in _operands(*operands)))


def _logical(op: str, *operands: Any) -> Tensor:
    return apply(op, *_operands(*(cast(as_tensor(each), np.dtype(bool)) for each in operands)), T=None)


def _numeric_or_logical(op: str, logical_op: str, *operands: Any) -> Tensor:
    tensors = _operands(*operands)
    return _logical(logical_op, *tensors) if tensors[0].dtype == bool else apply(op, *tensors)


def _bitwise(op: str, of_booleans: Callable[..., Any] | None, *operands: Any) -> Any:
    tensors = _operands(*operands)
    if category(tensors[0].dtype) > INTEGER:
        raise TypeError(f"it needs integers or booleans, not {tensors[0].dtype}")
    return of_booleans(*tensors) if of_booleans and tensors[0].dtype == bool else _numeric(op, INTEGER, *tensors)


def _rounding(op: str, x: Any) -> Tensor:
    tensor = as_tensor(x)
    return tensor if category(tensor.dtype) < REAL else apply(op, tensor)


def _absolute(x: Any) -> Tensor:
    tensor = as_tensor(x)
    if category(tensor.dtype) == COMPLEX:
        return apply("ComplexAbs", tensor, Tout=DType.of(np.finfo(tensor.dtype).dtype))
    return tensor if tensor.dtype.kind in "bu" else apply("Abs", tensor)


def _power(base: Any, exponent: Any) -> Tensor:
    if is_weak(exponent) and exponent == 2:
        return _numeric("Square", REAL if isinstance(exponent, float) else INTEGER, base)
    return _numeric("Pow", INTEGER, base, exponent)


def _round(a: Any, decimals: int = 0) -> Any:
    tensor = as_tensor(a)
    if category(tensor.dtype) == COMPLEX:
        real = DType.of(np.finfo(tensor.dtype).dtype)
        parts = (_round(apply(op, tensor, Tout=real), decimals) for op in ("Real", "Imag"))
        return apply("Complex", *parts, Tout=DType.of(tensor.dtype))
    if decimals == 0 or (decimals > 0 and category(tensor.dtype) < REAL):
        return _rounding("Round", tensor)
    return cast(_rounding("Round", tensor * 10.0**decimals) / 10.0**decimals, tensor.dtype)


def _logaddexp(a: Any, b: Any) -> Tensor:
    left, right = (at_least(REAL, tensor) for tensor in _operands(a, b))
    # Equal infinities have no difference, so equal operands go their own way.
    return _where(left == right, left + math.log(2), np.maximum(left, right) + np.log1p(np.exp(-abs(left - right))))


def _where(condition: Any, x: Any = None, y: Any = None) -> Tensor:
    if x is None or y is None:
        raise TypeError("the number of matches depends on data. Pass x and y, or use outside_compilation")
    mask, (left, right) = cast(as_tensor(condition), np.dtype(bool)), _operands(x, y)
    np.broadcast_shapes(mask.shape, left.shape, right.shape)
    return apply("SelectV2", mask, left, right, T=DType.of(left.dtype))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    result = as_tensor(a)
    for bound, limit in ((a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum)):
        result = result if bound is None else limit(result, bound)
    return result


_OF_REALS = {
    np.arccos: "Acos",
    np.arccosh: "Acosh",
    np.arcsin: "Asin",
    np.arcsinh: "Asinh",
    np.arctan: "Atan",
    np.arctan2: "Atan2",
    np.arctanh: "Atanh",
    np.cos: "Cos",
    np.cosh: "Cosh",
    np.divide: "RealDiv",
    np.exp: "Exp",
    np.expm1: "Expm1",
    np.isfinite: "IsFinite",
    np.isinf: "IsInf",
    np.isnan: "IsNan",
    np.log: "Log",
    np.log1p: "Log1p",
    np.reciprocal: "Reciprocal",
    np.rint: "Rint",
    np.sin: "Sin",
    np.sinh: "Sinh",
    np.sqrt: "Sqrt",
    np.tan: "Tan",
    np.tanh: "Tanh",
}
_OF_NUMBERS = {
    np.floor_divide: "FloorDiv",
    np.greater: "Greater",
    np.greater_equal: "GreaterEqual",
    np.less: "Less",
    np.less_equal: "LessEqual",
    np.negative: "Neg",
    np.remainder: "FloorMod",
    np.sign: "Sign",
    np.square: "Square",
    np.subtract: "Sub",
}

IMPLEMENTATIONS: Mapping[Any, Callable[..., Any]] = MappingProxyType(
    {
        **{ufunc: partial(_numeric, op, REAL) for ufunc, op in _OF_REALS.items()},
        **{ufunc: partial(_numeric, op, INTEGER) for ufunc, op in _OF_NUMBERS.items()},
        np.absolute: _absolute,
        np.add: partial(_numeric_or_logical, "AddV2", "LogicalOr"),
        np.bitwise_and: partial(_bitwise, "BitwiseAnd", np.logical_and),
        np.bitwise_or: partial(_bitwise, "BitwiseOr", np.logical_or),
        np.bitwise_xor: partial(_bitwise, "BitwiseXor", np.not_equal),
        np.ceil: partial(_rounding, "Ceil"),
        np.clip: _clip,
        np.equal: partial(_numeric, "Equal", BOOL),
        np.exp2: lambda x: _power(2.0, x),
        np.floor: partial(_rounding, "Floor"),
        np.invert: partial(_bitwise, "Invert", np.logical_not),
        np.left_shift: partial(_bitwise, "LeftShift", None),
        np.log10: lambda x: np.log(x) / math.log(10),
        np.log2: lambda x: np.log(x) / math.log(2),
        np.logaddexp: _logaddexp,
        np.logical_and: partial(_logical, "LogicalAnd"),
        np.logical_not: partial(_logical, "LogicalNot"),
        np.logical_or: partial(_logical, "LogicalOr"),
        np.logical_xor: lambda a, b: _logical("LogicalNot", a) != _logical("LogicalNot", b),
        np.maximum: partial(_numeric_or_logical, "Maximum", "LogicalOr"),
        np.minimum: partial(_numeric_or_logical, "Minimum", "LogicalAnd"),
        np.multiply: partial(_numeric_or_logical, "Mul", "LogicalAnd"),
        np.not_equal: partial(_numeric, "NotEqual", BOOL),
        np.positive: as_tensor,
        np.power: _power,
        np.right_shift: partial(_bitwise, "RightShift", None),
        np.round: _round,
        np.where: _where,
    }
)
