"""Turning TensorFloat-32 off, against the same functions on the CPU."""

import numpy as np
import pytest

import tpusim

tf = pytest.importorskip("tensorflow")
from tensorflow.compiler.tf2xla.python import xla  # noqa: E402

from support.strategy_programs import tpu_strategy  # noqa: E402

allow_rounding = tf.config.experimental.enable_tensor_float_32_execution
X = np.random.default_rng(0).uniform(1, 2, (4, 4, 4, 4)).astype(np.float32)


def gradients(product):
    def both(x):
        y = x + 1
        with tf.GradientTape() as tape:
            tape.watch([x, y])
            result = product(x, y)
        return tf.stack(tape.gradient(result, [x, y], x))

    return both


def convolution(x, y):
    return tf.nn.conv2d(x, y, 1, "SAME")


PRODUCTS = {
    "matmul": lambda x: x[0, 0] @ x[0, 1],
    "batch matmul": lambda x: x @ x,
    "einsum": lambda x: tf.einsum("abij,abkj->aik", x, x),
    "convolution": lambda x: convolution(x, x),
    "depthwise": lambda x: tf.nn.depthwise_conv2d(x, x, [1] * 4, "SAME"),
    "matmul gradients": gradients(tf.matmul),
    "convolution gradients": gradients(convolution),
    "in a loop": lambda x: tf.while_loop(lambda y: y[0, 0, 0, 0] < 50, lambda y: [y @ x], [x])[0],
    "from_tensorflow": lambda x: xla.dot(x[0, 0], x[0, 1]),
}


@pytest.fixture(autouse=True)
def restored():
    yield
    allow_rounding(True)


def step_of(product):
    strategy = tpu_strategy()

    @tf.function(autograph=False)
    def step(x):
        return strategy.run(product, (x,)).values[0]

    expected = tf.function(product, jit_compile=True, autograph=False)(X)
    return lambda: np.abs(step(tf.constant(X)) / expected - 1).max()


@pytest.mark.parametrize("name", PRODUCTS)
def test_each_compilation_follows_the_setting(name):
    with tpusim.simulate_tensorflow("v5e-4"):
        for is_rounded in (False, True, False):
            allow_rounding(is_rounded)
            error = step_of(PRODUCTS[name])()
            assert error > 1e-4 if is_rounded else error < 1e-5


def test_an_eager_product_follows_each_change_of_the_setting():
    x = X[0, 0]
    with tpusim.simulate_tensorflow("v3-8"), tf.device("/TPU:0"):
        rounded = tf.matmul(x, x)
        allow_rounding(False)
        np.testing.assert_allclose(tf.matmul(x, x), x @ x, rtol=1e-6)
    assert not np.allclose(rounded, x @ x, rtol=1e-6, atol=0)


def test_a_compiled_step_keeps_its_setting_as_in_tensorflow():
    with tpusim.simulate_tensorflow("v5e-4"):
        error = step_of(PRODUCTS["matmul"])
        rounded = error()
        allow_rounding(False)
        assert error() == rounded > 1e-4


@pytest.mark.parametrize("name", ["matmul", "from_tensorflow"])
def test_the_disk_cache_serves_both_settings(name, tmp_path):
    for is_rounded in (False, True, False):
        with tpusim.simulate_tensorflow("v5e-4", cache=tmp_path):
            allow_rounding(is_rounded)
            error = step_of(PRODUCTS[name])()
        assert error > 1e-4 if is_rounded else error < 1e-5
    assert len(list(tmp_path.iterdir())) == 1
