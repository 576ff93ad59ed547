"""The matrix unit's rounding, and the types that a TPU refuses."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

from support.instructions import Listing, array, matrix_product, single
from tpusim.channels.faults import CompileError
from tpusim.devices.compiler.executable import compile_module
from tpusim.devices.compiler.precision import refuse_unsupported_types, round_like_tpu
from tpusim.devices.executors.numpy import compile_computation
from tpusim.devices.hardware.slices import find_slice
from tpusim.devices.hlo.ir import Module, Origin
from tpusim.devices.hlo.participants import Grid
from tpusim.devices.hlo.types import ArrayType

LEFT = np.float32([[0.3744, 0.1656], [0.4707, 0.1663]])
RIGHT = np.float32([[0.3946, 0.1186], [0.1569, 0.3145]])


def on_tpu(left, right, *settings):
    product = matrix_product(ArrayType.of(left), ArrayType.of(right), *settings)
    caller = single("call", product.result_type, *product.parameter_types, called=[product])
    return compile_computation(round_like_tpu(caller))([left, right])


def rounded(x, dtype=ml_dtypes.bfloat16):
    return x.astype(dtype).astype(np.float64)


def test_the_values_that_a_tpu_printed():
    """From https://github.com/jax-ml/jax/issues/9973."""
    assert_allclose(on_tpu(LEFT, RIGHT)[0, 0], 0.17405128, 1e-7)
    assert_allclose(on_tpu(LEFT, RIGHT, "HIGHEST")[0, 0], 0.17372088, 2e-7)


def test_a_product_with_a_vector_is_not_rounded():
    assert_allclose(on_tpu(LEFT[:1], RIGHT), LEFT[:1] @ RIGHT, 2e-7)
    assert_allclose(on_tpu(LEFT, RIGHT[:, :1]), LEFT @ RIGHT[:, :1], 2e-7)


@pytest.mark.parametrize("settings", [["HIGH"], ["DEFAULT", "ALG_DOT_BF16_BF16_F32_X3"]])
def test_three_passes(settings):
    a, b = rounded(LEFT), rounded(RIGHT)
    assert_allclose(on_tpu(LEFT, RIGHT, *settings), a @ b + rounded(LEFT - a) @ b + a @ rounded(RIGHT - b), 2e-7)
    assert np.isposinf(on_tpu(LEFT * np.inf, RIGHT, *settings)).all()


def test_complex_parts_are_rounded_apart():
    expected = (rounded(LEFT) + 1j * rounded(RIGHT)) @ rounded(RIGHT)
    assert_allclose(on_tpu(LEFT + 1j * RIGHT, RIGHT + 0j), expected, 2e-7)


def test_a_refusal_names_the_opcode_and_the_line():
    listing = Listing(array("float64", 8))
    listing("fft", array("complex128", 5), 0, fft_type="RFFT", fft_length=(8,))
    listing.instructions[-1] = replace(listing.instructions[-1], origin=Origin(source="script.py:8"))
    with pytest.raises(CompileError, match=r"fft.*script\.py:8.*complex128"):
        refuse_unsupported_types(Module("test", listing.done()))
    refuse_unsupported_types(Module("test", single("negate", array("float64"), array("float64"))))


@pytest.mark.parametrize(
    ("opcode", "attrs", "refused", "accepted"),
    [
        ("dot", {}, "int64", "float64"),
        ("dot", {}, "uint64", "uint32"),
        ("convolution", {}, "int64", "float64"),
        ("reduce-precision", {}, "float64", "float32"),
        ("custom-call", {"custom_call_target": "LuDecomposition"}, "float64", "float32"),
    ],
)
def test_gaps_in_the_emulation_of_64_bits_are_refused(opcode, attrs, refused, accepted):
    def module(dtype):
        return Module("test", single(opcode, array(dtype, 2, 2), array(dtype, 2, 2), **attrs))

    with pytest.raises(CompileError, match=f"has no .* for {refused}"):
        refuse_unsupported_types(module(refused))
    refuse_unsupported_types(module(accepted))


@pytest.mark.parametrize(
    "algorithm", ["TF32_TF32_F32", "TF32_TF32_F32_X3", "F16_F16_F32", "BF16_BF16_F32_X9", "ANY_F8_ANY_F8_F32"]
)
def test_a_gpu_s_dot_algorithm_is_refused(algorithm):
    def module(algorithm):
        return Module("test", matrix_product(*[array("float32", 2, 2)] * 2, algorithm=algorithm))

    with pytest.raises(CompileError, match=f"no dot algorithm {algorithm}"):
        refuse_unsupported_types(module(f"ALG_DOT_{algorithm}"))
    refuse_unsupported_types(module("ALG_DOT_BF16_BF16_F32_X6"))


def test_the_bits_of_a_float64_are_refused_unless_the_program_is_from_a_recording():
    def compile_bitcast(source, target, precision="tpu", has_run=False):
        module = Module("test", single("bitcast-convert", array(target, 2), array(source, 2)))
        compile_module(module, Grid(1), find_slice("v5e-1"), executor="numpy", precision=precision, has_run=has_run)

    with pytest.raises(CompileError, match="from float64 to int64, which nextafter"):
        compile_bitcast("float64", "int64")
    compile_bitcast("float64", "int64", has_run=True)
    compile_bitcast("float64", "int64", precision="exact")
    compile_bitcast("uint64", "float64")
    compile_bitcast("float32", "int32")
