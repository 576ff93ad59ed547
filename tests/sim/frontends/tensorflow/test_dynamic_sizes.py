"""Sizes that depend on values, against TensorFlow's kernels on a CPU. Replicas have different sizes."""

import numpy as np
import pytest

import tpusim

tf = pytest.importorskip("tensorflow")
from support import sized_programs as programs  # noqa: E402
from support.sized_programs import block, count, gradient, inputs, kept, repeat, size  # noqa: E402

INPUTS = [tuple(map(tf.constant, inputs(seed))) for seed in range(4)]
outside = tf.compat.v1.tpu.outside_compilation


def on_replicas(strategy, function):
    @tf.function(autograph=False)
    def step(x, m):
        return strategy.run(tf.autograph.experimental.do_not_convert(function), (x, m))

    each = strategy.experimental_distribute_values_from_function(lambda c: INPUTS[c.replica_id_in_sync_group % 4])
    return strategy.experimental_local_results(step(*each))


def assert_same(actual, expected):
    for ours, theirs in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def check(strategy, function, plain=None):
    assert_same(on_replicas(strategy, function), [(plain or function)(*each) for each in INPUTS] * 2)


@pytest.mark.parametrize("name", ["unique", "until_small", "made_in_branches"])
def test_each_replica_gives_its_own_sizes(strategy, name):
    check(strategy, programs.PROGRAMS[name])


WITH_THE_HOST = {
    "there_and_back": lambda host, x, m: host(tf.cumsum, kept(x) * 2) + 1,
    "two_axes": lambda host, x, m: host(lambda y: tf.concat([tf.transpose(y)] * 2, 0), block(x, m)) * 2,
    "to_a_static_size": lambda host, x, m: host(lambda y: (tf.size(y), tf.reduce_sum(y)), kept(x))[0] + 1,
    "from_its_shape": lambda host, x, m: host(lambda y: tf.range(tf.size(y)), kept(x)) * 2,
    "at_the_tail": lambda host, x, m: host(lambda y: tf.unique(tf.round(y)).y, kept(x)),
    "twice": lambda host, x, m: host(tf.add, y := kept(x), host(tf.exp, y) * 2) * 2,
    "in_a_loop": lambda host, x, m: repeat(3, lambda i, y: host(tf.sin, kept(y)) - 0.3, x),
    "in_a_branch": lambda host, x, m: tf.cond(m[0, 0] > 0, lambda: host(tf.sin, kept(x)) * 2, lambda: x),
    "gradient": lambda host, x, m: gradient(lambda x, m: host(tf.square, kept(x, m)) * 2)(x, m),
}


@pytest.mark.parametrize("name", WITH_THE_HOST)
def test_the_host_sees_the_true_size(strategy, name):
    program = WITH_THE_HOST[name]
    check(strategy, lambda x, m: program(outside, x, m), lambda x, m: program(lambda f, *given: f(*given), x, m))


def test_a_size_that_the_host_chooses_has_no_bound(strategy):
    with pytest.raises(tpusim.CompileError, match="a core can receive only"):
        on_replicas(strategy, lambda x, m: outside(kept, x * 2) * 2)


def test_a_collective_needs_a_static_shape(strategy):
    with pytest.raises(tpusim.CompileError, match=r"CrossReplicaSum.*float32\[<=6\]"):
        on_replicas(strategy, lambda x, m: tf.distribute.get_replica_context().all_reduce("sum", kept(x)))


def test_time_and_memory_are_those_of_the_bound(tf):
    def spent(x):
        with tpusim.simulate_tensorflow("v3-8") as simulator:
            strategy = tf.distribute.TPUStrategy()

            @tf.function
            def step(x):
                return strategy.run(lambda x: tf.tanh(outside(tf.identity, kept(x))), (x,))

            sizes = [each.shape[0] for each in step(tf.constant(x)).values]
            report = simulator.report()
        return sizes, [report.simulated_seconds, report.memory["peak_bytes"]]

    (few, costs), (many, full_costs) = spent(np.eye(1, 4096, dtype=np.float32)[0]), spent(np.ones(4096, np.float32))
    assert (few, many) == ([1] * 8, [4096] * 8)
    assert costs == pytest.approx(full_costs, rel=1e-6)


def test_a_compiled_function_serves_every_size(simulator):
    function = programs.DIFFERENTIABLE["shrinking"]
    compiled = tf.function(function, jit_compile=True, autograph=False)
    for each in INPUTS[:4]:
        with tf.device("/TPU:0"):
            actual = compiled(*each)
        assert_same(actual, function(*each))
    assert simulator.report().compilations == 1


def test_variables_are_updated_from_masked_rows(simulator):
    def update(table, held, x, m):
        table.scatter_nd_add(tf.where(x > 0), kept(x, m))
        table.scatter_update(tf.IndexedSlices(kept(x, m)[:1] * 2, tf.where(x > 0)[:1, 0]))
        table[: count(x), 0].assign(x[: count(x)])
        held.assign(kept(x))
        held.assign_add(tf.ones([size(x)]))
        return held * 2

    def variables():
        return tf.Variable(tf.ones((6, 3))), tf.Variable(tf.zeros(6), shape=[None])

    with tf.device("/TPU:0"):
        ours = variables()
        actual = [tf.function(update, autograph=False)(*ours, *each) for each in INPUTS[2:4]]
    theirs = variables()
    assert_same([actual, ours], [[update(*theirs, *each) for each in INPUTS[2:4]], theirs])


def test_a_size_that_is_an_argument_keeps_its_bound(strategy):
    def replica(x, n):
        first = programs.xla.set_dynamic_dimension_size(x, 0, n)
        first.set_shape([None])
        return repeat(1, lambda i, y: x * tf.reduce_sum(y), first)

    @tf.function(autograph=False)
    def step(x, n):
        return strategy.run(replica, (x, n))

    x = INPUTS[2][0]
    assert_same(step(x, tf.constant(2)).values[0], x * tf.reduce_sum(x[:2]))


def on_short_batches(strategy, replica):
    """Replica i has i % 3 rows."""

    @tf.function(autograph=False)
    def step(rows, counts):
        batch = strategy.experimental_distribute_values_from_function(
            lambda c: rows[: counts[c.replica_id_in_sync_group]]
        )
        return strategy.run(replica, (batch,))

    return strategy.experimental_local_results(step(tf.constant([1.0, 2.0]), tf.range(8) % 3))


def test_a_true_batch_size_is_no_constant(strategy):
    def replica(x):
        return tf.one_hot(tf.range(tf.size(x)), tf.size(x)), x[::2], tf.zeros([tf.size(x) // 2])

    with pytest.raises(tpusim.CompileError) as raised:
        on_short_batches(strategy, replica)
    assert {each.places[0].split()[0] for each in raised.value.findings} == {"OneHot", "StridedSlice", "Fill"}
    assert all("drop_remainder=True" in each.remedy for each in raised.value.findings)


def test_a_short_batch_can_show_its_padding(strategy):
    padded = on_short_batches(strategy, lambda x: programs.xla.remove_dynamic_dimension_size(x, 0))
    assert [each.numpy().tolist() for each in padded[:3]] == [[0, 0], [1, 0], [1, 2]]


def test_an_empty_batch_passes_ops_that_refuse_an_empty_axis(simulator, strategy):
    def replica(x):
        similarity = x[:, None] * x
        loss = tf.nn.softmax_cross_entropy_with_logits(tf.eye(tf.size(x)), similarity)
        return tf.argmax(similarity, 1), tf.distribute.get_replica_context().all_reduce("sum", tf.reduce_sum(loss))

    found = on_short_batches(strategy, replica)
    assert [winners.numpy().tolist() for winners, _ in found[:3]] == [[], [0], [1, 1]]
    of_two_rows = np.log1p(np.exp(1.0)) + np.log1p(np.exp(-2.0))
    np.testing.assert_allclose([total for _, total in found], [2 * of_two_rows] * 8, rtol=1e-5)
    assert any("ran on padding" in each.message for each in simulator.report().findings)


def test_a_short_batch_can_be_masked_and_can_bound_a_size(strategy):
    def replica(x):
        return tf.boolean_mask(x, x > 1), tf.eye(tf.size(x))

    assert_same(on_short_batches(strategy, replica), [replica(tf.constant([1.0, 2.0])[: i % 3]) for i in range(8)])


def test_a_scatter_into_the_shape_of_a_short_batch_runs_with_a_warning(simulator, strategy):
    def replica(x):
        with tf.GradientTape() as tape:
            tape.watch(rows := x[:, None] * [1.0, 3.0, 2.0])
            best = tf.math.top_k(rows, 2).values ** 2
        return tape.gradient(best, rows)

    assert_same(on_short_batches(strategy, replica), [replica(tf.constant([1.0, 2.0])[: i % 3]) for i in range(8)])
    (warning,) = (each for each in simulator.report().findings if each.kind == "dynamic_batch")
    assert warning.places[0].startswith("ScatterNd")


def test_a_constant_stays_one_when_it_is_repeated_for_a_short_batch(strategy):
    def replica(x):
        return tf.repeat(tf.concat([x, [5.0]], 0)[:, None] * [1.0, 3.0], [2, 1], axis=1)

    assert_same(on_short_batches(strategy, replica), [replica(tf.constant([1.0, 2.0])[: i % 3]) for i in range(8)])


def test_a_size_crosses_between_the_cores_of_a_replica(simulator):
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver("")
    topology = tf.tpu.experimental.initialize_tpu_system(resolver)
    assignment = tf.tpu.experimental.DeviceAssignment.build(topology, computation_shape=[1, 1, 1, 2], num_replicas=4)
    strategy = tf.distribute.TPUStrategy(resolver, assignment)

    def replica(x, m):
        with strategy.extended.experimental_logical_device(1):
            rows = kept(x, m) * 2
        return rows + 1

    assert_same(on_replicas(strategy, replica), [kept(x, m) * 2 + 1 for x, m in INPUTS])
    assert "unlike_collectives" not in [each.kind for each in simulator.report().findings]
