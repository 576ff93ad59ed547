"""Subnormals and signed zeros on the NumPy executor and in collectives, against exact answers."""

import threading

import ml_dtypes
import numpy as np
import pytest

import tpusim
from support.instructions import Listing, array, binary, matrix_product, run, single, window
from support.special_values import assert_alike
from tpusim.channels.faults import RuntimeFault
from tpusim.devices.core import collectives
from tpusim.devices.executors import float_mode
from tpusim.devices.executors.numpy import compile_computation
from tpusim.devices.hlo.types import ArrayType

FLUSHED = [np.float32, np.float64, ml_dtypes.bfloat16]
ONE_BY_ONE = {
    "update_window_dims": (),
    "inserted_window_dims": (0,),
    "scatter_dims_to_operand_dims": (0,),
    "index_vector_dim": 1,
    "input_batching_dims": (),
    "scatter_indices_batching_dims": (),
}


@pytest.fixture(autouse=True, params=["in the processor's mode", "by hand"])
def flushing(request, monkeypatch):
    if request.param == "by hand":
        monkeypatch.setattr(float_mode, "_find_switch", lambda: None)


def keeps_subnormals():
    return (np.float32([1e-20]) * np.float32(1e-20)).view(np.uint32)[0] != 0


def elementwise(opcode, *operands):
    return run(opcode, ArrayType.of(operands[0]), *operands)


def scatter(opcode, target, places, updates):
    called = [binary(opcode, target.dtype)]
    type_ = ArrayType.of(target)
    return run("scatter", type_, target, np.int32(places), updates, called=called, scatter_dimension_numbers=ONE_BY_ONE)


@pytest.mark.parametrize("dtype", FLUSHED)
@pytest.mark.parametrize("copies", [1, 3000])
def test_operands_and_results_are_flushed(dtype, copies):
    least = float(ml_dtypes.finfo(dtype).smallest_normal)
    for opcode, operands, expected in [
        ("multiply", ([least, -least, least / 2], [0.5, 0.5, 8]), [0, -0.0, 0]),
        ("add", ([least / 2, 1.5 * least, least], [least / 2, -least, least / 2]), [0, 0, least]),
        ("divide", ([1, -least], [least / 2, 4]), [np.inf, -0.0]),
        ("power", ([least / 2, 0], [-0.5, least / 2]), [np.inf, 1]),
        ("maximum", ([least / 2, -least / 2], [-1, -1]), [0, -0.0]),
        ("log", ([least / 2],), [-np.inf]),
        ("cbrt", ([-least / 2],), [-0.0]),
        ("ceil", ([least / 2],), [0]),
        ("sign", ([-least / 2],), [-0.0]),
        ("exponential", ([np.log(least) - 2],), [0]),
        ("negate", ([least / 2],), [-least / 2]),
        ("abs", ([-least / 2],), [least / 2]),
    ]:
        *arrays, expected = (np.tile(np.array(each, dtype), copies) for each in (*operands, expected))
        assert_alike(elementwise(opcode, *arrays), expected, opcode)


@pytest.mark.parametrize("dtype", FLUSHED)
def test_sums_products_and_comparisons_take_a_subnormal_for_zero(dtype):
    tiny, zero = np.full(8, ml_dtypes.finfo(dtype).smallest_normal / 2, dtype), np.zeros((), dtype)
    zeros, add = np.zeros(8, dtype), [binary("add", dtype)]
    assert_alike(run("reduce", array(dtype), tiny, zero, called=add, dimensions=(0,)), zero)
    assert_alike(run("reduce-window", array(dtype, 8), tiny, zero, called=add, window=window(8, low=7)), zeros)
    assert_alike(scatter("add", tiny[:2], [0] * 8, tiny), np.array([0, tiny[0]], dtype))
    assert_alike(collectives._reduce(add[0], [tiny] * 4), zeros)
    assert run("compare", array(bool, 8), tiny, zeros, comparison_direction="EQ", comparison_type="").all()
    assert not run("convert", array(bool, 8), tiny).any()
    square = array(dtype, 2, 2)
    product = compile_computation(matrix_product(square, square))
    assert_alike(product([tiny[:4].reshape(2, 2), np.full((2, 2), 1024, dtype)]), np.zeros((2, 2), dtype))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_narrower_exponents_keep_their_subnormals(dtype):
    tiny = np.array([ml_dtypes.finfo(dtype).smallest_subnormal], dtype)
    assert elementwise("add", tiny, tiny).astype(float) == 2 * tiny.astype(float) > 0


def test_complex_parts_and_conversions():
    assert_alike(elementwise("multiply", np.complex64([1e-20 + 1j]), np.complex64([1e-20])), np.complex64([1e-20j]))
    quotient = elementwise("divide", np.complex64([2.0**100]), np.complex64([2.0**127]))
    assert_alike(quotient, np.complex64([2.0**-27]))
    assert_alike(run("convert", array("float32", 1), np.float64([-1e-40])), np.float32([-0.0]))
    assert_alike(run("convert", array("float64", 1), np.float32([1e-40])), np.float64([0]))
    assert run("convert", array("float64", 1), np.uint8([0]).view(ml_dtypes.float8_e8m0fnu)) == 2.0**-127


def test_moving_keeps_the_bits():
    x = np.float32([1e-40, -0.0, -1e-45])
    assert_alike(run("reverse", ArrayType.of(x), x, dimensions=(0,)), x[::-1])
    assert_alike(run("select", ArrayType.of(x), np.ones(3, bool), x, -x), x)
    assert_alike(run("bitcast-convert", array("uint32", 3), x), x.view(np.uint32))


def test_folded_constants_are_flushed():
    listing = Listing()
    listing("multiply", array("float32"), *[listing.constant(np.float32(1e-20))] * 2)
    assert_alike(compile_computation(listing.done())([]), np.float32(0))


@pytest.mark.parametrize("dtype", [*FLUSHED, np.float16, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize(("opcode", "winner"), [("maximum", 0.0), ("minimum", -0.0)])
@pytest.mark.parametrize("length", [2, 5000])
def test_one_zero_wins_wherever_it_stands(dtype, opcode, winner, length):
    called, start = [binary(opcode, dtype)], np.array(-np.inf if opcode == "maximum" else np.inf, dtype)
    losers, won = np.full(length, -winner, dtype), np.array(winner, dtype)
    for place in (0, length // 2, length - 1):
        x = losers.copy()
        x[place] = winner
        assert_alike(elementwise(opcode, x, losers), x)
        assert_alike(elementwise(opcode, losers, x), x)
        assert_alike(run("reduce", array(dtype), x, start, called=called, dimensions=(0,)), won)
        running = run("reduce-window", ArrayType.of(x), x, start, called=called, window=window(length, low=length - 1))
        assert_alike(running, np.where(np.arange(length) < place, losers, won))
        assert_alike(run("reduce-window", array(dtype, 1), x, start, called=called, window=window(length)), won[None])
        assert_alike(scatter(opcode, losers[:2], [0] * length, x), np.array([winner, -winner], dtype))
        assert_alike(collectives._reduce(called[0], [losers, x, losers]), x)
    assert_alike(run("reduce", array(dtype), losers, start, called=called, dimensions=(0,)), losers[0])


def test_other_signs_of_zero():
    zeros = np.float32([0.0, -0.0])
    assert_alike(run("clamp", array("float32", 2), np.float32(0), zeros, np.float32(1)), np.float32([0, 0]))
    assert_alike(run("clamp", array("float32", 2), np.float32(-1), zeros, np.float32(-0.0)), -np.float32([0, 0]))
    total = run("reduce", array("float32"), -abs(zeros), zeros[1], called=[binary("add", "f")], dimensions=(0,))
    assert_alike(total, zeros[1])
    assert_alike(elementwise("power", np.float32(-np.inf), np.float32(0.5)), np.float32(np.inf))


def test_the_mode_ends_with_a_kernel_that_raises():
    x = array("float32", 4)
    cut = compile_computation(single("set-dimension-size", x, x, array("int32"), dimensions=(0,)))
    with pytest.raises(RuntimeFault):
        cut([np.ones(4, np.float32), np.int32(2)])
    assert keeps_subnormals()


@pytest.mark.parametrize("size", [4, 600_000])
def test_the_script_and_its_callbacks_keep_their_mode(size):
    seen = []

    def look(x):
        thread = threading.Thread(target=lambda: seen.append(keeps_subnormals()))
        thread.start()
        thread.join()
        seen.append(keeps_subnormals())
        return x

    with tpusim.Simulator("v5e-1", engine="local", executor="numpy") as sim:
        step = tpusim.replicate(sim)(lambda x: tpusim.outside_compilation(look, x * x, returns=x))
        assert not step(np.full((1, size), 1e-20, np.float32)).any()
    assert seen == [True, True]
    assert keeps_subnormals()
