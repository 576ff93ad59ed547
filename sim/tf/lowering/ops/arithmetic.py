"""Elementwise arithmetic, comparison, logic and conversion."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from tpusim.channels.findings import Code
from tpusim.devices.builder.arrays import bitcast, require_same_shape
from tpusim.devices.builder.ops import BuildError, Op, broadcast_shape
from tpusim.devices.hlo.elements import is_integer, limits
from tpusim.tf.lowering.rules import Call, Family, in_float32, require, widen

family = Family("Elementwise")


def exp(x: Op) -> Op:
    return x.map("exponential")


def expm1(x: Op) -> Op:
    return x.map("exponential-minus-one")


def log(x: Op) -> Op:
    return x.map("log")


def log1p(x: Op) -> Op:
    return x.map("log-plus-one")


def sqrt(x: Op) -> Op:
    return x.map("sqrt")


def sigmoid(x: Op) -> Op:
    return 1 / (1 + exp(-x))


def conjugate(x: Op) -> Op:
    return x.builder.binary("complex", x.map("real"), -x.map("imag")) if x.dtype.kind == "c" else x


def _with_sign_of(x: Op, magnitude: Op) -> Op:
    return (x < 0).where(-magnitude, magnitude)


def _cosine_from_sine(x: Op) -> Op:
    return sqrt((1 - x) * (1 + x))


def _asinh(x: Op) -> Op:
    a = abs(x)
    return _with_sign_of(x, (a > 1e9).where(log(a) + math.log(2), log1p(a + a * a / (1 + sqrt(1 + a * a)))))


def _sinh(x: Op) -> Op:
    large = exp(x - math.log(2)) - exp(-x - math.log(2))  # Halved first, so as not to overflow early.
    return (abs(x) < 1).where((expm1(x) - expm1(-x)) / 2, large)


def _rounded(opcode: str) -> Callable[[Op], Op]:
    return lambda x: x if is_integer(x.dtype) else x.map(opcode)


def _rounds_up(remainder: Op, y: Op) -> Op:
    """Where truncating division gave one more than flooring division would."""
    return remainder.ne(0) & (remainder < 0).ne(y < 0)


def _floor_divide(x: Op, y: Op) -> Op:
    return x / y - _rounds_up(x % y, y).astype(x.dtype) if is_integer(x.dtype) else (x / y).map("floor")


def _floor_modulo(x: Op, y: Op) -> Op:
    remainder = x % y
    return _rounds_up(remainder, y).where(remainder + y, remainder)


def _truncate_divide(x: Op, y: Op) -> Op:
    quotient = x / y
    return quotient if is_integer(x.dtype) else _with_sign_of(quotient, abs(quotient).map("floor"))


def _shift(x: Op, y: Op, opcode: str) -> Op:
    return x.builder.binary(opcode, x, y.maximum(0).minimum(x.dtype.itemsize * 8 - 1))


_EXACT: dict[str, Callable[..., Op]] = {
    "Abs ComplexAbs": abs,
    "Add AddV2": operator.add,
    "BitwiseAnd LogicalAnd": operator.and_,
    "BitwiseOr LogicalOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Ceil": _rounded("ceil"),
    "ClipByValue": lambda x, low, high: x.minimum(high).maximum(low),
    "Complex": lambda x, y: x.builder.binary("complex", x, y),
    "Conj": conjugate,
    "Cos": lambda x: x.map("cosine"),
    "Exp": exp,
    "Expm1": expm1,
    "Floor": _rounded("floor"),
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Imag": lambda x: x.map("imag"),
    "Invert LogicalNot": operator.invert,
    "IsFinite": lambda x: x.map("is-finite"),
    "IsInf": lambda x: abs(x).eq(math.inf),
    "IsNan": lambda x: x.ne(x),
    "LeftShift": lambda x, y: _shift(x, y, "shift-left"),
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Log": log,
    "Log1p": log1p,
    "Maximum": lambda x, y: x.maximum(y),
    "Minimum": lambda x, y: x.minimum(y),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "PopulationCount": lambda x: x.map("popcnt").astype(np.uint8),
    "Real": lambda x: x.map("real"),
    "RightShift": lambda x, y: _shift(x, y, f"shift-right-{'logical' if x.dtype.kind == 'u' else 'arithmetic'}"),
    "Rint Round": _rounded("round-nearest-even"),
    "Rsqrt": lambda x: x.map("rsqrt"),
    "Sign": lambda x: x.minimum(1) if x.dtype.kind == "u" else x.map("sign"),
    "Sin": lambda x: x.map("sine"),
    "Sqrt": sqrt,
    "Square": lambda x: x * x,
    "Sub": operator.sub,
    "Tan": lambda x: x.map("tan"),
    "Tanh": lambda x: x.map("tanh"),
}
_COMPOUND: dict[str, Callable[..., Op]] = {
    "Acos": lambda x: _cosine_from_sine(x).atan2(x),
    "Acosh": lambda x: (x > 1e9).where(log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))),
    "Angle": lambda x: x.map("imag").atan2(x.map("real")),
    "Asin": lambda x: x.atan2(_cosine_from_sine(x)),
    "Asinh": _asinh,
    "Atan": lambda x: x.atan2(1),
    "Atan2": lambda y, x: y.atan2(x),
    "Atanh": lambda x: (log1p(x) - log1p(-x)) / 2,
    "Cosh": lambda x: exp(x - math.log(2)) + exp(-x - math.log(2)),
    "DivNoNan": lambda x, y: y.eq(0).where(0, x / y),
    "Inv Reciprocal": lambda x: 1 / x,
    "InvGrad ReciprocalGrad": lambda y, dy: -dy * conjugate(y * y),
    "MulNoNan": lambda x, y: y.eq(0).where(0, x * y),
    "RsqrtGrad": lambda y, dy: dy * conjugate(y * y * y) / -2,
    "Sigmoid": sigmoid,
    "SigmoidGrad": lambda y, dy: dy * conjugate(y * (1 - y)),
    "Sinh": _sinh,
    "SqrtGrad": lambda y, dy: dy * 0.5 / conjugate(y),
    "SquaredDifference": lambda x, y: conjugate(difference := x - y) * difference,
    "TanhGrad": lambda y, dy: dy * conjugate(1 - y * y),
    "Xdivy": lambda x, y: x.eq(0).where(0, x / y),
    "Xlog1py": lambda x, y: x.eq(0).where(0, x * log1p(y)),
    "Xlogy": lambda x, y: x.eq(0).where(0, x * log(y)),
}
_DIVISIONS: dict[str, Callable[[Op, Op], Op]] = {
    "Div": operator.truediv,
    "FloorDiv": _floor_divide,
    "FloorMod": _floor_modulo,
    "Mod": operator.mod,
    "RealDiv": operator.truediv,
    "TruncateDiv": _truncate_divide,
    "TruncateMod": operator.mod,
}


def _as_it_is(formula: Callable[..., Op]) -> Callable[..., Op]:
    return lambda c, *inputs: formula(*inputs)


for _formulas, _as_rule in ((_EXACT, _as_it_is), (_COMPOUND, in_float32)):
    for _names, _formula in _formulas.items():
        family(*_names.split(), elementwise=True)(_as_rule(_formula))


@family(*_DIVISIONS, elementwise=True)
def divide(c: Call, x: Op, y: Op) -> Op:
    if is_integer(y.dtype) and x.size:
        c.check(lambda: y.eq(0), y, "integer division by zero", "guard the divisor")
    return _DIVISIONS[c.node.op](x, y)


@family("Pow", elementwise=True)
def power(c: Call, x: Op, y: Op) -> Op:
    if is_integer(y.dtype):
        c.check(lambda: y < 0, y, "an integer cannot be raised to the negative power {}", "cast it to a float")
    return x**y


@family("Equal", "NotEqual", strings=True, elementwise=True)
def equal(c: Call, x: Op, y: Op) -> Op:
    if not c.get("incompatible_shape_error", True):
        try:
            broadcast_shape(x, y)
        except BuildError:
            return c.result(c.node.op == "NotEqual")
    return x.eq(y) if c.node.op == "Equal" else x.ne(y)


@family("ApproximateEqual", elementwise=True)
def approximately_equal(c: Call, x: Op, y: Op) -> Op:
    return abs(x - y) < float(c["tolerance"])


def add_all(*terms: Op) -> Op:
    require_same_shape(*terms)
    return functools.reduce(operator.add, map(widen, terms)).astype(terms[0].dtype)


@family("AddN", "AccumulateNV2", elementwise=True)
def add_n(c: Call, *terms: Op) -> Op:
    return add_all(*terms)


@family("SelectV2", strings=True, elementwise=True)
def select(c: Call, condition: Op, x: Op, y: Op) -> Op:
    return condition.where(x, y)


@family("Select", strings=True)
def select_rows(c: Call, condition: Op, x: Op, y: Op) -> Op:
    require_same_shape(x, y)
    require(
        condition.shape in ((), x.shape[:1], x.shape),
        f"the condition {condition.type} must be a scalar, or match {x.type} or its first axis",
    )
    return condition.broadcast(x.shape, range(condition.rank)).where(x, y)


@family("Cast", elementwise=True)
def cast(c: Call, x: Op) -> Op:
    if c.dtype == np.bool_:
        return x if x.dtype == np.bool_ else x.ne(0)
    if x.dtype.kind == "c" and c.dtype.kind != "c":
        x = x.map("real")
    if c.get("Truncate") and "float" in x.dtype.name and "float" in c.dtype.name:
        x = _truncate_mantissa(x, c.dtype)
    return x.astype(c.dtype)


def _truncate_mantissa(x: Op, target: np.dtype[np.generic]) -> Op:
    dropped = max(limits(x.dtype).nmant - limits(target).nmant, 0)
    return x.ne(x).where(x, bitcast(bitcast(x, f"u{x.dtype.itemsize}") >> dropped << dropped, x.dtype))


def truth(x: Op) -> Op:
    """TensorFlow's rule: a scalar is true unless zero, and anything else unless empty."""
    if x.rank:
        return x.builder.constant(x.size > 0)
    require(
        not x.dtype.hasobject,
        "its predicate is a string, which a TPU core cannot hold",
        "use a boolean",
        Code.STRINGS_ON_CORE,
    )
    return x if x.dtype == np.bool_ else x.ne(0)


@family("ToBool")
def to_bool(c: Call, x: Op) -> Op:
    return truth(x)


@family("Bitcast")
def reinterpret(c: Call, x: Op) -> Op:
    return bitcast(x, c.dtype)


@family("CheckNumerics", "CheckNumericsV2", elementwise=True)
def check_numerics(c: Call, x: Op) -> Op:
    c.check(lambda: ~x.map("is-finite"), x, f"the tensor holds {{}}: {c.node.text('message')}")
    return x
