"""What the host computes for a core, in graphs that state no shapes, with no help from TensorFlow."""

import numpy as np
import pytest

import tpusim
from support.graphs import Builder
from support.programs import messages, replicated, rows, save
from tpusim.tf.graph import values
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import FunctionRef

X = rows()["x"]
FLOATS = {"element_dtype": DType.FLOAT}


@pytest.fixture(autouse=True)
def only_built_in_kernels(monkeypatch):
    monkeypatch.setattr("tpusim.tf.extra.is_available", lambda: False)


def run(tmp_path, g, **options):
    return tpusim.run(save(g, tmp_path), inputs={"x": X}, fetch="y", precision="exact", **options)


def on_host(compute):
    """y = -compute(-x), with every op of `compute` on the host."""

    def body(g, x):
        sent, tags = g.Neg(x), g.tags
        g.tags = {**tags, "_xla_outside_compilation": b"0"}
        result = compute(g, sent)
        g.tags = tags
        return g.Neg(result)

    return replicated(body)


def unknown(g):
    return g.const(-1)


def one_at_run_time(g, x):
    return g.Cast(g.Less(g.Sum(x, g.const(0)), g.const(1e9)), DstT=DType.INT32)


def reserved(g, x, index=1):
    items = g.TensorListReserve(unknown(g), g.const(2), **FLOATS)
    return g.TensorListStack(g.TensorListSetItem(items, g.const(index), x), unknown(g), **FLOATS)


def pushed_in_a_loop(g, x):
    empty = g.EmptyTensorList(unknown(g), unknown(g), **FLOATS)
    items, _ = g.repeat(3, lambda f, items, y: [f.TensorListPushBack(items, y), f.AddV2(y, y)], empty, x)
    return g.TensorListPopBack(items, unknown(g), **FLOATS)[1]


def gathered(g, x):
    return g.TensorListGather(g.TensorListFromTensor(x, unknown(g)), g.const([2, 0], np.int32), unknown(g), **FLOATS)


def reshaped(g, x):
    return g.Sum(g.Reshape(x, g.Pack([one_at_run_time(g, x), g.const(3)])), g.const(0))


def tiled(g, x):
    times = g.Pack([g.AddV2(one_at_run_time(g, x), g.const(1)), g.const(1)])
    return g.Sum(g.Tile(g.ExpandDims(x, g.const(0)), times), g.const(0))


def ranged(g, x):
    counted = g.Range(g.const(0), g.Mul(one_at_run_time(g, x), g.const(4)), g.const(1))
    return g.Cast(g.Sum(counted, g.const(0)), DstT=DType.FLOAT)


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (reserved, np.stack([0 * X, X], 1)),
        (pushed_in_a_loop, 4 * X),
        (gathered, X[:, [2, 0]]),
        (reshaped, X),
        (tiled, 2 * X),
        (ranged, [-6, -6]),
    ],
)
def test_a_result_whose_shape_is_fixed_reaches_the_core(tmp_path, compute, expected):
    report = run(tmp_path, on_host(compute))
    assert report.ok, messages(report)
    np.testing.assert_allclose(report.outputs["y"], expected)


def test_a_result_whose_shape_depends_on_data_does_not(tmp_path):
    report = run(tmp_path, on_host(lambda g, x: g.Tile(x, g.Pack([one_at_run_time(g, x)]))))
    assert report.status == "compile_error"
    assert "has shape [?]" in messages(report)


def test_a_write_past_the_end_of_a_list_fails(tmp_path):
    report = run(tmp_path, on_host(lambda g, x: reserved(g, x, index=2)))
    assert report.status == "runtime_error"
    assert "the index 2 is outside a list of 2 elements" in messages(report)


def test_a_function_learns_the_shape_of_a_variable_from_its_caller(tmp_path):
    def step(f, x, handle):
        def body(x):
            return f.Neg(f.Mul(f.Neg(x), f.ReadVariableOp(handle, dtype=DType.FLOAT, host="0"), host="0"))

        return f.replicate(body, [x])

    g = Builder()
    g.Identity(g.call(step, g.placeholder("x", 2, 3), g.variable("w", [1.0, 2.0, 3.0])), name="y")
    np.testing.assert_allclose(run(tmp_path, g, init="w/init").outputs["y"], X * [1, 2, 3])


def test_host_ops_in_a_case_do_not_compile(tmp_path):
    def body(g, x):
        return g.case(
            one_at_run_time(g, x), [lambda f, y: [f.Neg(y)], lambda f, y: [f.Sin(y, host="0")]], x, name="pick"
        )

    report = run(tmp_path, replicated(body))
    assert report.status == "compile_error"
    assert "Case 'pick' holds ops that run on the host" in messages(report)


def test_a_variable_that_was_never_initialised_is_named(tmp_path):
    g = Builder()
    handle = g.variable("w", [1.0, 2.0, 3.0])
    report = run(tmp_path, replicated(lambda g, x: g.Mul(x, g.ReadVariableOp(handle, dtype=DType.FLOAT)), g=g))
    assert report.status == "runtime_error"
    assert "These have no value: 'w'" in messages(report)


def test_a_shape_graph_that_is_missing_is_named(tmp_path):
    attrs = {"key": b"k", "Toutputs": (DType.FLOAT,), "shapes": (), "ancestors": ()}
    g = replicated(lambda g, x: g.XlaHostCompute([x], shape_inference_graph=FunctionRef("gone"), **attrs))
    assert "shape_inference_graph 'gone' is not in" in messages(run(tmp_path, g))


def test_initialising_the_system_gives_the_topology(tmp_path):
    g = Builder()
    g.ConfigureDistributedTPU(name="y")
    data = tpusim.run(save(g, tmp_path), fetch="y", tpu="v3-32").outputs["y"].item()
    topology = values.messages().TopologyProto.FromString(data)
    assert (list(topology.mesh_shape), topology.num_tasks, len(topology.device_coordinates)) == ([4, 4, 1, 2], 4, 128)


def test_lists_and_their_gradients_match_tensorflow(tmp_path):
    tf = pytest.importorskip("tensorflow")

    def work(x):
        scanned = tf.scan(lambda total, row: tf.tanh(total * row), x)
        chosen = tf.cond(x[0, 0] > 0, lambda: tf.exp(tf.sin(x)), lambda: tf.square(tf.cos(x)))
        scattered = tf.TensorArray(tf.float32, 2).scatter([1, 0], x).stack()
        pieces = tf.TensorArray(tf.float32, 2, infer_shape=False).split(x[0], [1, 2]).concat()
        grown = tf.TensorArray(tf.float32, 0, dynamic_size=True).write(0, x[0]).write(1, x[1]).gather([1, 1])
        return tf.gradients(scanned * chosen * scattered * pieces * grown + tf.map_fn(tf.sin, x), x)[0]

    with tf.Graph().as_default() as graph:
        tf.identity(tf.function(work, autograph=False)(tf.compat.v1.placeholder(tf.float32, [2, 3], "x")), "y")
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    report = tpusim.run(tmp_path / "graph.pb", inputs={"x": X}, fetch="y")
    assert report.ok, messages(report)
    with tf.compat.v1.Session(graph=graph) as session:
        np.testing.assert_allclose(report.outputs["y"], session.run("y:0", {"x:0": X}), rtol=1e-4)
