"""The XLA executor's faster ways with pooling and convolutions."""

import pickle

import ml_dtypes
import numpy as np
import pytest

from tpusim.devices.executors import numpy as numpy_executor
from tpusim.devices.executors import xla
from tpusim.devices.executors.jaxlib_client import shared_clients
from tpusim.devices.hlo.reader import parse_module
from tpusim.devices.hlo.types import flatten

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax


def convolve(x, w, stride=1, padding="VALID", dilation=1):
    order = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (stride,) * 2, padding, None, (dilation,) * 2, order)


def pool(x, size=2, operation=lax.max):
    start = np.array(-np.inf if operation is lax.max else np.inf, x.dtype)
    return lax.reduce_window(x, start, operation, (1, size, size, 1), (1, size, size, 1), "VALID")


def with_gradients(function):
    return jax.value_and_grad(lambda *arguments: jnp.square(function(*arguments)).mean(), (0, 1))


def normalised(x):
    return (x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-3)


def channels_first(x, w):
    return lax.conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), (1, 1), "SAME")


def descent(function):
    def run(x, w):
        return lax.fori_loop(0, 2, lambda _, w: w - 0.01 * with_gradients(function)(x, w)[1][1], w)

    return run


def grouped(x, w):
    return lax.conv_general_dilated(x, w[:, :, :8], (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 4)


def along_a_row(x, w):
    return lax.conv_general_dilated(x[:, 0], w[0], (2,), "SAME", dimension_numbers=("NWC", "WIO", "NCW"))


POOLED = {
    "block": with_gradients(lambda x, w: pool(jax.nn.relu(convolve(x, w) + 0.1))),
    "normalised": with_gradients(lambda x, w: pool(normalised(convolve(x * 0.3 + 0.7, w)) * 1.1 + 0.2)),
    "least of nine": lambda x, w: pool(convolve(x, w), 3, lax.min),
    "then summed": lambda x, w: (pool(convolve(x, w)) * 0.3).sum((1, 2)),
    "bfloat16": lambda x, w: pool(convolve(x, w).astype(ml_dtypes.bfloat16) * 0.3),
}
CONVOLUTIONS = {
    "plain": convolve,
    "dilated": lambda x, w: convolve(x, w, padding=[(2, 1), (1, 2)], dilation=2),
    "strided": lambda x, w: convolve(x, w, 2, "SAME"),
    "channels first": channels_first,
    "grouped": grouped,
    "along a row": along_a_row,
}


def traced(program):
    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal(shape, np.float32) for shape in ((4, 13, 13, 32), (3, 3, 32, 64))]
    lowered = jax.jit(program).trace(*arguments).lower(lowering_platforms=("tpu",))
    return parse_module(lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()).entry, arguments


def compiled_text(program):
    (saved,) = pickle.loads(xla.export_kernel(traced(program)[0]))
    with shared_clients().borrow() as client:
        return client.load(saved).hlo_modules()[0].to_string()


@pytest.mark.parametrize("name", POOLED)
def test_pooling_by_slices_changes_no_bit(name, monkeypatch):
    computation, arguments = traced(POOLED[name])
    found = flatten(xla.compile_computation(computation)(arguments))
    monkeypatch.setattr(xla, "slice_pooling", lambda computation, labels: computation)
    expected = flatten(xla.compile_computation(computation)(arguments))
    assert [each.tobytes() for each in found] == [each.tobytes() for each in expected]


def test_a_block_pools_by_slices():
    assert "window={size=1x2x2x1" not in compiled_text(POOLED["block"])


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("use", [with_gradients, descent])
def test_gradients_agree_with_numpy(name, use):
    computation, arguments = traced(use(CONVOLUTIONS[name]))
    found, expected = (flatten(each.compile_computation(computation)(arguments)) for each in (xla, numpy_executor))
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5)


def test_only_a_program_without_filter_gradients_convolves_in_the_library():
    def convolves_outside_fusions(program):
        return " convolution(" in compiled_text(program).partition("\nENTRY")[2]

    assert not convolves_outside_fusions(convolve)
    assert convolves_outside_fusions(lambda x, w: with_gradients(convolve)(x, w)[1][1])


def test_convolutions_in_a_loop_have_the_fast_order_of_axes():
    lines = [each for each in compiled_text(descent(channels_first)).splitlines() if " convolution(" in each]
    assert len(lines) == 2
    assert all("dim_labels=b01f_01io->b01f" in each for each in lines)
