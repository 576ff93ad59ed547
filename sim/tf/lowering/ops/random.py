"""Random numbers. The stateless ops use Philox as TensorFlow's CPU kernels do."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpusim.devices.builder import arrays as hlo
from tpusim.devices.builder.ops import Op
from tpusim.devices.builder.reductions import reduce, sort_by_key
from tpusim.devices.hlo.elements import limits
from tpusim.devices.hlo.types import ArrayType
from tpusim.tf.lowering.ops.arithmetic import log, sqrt
from tpusim.tf.lowering.ops.special import normal_quantile
from tpusim.tf.lowering.rules import Call, Family, NotBuiltIn, require, require_rank, scalar, widen
from tpusim.tf.lowering.values import Variable

family = Family("Random numbers")

_PHILOX, _THREEFRY = 1, 2
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_SEED_SCRAMBLER = 0x02461E293EC8F720
_BELOW_MINUS_TWO = math.erfc(math.sqrt(2)) / 2  # The share of a normal distribution that truncation cuts off each end.


def _computed_in(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype == np.float64 else np.dtype(np.float32)


def _draw(c: Call, distribution: str, shape: Sequence[int], dtype: np.dtype[Any]) -> Op:
    """Uniform in [0, 1), or standard normal. A core has an opcode for it; the host passes the numbers in."""
    type_, host = ArrayType(dtype, tuple(shape)), c.program.host
    if host is None:
        bounds = [c.builder.constant(bound, dtype) for bound in (0, 1)]
        return c.builder.emit("rng", bounds, {"distribution": distribution}, stated=type_)
    numbers = c.builder.parameter(len(host.values) + len(host.draws), type_)
    host.draws.append((distribution, numbers))
    return numbers


def _truncated_normal(uniform: Op) -> Op:
    return normal_quantile(uniform * (1 - 2 * _BELOW_MINUS_TWO) + _BELOW_MINUS_TWO).maximum(-2).minimum(2)


@family("RandomUniform")
def uniform(c: Call, shape: Op) -> Op:
    numbers = _draw(c, "RNG_UNIFORM", c.sizes(shape), _computed_in(c.dtype))
    if numbers.dtype != c.dtype:  # Rounding to the nearest could give 1.
        steps = 2 ** limits(c.dtype).nmant
        numbers = (numbers * steps).map("floor") / steps
    return numbers.astype(c.dtype)


@family("RandomStandardNormal")
def normal(c: Call, shape: Op) -> Op:
    return _draw(c, "RNG_NORMAL", c.sizes(shape), _computed_in(c.dtype)).astype(c.dtype)


@family("TruncatedNormal")
def truncated_normal(c: Call, shape: Op) -> Op:
    return _truncated_normal(_draw(c, "RNG_UNIFORM", c.sizes(shape), _computed_in(c.dtype))).astype(c.dtype)


def _in_range(c: Call, bits: Op, low: Op, high: Op) -> Op:
    low, high = scalar(low), scalar(high)
    if bits.size:
        c.check(lambda: low >= high, high, "maxval, which is {}, must be greater than minval")
    return hlo.bitcast(bits % hlo.bitcast(high - low, bits.dtype), c.dtype) + low


@family("RandomUniformInt")
def uniform_integers(c: Call, shape: Op, low: Op, high: Op) -> Op:
    unsigned = np.dtype(f"u{c.dtype.itemsize}")
    numbers = _draw(c, "RNG_UNIFORM", (*c.sizes(shape), unsigned.itemsize // 2), np.dtype(np.float32))
    return _in_range(c, hlo.bitcast((numbers * 2**16).astype(np.uint16), unsigned), low, high)


@family("RandomShuffle", strings=True)
def shuffle(c: Call, x: Op) -> Op:
    if not x.rank:
        return x
    order = c.builder.iota(x.shape[:1], 0)
    for _ in range(2):  # One round would leave rows with equal keys in their order.
        _, order = sort_by_key(_draw(c, "RNG_UNIFORM", order.shape, np.dtype(np.float32)), order, 0, Op.__lt__)
    return hlo.gather(x, hlo.expand(order, 1), [0])


@family("Multinomial", "StatelessMultinomial")
def categorical(c: Call, logits: Op, count: Op, seed: Op | None = None) -> Op:
    require_rank(logits, 2, 2)
    logits = widen(logits)
    shape = (logits.shape[0], *c.sizes(scalar(count)), logits.shape[1])
    if seed:
        numbers = _unit_interval(*_key_and_counter(seed), math.prod(shape), logits.dtype).reshape(shape)
    else:
        numbers = _draw(c, "RNG_UNIFORM", shape, logits.dtype)
    scores = hlo.expand(logits, 1) - log(-log(numbers))  # The largest, after Gumbel noise, is a sample.
    is_best = scores.eq(reduce(scores, "maximum", [2], keep_dims=True))
    return reduce(is_best.where(c.builder.iota(shape, 2, c.dtype), shape[2]), "minimum", [2])


def _halves(x: Op) -> tuple[Op, Op]:
    return x.astype(np.uint32), (x >> 32).astype(np.uint32)


def _advanced(counter: Op, steps: Op) -> tuple[Op, Op]:
    """The low and high words of a 128-bit counter, after adding `steps`."""
    low, high = hlo.unstack(counter)[:2]
    return low + steps, high + (low + steps < low).astype(np.uint64)


def _philox(key: Op, counter: Op, count: int) -> Op:
    """`count` uint32 words of Philox 4x32-10."""
    require(counter.rank == 1 and counter.size >= 2, f"the counter {counter.type} must have two elements")
    blocks = -(-count // 4)
    words = [half for x in _advanced(counter, key.builder.iota([blocks], 0, np.uint64)) for half in _halves(x)]
    keys = list(_halves(scalar(key)))
    for _ in range(10):
        (low0, high0), (low1, high1) = (_halves(words[2 * i].astype(np.uint64) * _MULTIPLIERS[i]) for i in (0, 1))
        words = [high1 ^ words[1] ^ keys[0], low1, high0 ^ words[3] ^ keys[1], low0]
        keys = [keys[i] + _KEY_STEPS[i] for i in (0, 1)]
    return hlo.take_range(hlo.stack(words, 1).reshape([4 * blocks]), 0, 0, count)


def _key_and_counter(seed: Op) -> tuple[Op, Op]:
    require(seed.shape == (2,), f"the seed {seed.type} must have two elements")
    counter = hlo.bitcast(seed.astype(np.int64), np.uint64)
    key, high = hlo.unstack(_bits(counter.like(_SEED_SCRAMBLER), counter, 2, 8))
    return key.reshape([1]), hlo.stack([high.like(0), high])


def _bits(key: Op, counter: Op, count: int, itemsize: int) -> Op:
    if itemsize < 8:
        return _philox(key, counter, count).astype(f"u{itemsize}")
    return hlo.bitcast(_philox(key, counter, 2 * count).reshape([count, 2]), np.uint64)


def _unit_interval(key: Op, counter: Op, count: int, dtype: np.dtype[Any]) -> Op:
    """Random bits as the mantissa of a number in [1, 2), less one."""
    bits = _bits(key, counter, count, dtype.itemsize)
    if dtype.itemsize == 8:
        bits = bits << 32 | bits >> 32
    one = np.ones((), dtype).view(bits.dtype)
    return hlo.bitcast(bits & 2 ** limits(dtype).nmant - 1 | int(one), dtype) - 1


def _box_muller(key: Op, counter: Op, count: int, dtype: np.dtype[Any]) -> Op:
    pairs = -(-count // 2)
    first, second = hlo.unstack(_unit_interval(key, counter, 2 * pairs, dtype).reshape([pairs, 2]), 1)
    radius, angle = sqrt(-2 * log(first.maximum(1e-7))), second * (2 * math.pi)
    both = hlo.stack([angle.map("sine") * radius, angle.map("cosine") * radius], 1)
    return hlo.take_range(both.reshape([2 * pairs]), 0, 0, count)


def _require_philox(c: Call, algorithm: Op) -> None:
    if (number := c.known(scalar(algorithm))) is not None and number == _THREEFRY:
        raise NotBuiltIn("the ThreeFry algorithm")


_STATELESS = ("RandomUniform", "RandomNormal", "TruncatedNormal", "RandomUniformInt", "RandomUniformFullInt")


@family(*(f"Stateless{kind}{version}" for kind in _STATELESS for version in ("", "V2")))
def stateless(c: Call, shape: Op, *inputs: Op) -> Op:
    if c.node.op.endswith("V2"):
        key, counter, algorithm, *bounds = inputs
        _require_philox(c, algorithm)
    else:
        (key, counter), bounds = _key_and_counter(inputs[0]), list(inputs[1:])
    sizes = c.sizes(shape)
    count = math.prod(sizes)
    match c.node.op.removeprefix("Stateless").removesuffix("V2"):
        case "RandomUniform":
            numbers = _unit_interval(key, counter, count, c.dtype)
        case "RandomNormal":
            numbers = _box_muller(key, counter, count, _computed_in(c.dtype))
        case "TruncatedNormal":
            numbers = _truncated_normal(_unit_interval(key, counter, count, _computed_in(c.dtype)))
        case _:
            bits = _bits(key, counter, count, c.dtype.itemsize)
            numbers = _in_range(c, bits, *bounds) if bounds else hlo.bitcast(bits, c.dtype)
    return numbers.astype(c.dtype).reshape(sizes)


@family("StatelessRandomGetKeyCounter", "StatelessRandomGetKeyCounterAlg")
def expand_seed(c: Call, seed: Op) -> list[Op]:
    return [*_key_and_counter(seed), c.builder.constant(_PHILOX, np.int32)][: len(c.node.dtypes)]


@family("StatelessRandomGetAlg")
def default_algorithm(c: Call) -> Op:
    return c.result(_PHILOX)


@family("RngReadAndSkip", variables=1)
def read_and_skip(c: Call, generator: Variable, algorithm: Op, count: Op) -> Op:
    _require_philox(c, algorithm)
    state = generator.read()
    require(state.shape == (3,), f"the generator's state {state.type} must have three elements")
    words = hlo.bitcast(state, np.uint64)
    counter = _advanced(words, scalar(count).astype(np.uint64) * 256)  # TensorFlow reserves 256 blocks per number.
    generator.value = hlo.bitcast(hlo.stack([*counter, hlo.unstack(words)[2]]), state.dtype)
    return state
