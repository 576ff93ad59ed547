"""The two executors against each other on special values, at sizes for which XLA:CPU takes different paths."""

import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest

from support.instructions import Listing, array, single
from support.special_values import assert_alike, special_floats
from tpusim.devices.executors import xla
from tpusim.devices.executors.numpy import compile_computation
from tpusim.devices.hlo.elements import DTYPES
from tpusim.devices.hlo.opcodes import BINARY, UNARY
from tpusim.devices.hlo.reader import parse_module
from tpusim.devices.hlo.types import ArrayType, flatten

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax
EXECUTORS = [compile_computation, xla.compile_computation]


def lowered(function, *arguments):
    traced = jax.jit(function, keep_unused=True).trace(*arguments)
    return parse_module(traced.lower(lowering_platforms=("tpu",)).compiler_ir("hlo").as_serialized_hlo_module_proto())


def assert_agree(computation, arguments, roundings=0):
    assert xla.supports(computation)
    root = computation.instructions[computation.root]
    found, expected = (flatten(make(computation)(arguments)) for make in EXECUTORS)
    for position, *pair in zip(root.operands, found, expected, strict=True):
        source = computation.instructions[position]
        assert_alike(*pair, f"{source.name} {source.type} {source.attrs}", roundings)


@pytest.mark.parametrize("name", ["F32", "F64", "BF16", "F16", "F8E4M3FN", "F8E5M2FNUZ"])
def test_every_elementwise_opcode(name):
    x, y = (each.ravel() for each in np.meshgrid(*[special_floats(DTYPES[name])] * 2))
    type_ = ArrayType.of(x)
    listing = Listing(type_, type_)
    zeros = listing("broadcast", type_, listing.constant(np.zeros((), x.dtype)), dimensions=())
    results = [
        listing(opcode, type_, *operands)
        for table, operands in ((UNARY, (0,)), (BINARY, (0, 1)))
        for opcode, kinds in table.items()
        if "f" in kinds and xla.supports(single(opcode, type_))
    ]
    results += [listing("abs", type_, 0), listing("clamp", type_, 1, 0, 1), listing("add", type_, 0, zeros)]
    targets = ("PRED", "S32", "F64", "F32", "BF16", "F16", "F8E5M2", "C64")
    results += [listing("convert", array(DTYPES[each], x.size), 0) for each in targets]
    for direction, (order, other) in itertools.product(("EQ", "NE", "LT"), (("", 1), ("", zeros), ("TOTALORDER", 1))):
        attrs = {"comparison_direction": direction, "comparison_type": order}
        results.append(listing("compare", array(bool, x.size), 0, other, **attrs))
    for exponent, mantissa in ((8, 7), (5, 2), (4, 3)):
        results.append(listing("reduce-precision", type_, 0, exponent_bits=exponent, mantissa_bits=mantissa))
    listing.tuple(*results)
    assert_agree(listing.done(), [x, y], 200 if x.itemsize >= 4 else 1)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rows", [200, 6000])
def test_extrema_sorts_and_scatters(dtype, rows):
    def program(x):
        places, lowest = np.array([0, 0, 1]), np.array(-np.inf, dtype)
        pooled, back = jax.vjp(lambda x: lax.reduce_window(x, lowest, lax.max, (1, 2), (1, 2), "VALID"), x)
        extrema = x.max(1), x.min(1), (-x).argmax(1), lax.cummax(x, 1), lax.cummin(x, 1, reverse=True)
        scattered = x.at[:, places].max(-x), x.at[:, places].min(-x)
        return *extrema, *scattered, pooled, back(x[:, 2:])[0], lax.sort(x), *lax.top_k(x, 2)

    x = np.random.default_rng(rows).choice(special_floats(dtype), (rows, 3))
    assert_agree(lowered(program, x).entry, [x])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.max(),
        lambda x: jax.nn.relu(x).sum(1),
        lambda x: jnp.minimum(jnp.tanh(x) * x + x, 1).mean(1),
        lambda x: jnp.maximum(x.sum(1), 1e-6),
        lambda x: jax.nn.softmax(x),
        lambda x: jax.nn.logsumexp(x, 1),
        lambda x: jnp.tanh(lax.cummax(x, 1)) * x.min(0) * x,
        lambda x: lax.cummax(x.reshape(-1), 0),
    ],
)
def test_a_large_reduction_keeps_a_nan_and_its_other_bits(function):
    x = np.random.default_rng(0).normal(size=(128, 128)).astype(np.float32)
    computation = lowered(function, x).entry
    kernel = xla.compile_computation(computation)
    assert_alike(kernel([x]), jax.jit(function)(x))
    x[3, 5] = np.nan
    expected = np.isnan(compile_computation(computation)([x]))
    assert expected.any()
    np.testing.assert_array_equal(np.isnan(kernel([x])), expected)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("function", "is_negative"),
    [
        (lambda x, y: jnp.maximum(x, y).min(1), lambda x, y: (x & y).any(1)),
        (lambda x, y: jnp.minimum(x, y).max(1), lambda x, y: (x | y).all(1)),
        (lambda x, y: (-x).max(1), lambda x, y: (~x).all(1)),
    ],
)
def test_zeros_keep_their_order_on_the_way_to_a_large_reduction(dtype, function, is_negative):
    signs = np.random.default_rng(0).random((2, 2**16, 3)) < 0.5
    zeros = list(np.where(signs, -0.0, 0.0).astype(dtype))
    found = xla.compile_computation(lowered(function, *zeros).entry)(zeros)
    assert_alike(found, np.where(is_negative(*signs), -0.0, 0.0).astype(dtype))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("floor", [0.0, -0.0, -np.inf])
@pytest.mark.parametrize("padding", ["VALID", [(0, 0), (2, 2), (0, 1), (0, 0)]])
def test_pooling_after_a_relu_keeps_special_values(dtype, floor, padding):
    def program(x):
        rectified, lowest = lax.max(x, np.array(floor, dtype)), np.array(-np.inf, dtype)
        return lax.reduce_window(rectified, lowest, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), padding), rectified.max(1)

    x = np.random.default_rng(0).choice(special_floats(dtype), (32, 6, 26, 32))
    assert_agree(lowered(program, x).entry, [x])


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_the_negation_of_an_extremum_keeps_the_sign_of_zero(dtype):
    def program(x):
        pooled = lax.reduce_window(x, np.array(-np.inf, dtype), lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return -pooled, -x.min(1)

    x = np.random.default_rng(0).choice(np.array([0.0, -0.0, 1, -1], dtype), (32, 6, 26, 32))
    assert_agree(lowered(program, x).entry, [x])


@pytest.mark.parametrize("size", [4, 2**17])
@pytest.mark.parametrize("function", [lambda x: lax.rem(x, 1.0), lambda x: abs(lax.complex(x, x))])
def test_no_operand_comes_back_as_a_subnormal(function, size):
    x = np.full(size, 1e-40, np.float32)
    for make in EXECUTORS:
        assert not np.asarray(make(lowered(function, x).entry)([x])).view(np.uint32).any()


def test_a_softmax_runs_once():
    x = np.ones((512, 512), np.float32)
    assert len(pickle.loads(xla.export_kernel(lowered(lambda x: jax.nn.softmax(x * 0.3), x).entry))) == 1


@pytest.mark.parametrize("make", EXECUTORS)
def test_constants_are_flushed(make):
    listing, type_ = Listing(), array("float32", 3)
    operands = [listing.constant(np.float32(each)) for each in ([1e-20, 1e-40, 3], [-1e-20, 1e10, 2])]
    listing("multiply", type_, *operands)
    assert_alike(make(listing.done())([]), np.float32([-0.0, 0, 6]))


@pytest.mark.parametrize("make", EXECUTORS)
@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.uint64])
def test_integer_powers_use_the_whole_exponent(make, dtype):
    limit = np.iinfo(dtype)
    pairs = list(itertools.product((0, 1, 2, 3, limit.max), (0, 5, 64, 65, limit.max)))
    x, y = np.array(pairs, dtype).T
    expected = np.array([pow(base, exponent, 2**limit.bits) for base, exponent in pairs], np.uint64).astype(dtype)
    assert_alike(make(single("power", *[ArrayType.of(x)] * 3))([x, y]), expected)


@pytest.mark.parametrize("make", EXECUTORS)
def test_complex_zeros(make):
    x = np.complex64([complex(-4, 0), complex(-4, -0.0), 0, 2j])
    type_ = ArrayType.of(x)
    assert make(single("sqrt", type_, type_))([x])[:2].tolist() == [2j, -2j]
    assert make(single("convert", array(bool, 4), type_))([x]).tolist() == [True, True, False, True]


def test_an_infinity_stays_in_its_group_of_a_ragged_product():
    x, cotangent = np.ones((4, 2), np.float32), np.float32([[1], [2], [np.inf], [4]])

    def gradient(x, cotangent):
        return jax.vjp(lambda w: lax.ragged_dot(x, w, jnp.array([2, 2])), jnp.ones((2, 2, 1)))[1](cotangent)[0]

    found = compile_computation(lowered(gradient, x, cotangent).entry)([x, cotangent])
    assert found[..., 0].tolist() == [[3, 3], [np.inf, np.inf]]
