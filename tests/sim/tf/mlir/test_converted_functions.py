"""A `tf.function` as TensorFlow converts it, which merges constants and drops control edges. Values are the CPU's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

tf = pytest.importorskip("tensorflow")
m = pytest.importorskip("support.modules")

X = np.float32([1, 2, 3])


def update(launch, outside, w, x):
    return launch(lambda y: w.assign_add(tf.reduce_sum(y)), x)


def read_after_a_loop(launch, outside, w, x):
    for each in tf.data.Dataset.from_tensor_slices(x):
        launch(lambda y: w.assign_add(y), each)
    return w.read_value()


def write_after_a_loop(launch, outside, w, x):
    total = 0.0
    for each in tf.data.Dataset.from_tensor_slices(x):
        total += launch(lambda y: y * w, each)
    w.assign(100.0)
    return total


def write_after_a_pipeline(launch, outside, w, x):
    total = tf.data.Dataset.from_tensor_slices(x).map(lambda y: y * w).batch(1).reduce(0.0, lambda a, b: a + b[0])
    w.assign(100.0)
    return launch(tf.negative, total)


def one_constant_everywhere(launch, outside, w, x):
    y = launch(lambda y: outside(lambda z: z * 2.0, y * 2.0 + w) * 2.0, x) * 2.0
    y = tf.while_loop(lambda y: y[0] < 100.0, lambda y: [y * 2.0], [y])[0]
    return launch(lambda y: y[0] * 2.0, y) + y[0]


def fed_by_an_iterator(launch, outside, w, x):
    return launch(lambda y: y * w, next(iter(tf.data.Dataset.from_tensors(x))))


def random_on_both_sides(launch, outside, w, x):
    y = launch(lambda y: y * w, x + tf.floor(tf.random.uniform([3])))
    w.assign_add(y[0])
    return launch(lambda y: y * w + tf.floor(tf.random.uniform([3])), y + tf.floor(tf.random.uniform([3])))


def on_the_tpu(step, x):
    return tf.compat.v1.tpu.rewrite(step, [x])[0]


def function_of(program, launch, outside):
    w = tf.Variable(5.0)

    def step(x):
        return program(launch, outside, w, x)

    return tf.function(step), w


@pytest.mark.parametrize("stage", ["default", "imported", "bridged", "exported"])
@pytest.mark.parametrize(
    "program",
    [
        update,
        read_after_a_loop,
        write_after_a_loop,
        write_after_a_pipeline,
        one_constant_everywhere,
        fed_by_an_iterator,
        random_on_both_sides,
    ],
)
def test_it_gives_the_same_values(program, stage, tmp_path):
    function, _ = function_of(program, on_the_tpu, m.outside)
    text = m.converted(function.get_concrete_function(tf.TensorSpec([3])), stage)
    found, _ = m.results(m.saved(text, tmp_path), m.arguments(X, np.float32(5)))
    on_cpu, w = function_of(program, m.in_place, m.in_place)
    assert_allclose(found[0], on_cpu(X))
    assert_allclose(found[1], w.numpy())
