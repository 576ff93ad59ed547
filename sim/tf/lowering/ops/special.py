"""The error function and the gamma function, with their relatives."""

import functools
import math
from collections.abc import Callable

from tpusim.devices.builder.ops import Op
from tpusim.tf.lowering.ops.arithmetic import exp, log, log1p, sqrt
from tpusim.tf.lowering.rules import Family, in_float32

family = Family("Special functions")

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
_SHIFT = 8  # From here up, Stirling's series with those terms is exact to float64.


def erfc(x: Op) -> Op:
    """1 - erf(x) cancels in the tail, where Laplace's continued fraction converges quickly."""
    start, terms = (2.5, 40) if x.dtype.itemsize == 8 else (1.5, 20)
    fraction = x
    for k in range(terms, 0, -1):
        fraction = x + k / 2 / fraction
    return (x > start).where(exp(-x * x) / (fraction * math.sqrt(math.pi)), 1 - x.map("erf"))


def _inverse_erf(x: Op, tail: Op) -> Op:
    """`tail` is 1 - |x|, without its rounding. Halley's method refines Winitzki's approximation."""
    size, a = abs(x), 0.147
    logarithm = (size < 0.5).where(log1p(-x * x), log(tail * (1 + size)))
    middle = 2 / (math.pi * a) + logarithm / 2
    y = sqrt(sqrt(middle * middle - logarithm / a) - middle)
    y = (size < 0.1).where(size, y)
    for _ in range(3 if x.dtype.itemsize == 8 else 2):
        step = (size < 0.5).where(y.map("erf") - size, tail - erfc(y)) * exp(y * y) * (math.sqrt(math.pi) / 2)
        y -= step / (1 + y * step)
    return tail.eq(0).where(math.inf, y) * x.map("sign")


def normal_quantile(p: Op) -> Op:
    return _inverse_erf(2 * p - 1, 2 * p.minimum(1 - p)) * math.sqrt(2)


def _series(z: Op, coefficient: Callable[[int, float], float]) -> Op:
    """The sum over n = 2, 4, ... of coefficient(n, Bn) / z^n."""
    inverse_square, total = 1 / (z * z), z.like(0)
    for k, bernoulli in reversed(list(enumerate(_BERNOULLI, 1))):
        total = (total + coefficient(2 * k, bernoulli)) * inverse_square
    return total


def _reflected(x: Op) -> tuple[Op, Op]:
    """x or 1 - x, whichever is at least a half; and pi times the distance from x to the nearest integer."""
    return (x < 0.5).where(1 - x, x), (x - x.map("round-nearest-even")) * math.pi


def _log_gamma(x: Op) -> Op:
    y, angle = _reflected(x)
    z = y + _SHIFT
    ratio = functools.reduce(Op.__mul__, ((y + k) / z for k in range(_SHIFT)))
    value = (
        (y - 0.5) * log(z) - z - log(ratio) + math.log(2 * math.pi) / 2 + z * _series(z, lambda n, b: b / n / (n - 1))
    )
    value = (x < 0.5).where(math.log(math.pi) - log(abs(angle.map("sine"))) - value, value)
    return abs(x).eq(math.inf).where(math.inf, (x.eq(1) | x.eq(2)).where(0, value))


def _digamma(x: Op) -> Op:
    y, angle = _reflected(x)
    z = y + _SHIFT
    value = log(z) - 0.5 / z - _series(z, lambda n, b: b / n)
    for k in range(_SHIFT):
        value -= 1 / (y + k)
    return (x < 0.5).where(angle.eq(0).where(math.nan, value - math.pi / angle.map("tan")), value)


_FUNCTIONS: dict[str, Callable[[Op], Op]] = {
    "Digamma": _digamma,
    "Erf": lambda x: x.map("erf"),
    "Erfc": erfc,
    "Erfinv": lambda x: _inverse_erf(x, 1 - abs(x)),
    "Lgamma": _log_gamma,
    "Ndtri": normal_quantile,
}
for _name, _formula in _FUNCTIONS.items():
    family(_name, elementwise=True)(in_float32(_formula))
