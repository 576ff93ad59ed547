"""Graph files whose ops tpusim takes from TensorFlow, against TensorFlow on a CPU."""

import subprocess
import sys

import numpy as np
import pytest

import tpusim

tf = pytest.importorskip("tensorflow")
from tensorflow.compiler.tf2xla.python import xla  # noqa: E402

v1 = tf.compat.v1
X = np.array([[2.0, 0.5, -1.0], [0.5, 3.0, 0.25], [-1.0, 0.25, 4.0]], np.float32)


def save(path, build):
    with tf.Graph().as_default() as graph:
        tf.identity(build(v1.placeholder(tf.float32, X.shape, name="x")), name="y")
        tf.group(v1.global_variables_initializer(), v1.tables_initializer(), name="start")
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return graph


def simulate(path, **options):
    return tpusim.run(path, inputs={"x": X}, fetch="y:0", init="start", precision="exact", **options)


def on_cpu(graph, steps=1):
    with v1.Session(graph=graph) as session:
        session.run("start")
        return [session.run("y:0", {"x:0": X}) for _ in range(steps)][-1]


def proximal_step(x):
    weights, squares = (v1.get_variable(name, initializer=X * X + 1, use_resource=True) for name in "ws")
    update = tf.raw_ops.ResourceApplyProximalAdagrad(
        var=weights.handle, accum=squares.handle, lr=0.5, l1=0.1, l2=0.2, grad=x
    )
    with tf.control_dependencies([update]):
        return weights.read_value() + squares.read_value()


def sparse_step(x):
    weights, squares = (v1.get_variable(name, initializer=X * X + 1, use_resource=True) for name in "ws")
    update = tf.raw_ops.ResourceSparseApplyAdagrad(
        var=weights.handle, accum=squares.handle, lr=0.5, grad=x[:1], indices=[2]
    )
    with tf.control_dependencies([update]):
        return weights.read_value()


def in_loop(x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.linalg.inv(y + tf.eye(3))), (0, x))[1]


def through_table(x):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([2, 3], [0.5, 7.0]), -1.0)
    return table.lookup(tf.cast(x, tf.int32))


def through_dataset(x):
    return tf.data.Dataset.from_tensor_slices(x).map(lambda row: row * 2).reduce(tf.zeros(3), tf.maximum)


ON_CORES = {
    "solve": lambda x: tf.linalg.solve(x, x[:, :2] + 1),
    "eigenvalues": tf.linalg.eigvalsh,
    "singular_values": lambda x: tf.linalg.svd(x, compute_uv=False),
    "qr": lambda x: tf.abs(tf.linalg.qr(x)[1]),
    "fft": lambda x: tf.math.imag(tf.signal.fft2d(tf.complex(x, -x))),
    "resize": lambda x: tf.image.resize(x[..., None], (5, 7), "nearest"),
    "colours": lambda x: tf.image.rgb_to_hsv(tf.abs(x) / 4),
    "buckets": lambda x: tf.raw_ops.Bucketize(input=x, boundaries=[0.0, 1.0]),
    "mean_of_mask": lambda x: tf.reduce_mean(tf.boolean_mask(x, x > 0.3)),
    "partition": lambda x: tf.reduce_max(tf.dynamic_partition(x, tf.cast(x > 1, tf.int32), 2)[0]),
    "variables": proximal_step,
    "loop": in_loop,
}
ON_HOST = {
    "linear_algebra": lambda x: tf.linalg.expm(x / 8),
    "regex": lambda x: tf.strings.length(tf.strings.regex_replace(tf.strings.as_string(x), "0+$", "")),
    "lists": lambda x: tf.map_fn(tf.cumsum, x),
    "variables": sparse_step,
    "table": through_table,
    "dataset": through_dataset,
}


@pytest.mark.parametrize("name", ON_CORES)
def test_lowering(name, tmp_path):
    save(tmp_path / "graph.pb", lambda x: v1.tpu.rewrite(ON_CORES[name], [x])[0])
    report = simulate(tmp_path / "graph.pb", steps=2)
    assert report.ok, report
    expected = on_cpu(save(tmp_path / "plain.pb", ON_CORES[name]), steps=2)
    np.testing.assert_allclose(report.outputs["y:0"], expected, rtol=1e-4, atol=1e-5)


def test_lowering_an_op_that_takes_a_function(tmp_path):
    greater = tf.function(lambda a, b: a > b).get_concrete_function(*[tf.TensorSpec(())] * 2)
    save(tmp_path / "graph.pb", lambda x: v1.tpu.rewrite(lambda x: xla.variadic_sort([x], 1, greater, True), [x])[0])
    np.testing.assert_array_equal(simulate(tmp_path / "graph.pb").outputs["y:0"], -np.sort(-X))


@pytest.mark.parametrize("name", ON_HOST)
def test_kernels(name, tmp_path):
    graph = save(tmp_path / "graph.pb", ON_HOST[name])
    report = simulate(tmp_path / "graph.pb", steps=2)
    assert report.ok, report
    np.testing.assert_allclose(report.outputs["y:0"], on_cpu(graph, steps=2), rtol=1e-5)


def test_the_shape_from_a_kernel_of_tensorflows_is_known_to_the_core(tmp_path):
    def computation(x):
        return v1.tpu.outside_compilation(tf.linalg.logm, tf.complex(x, 0.0)) * 2

    save(tmp_path / "graph.pb", lambda x: v1.tpu.rewrite(computation, [x])[0])
    expected = 2 * tf.linalg.logm(tf.complex(X, 0.0))
    np.testing.assert_allclose(simulate(tmp_path / "graph.pb").outputs["y:0"], expected, rtol=1e-5, atol=1e-6)


def test_random_kernels_follow_the_seed(tmp_path):
    save(tmp_path / "graph.pb", lambda x: tf.random.gamma((), tf.abs(x)))
    first, again, other = (simulate(tmp_path / "graph.pb", seed=seed).outputs["y:0"].tolist() for seed in (0, 0, 1))
    assert first == again != other


def queue(x, enqueues):
    fifo = tf.queue.FIFOQueue(4, tf.float32, X.shape)
    taken = fifo.dequeue()
    with tf.control_dependencies([fifo.enqueue(tf.exp(tf.exp(x * 0)))] * enqueues):
        return tf.identity(taken)


def test_a_dequeue_waits_for_its_enqueue_and_without_one_is_a_deadlock(tmp_path):
    save(tmp_path / "graph.pb", lambda x: queue(x, 1))
    np.testing.assert_allclose(simulate(tmp_path / "graph.pb").outputs["y:0"], np.full(X.shape, np.e), rtol=1e-6)
    save(tmp_path / "graph.pb", lambda x: queue(x, 0))
    report = simulate(tmp_path / "graph.pb")
    assert report.status == "deadlock"
    assert "QueueDequeueV2" in report.findings[0].message


def test_a_kernels_error_names_the_node(tmp_path):
    save(tmp_path / "graph.pb", lambda x: tf.linalg.inv(x * 0, name="singular"))
    report = simulate(tmp_path / "graph.pb")
    assert report.status == "runtime_error"
    assert report.findings[0].message == "MatrixInverse 'singular' failed on the host: Input is not invertible."


def test_without_the_extra_the_error_names_the_ops_and_the_extra(tmp_path, monkeypatch):
    save(tmp_path / "graph.pb", lambda x: v1.tpu.rewrite(tf.linalg.cholesky, [x])[0] + tf.linalg.det(x))
    monkeypatch.setattr("tpusim.tf.extra.is_available", lambda: False)
    report = simulate(tmp_path / "graph.pb")
    assert report.status == "compile_error"
    assert sorted(finding.message.split()[0] for finding in report.findings) == ["Cholesky", "MatrixDeterminant"]
    assert all("tpusim[tensorflow]" in finding.message for finding in report.findings)


def test_built_in_ops_never_import_tensorflow(tmp_path):
    def computation(x):
        return v1.tpu.outside_compilation(lambda y: tf.strings.to_number(tf.strings.as_string(y)), x @ x) + 1

    save(tmp_path / "graph.pb", lambda x: v1.tpu.rewrite(computation, [x])[0])
    code = (
        "import sys, numpy, tpusim\n"
        "report = tpusim.run(sys.argv[1], inputs={'x': numpy.ones((3, 3))}, fetch='y:0')\n"
        "print(report.status, 'tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "graph.pb"], text=True) == "ok False\n"


def test_an_untested_version_is_refused(monkeypatch):
    from tpusim.tf import private

    monkeypatch.setattr(tf, "__version__", "2.3.0")
    with open(private.__file__) as source, pytest.raises(tpusim.InputError, match=r"2\.3\.0 is installed"):
        exec(source.read(), {})
