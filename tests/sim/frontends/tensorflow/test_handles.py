"""However TensorFlow reaches a variable, it finds what the cores wrote, and they find what it writes."""

import gc

import numpy as np
import pytest

import tpusim

tf = pytest.importorskip("tensorflow")
from support.strategy_programs import tpu_strategy  # noqa: E402


def read(handle):
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)


def write(handle, value):
    tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(value))


def adding_one(handle):
    @tf.function
    def step():
        def on_core():
            tf.raw_ops.AssignAddVariableOp(resource=handle, value=1.0)
            return read(handle)

        return tf.compat.v1.tpu.rewrite(on_core)[0]

    return step


@pytest.mark.parametrize("alias", [lambda h: h, lambda h: tf.raw_ops.Identity(input=h), tf.function(tf.identity)])
@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_a_held_handle(simulator, alias, wrap):
    variable = tf.Variable(1.0)
    step, handle = adding_one(variable.handle), alias(variable.handle)
    get, put = wrap(lambda: read(handle)), wrap(lambda: write(handle, 100.0))
    assert [float(each()) for each in (get, step, get, step, get, step)] == [1, 2, 2, 3, 3, 4]
    put()
    assert [float(each()) for each in (step, variable.numpy, adding_one(handle), step)] == [101, 101, 102, 103]


def test_a_second_handle_outlives_the_variable(simulator):
    variable = tf.Variable(1.0)
    handle = tf.raw_ops.Identity(input=variable.handle)
    adding_one(variable.handle)()
    del variable
    gc.collect()
    assert float(read(handle)) == 2


def test_a_variable_that_is_reached_by_its_name(simulator):
    def named():
        return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=(), shared_name="reached_by_name")

    write(named(), 1.0)
    adding_one(named())()
    assert float(tf.function(lambda: read(named()))()) == 2


def test_a_plain_function_that_calls_back_into_a_step(simulator):
    variable = tf.Variable(1.0)
    step = adding_one(variable.handle)

    @tf.function
    def outer():
        with tf.control_dependencies([tf.py_function(step, [], tf.float32)]):
            return variable.assign_add(10.0)

    assert [float(outer()), float(outer()), float(step())] == [12, 23, 24]


def reading(handle):
    options = tf.data.Options()
    options.autotune.enabled = False  # Otherwise TensorFlow reads ahead.
    return tf.data.Dataset.range(9).map(lambda _: read(handle)).with_options(options)


@pytest.mark.parametrize(
    "make",
    [
        lambda variable: reading(variable.handle),
        tf.function(lambda variable: reading(variable.handle)),
        lambda variable: tf.data.Dataset.from_tensors(variable.handle).repeat().map(read),
    ],
)
def test_a_dataset_that_holds_a_handle(simulator, make):
    variable = tf.Variable(1.0)
    step, dataset = adding_one(variable.handle), make(variable)
    for expected in (2, 3):
        step()
        assert float(next(iter(dataset))) == expected


def test_a_dataset_from_before_the_block():
    variable = tf.Variable(1.0)
    dataset = reading(variable.handle)
    with tpusim.simulate_tensorflow():
        adding_one(variable.handle)()
        assert float(next(iter(dataset))) == 2


def dataset_around_a_step(variable):
    iterator = iter(reading(variable.handle))
    with tf.control_dependencies([tf.compat.v1.tpu.rewrite(lambda: variable.assign_add(1.0) + 0)[0]]):
        return tf.identity(next(iterator), name="y")


def test_a_dataset_that_is_made_in_the_function_of_the_step(simulator):
    assert float(tf.function(dataset_around_a_step)(tf.Variable(1.0))) == 2


def test_a_dataset_in_a_graph_file(tmp_path):
    with tf.Graph().as_default() as graph:
        variable = tf.compat.v1.get_variable("v", initializer=1.0, use_resource=True)
        iterator = tf.compat.v1.data.make_initializable_iterator(reading(variable.handle))
        with tf.control_dependencies([variable.initializer]):
            start = iterator.make_initializer(reading(tf.identity(variable.handle)), name="start")
        with tf.control_dependencies(tf.compat.v1.tpu.rewrite(lambda: variable.assign_add(1.0) + 0)):
            tf.identity(iterator.get_next(), name="y")
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    assert tpusim.run(tmp_path / "graph.pb", init=start.name, fetch="y:0", steps=2).outputs["y:0"] == 3


def test_a_checkpoint_whose_functions_were_traced_before_the_step(simulator, tmp_path):
    variable = tf.Variable(1.0)
    step, checkpoint = adding_one(variable.handle), tf.train.Checkpoint(v=variable)
    save = tf.function(lambda: checkpoint.write(str(tmp_path / "checkpoint")))
    save()
    step()
    save()
    step()
    checkpoint.read(str(tmp_path / "checkpoint"))
    assert float(step()) == 3


@pytest.mark.parametrize("keys", ["graph", "mlir"])
def test_control_flow_on_the_host_shares_a_variable_with_the_core(keys):
    def program(variable, outside):
        @tf.function
        def scale(y):
            for _ in tf.range(3):
                variable.assign(variable * y)
            return variable + 0

        def replica(x):
            variable.assign_add(x)
            seen = outside(lambda y: tf.cond(y < 5, lambda: variable + y, lambda: y), tf.cos(x))
            variable.assign_add(seen)
            scaled = outside(scale, tf.sin(seen))
            return variable.assign_add(x) + scaled

        return replica

    plain = tf.Variable(1.0)
    expected = [program(plain, lambda function, y: function(y))(tf.constant(2.0)) for _ in range(2)]
    with tpusim.simulate_tensorflow("v5e-4", keys=keys):
        strategy = tpu_strategy()
        with strategy.scope():
            variable = tf.Variable(1.0)
        step = tf.function(program(variable, tf.compat.v1.tpu.outside_compilation))
        for each in expected:
            np.testing.assert_allclose(strategy.run(step, (tf.constant(2.0),)).values, [each] * 4, rtol=1e-5)
        np.testing.assert_allclose([copy.numpy() for copy in variable.values], [plain.numpy()] * 4, rtol=1e-5)
