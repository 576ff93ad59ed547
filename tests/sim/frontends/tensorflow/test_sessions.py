"""TensorFlow 1 Sessions. The oracle is NumPy, or the same graph without the TPU."""

import threading

import numpy as np
import pytest

import tpusim

tf = pytest.importorskip("tensorflow")
from tensorflow.python import tf2  # noqa: E402
from tensorflow.python.ops import control_flow_util, data_flow_ops  # noqa: E402
from tensorflow.python.tpu import tpu_feed, training_loop  # noqa: E402

v1 = tf.compat.v1
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(16, 3)).astype("f"), RANDOM.normal(size=(16, 1)).astype("f")


@pytest.fixture
def session(simulator):
    with tf.Graph().as_default(), v1.Session("grpc://tpu.invalid:8470") as opened:
        yield opened


@pytest.fixture(params=[False, True], ids=["frames", "functions"])
def either_control_flow(request, monkeypatch):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", request.param)


def descend(steps, rate=0.1):
    weights = np.zeros((3, 1), "f")
    for _ in range(steps):
        weights -= rate * 2 * X.T @ (X @ weights - Y) / len(X)
    return weights


def sharded_training():
    def step(x, y):
        weights = v1.get_variable("weights", (3, 1), initializer=v1.zeros_initializer())
        loss = tf.reduce_mean((x @ weights - y) ** 2)
        with tf.control_dependencies(
            [v1.tpu.CrossShardOptimizer(v1.train.GradientDescentOptimizer(0.1)).minimize(loss)]
        ):
            return loss[None]

    x, y = v1.placeholder(tf.float32, X.shape, "x"), v1.placeholder(tf.float32, Y.shape, "y")
    return v1.tpu.batch_parallel(step, [x, y], num_shards=8)[0], {x: X, y: Y}


def test_the_system_is_found(session):
    topology = tf.tpu.experimental.Topology(session.run(v1.tpu.initialize_system()))
    assert topology.num_tpus_per_task == sum(each.device_type == "TPU" for each in session.list_devices()) == 8
    assert session.run(v1.tpu.shutdown_system()) is None


def test_training_is_saved_and_restored_and_compiles_once(simulator, tmp_path):
    with tf.Graph().as_default() as graph:
        losses, feeds = sharded_training()
        mean, (weights,) = tf.reduce_mean(losses), v1.global_variables()
        saver = v1.train.Saver()
        with v1.train.MonitoredSession() as monitored:
            before = graph.as_graph_def()
            assert monitored.run(mean, feeds) == pytest.approx(np.mean(Y**2))
            assert monitored.run(losses, feeds).shape == (8,)
            path = monitored.run_step_fn(lambda step_context: saver.save(step_context.session, f"{tmp_path}/saved"))
            assert (graph.as_graph_def(), simulator.report().compilations) == (before, 1)
        with v1.Session() as later:
            with pytest.raises(tf.errors.FailedPreconditionError, match="weights"):
                later.run(losses, feeds)
            saver.restore(later, path)
            later.make_callable(losses, list(feeds))(X, Y)
            np.testing.assert_allclose(weights.eval(), descend(3), rtol=1e-5)


def test_a_graph_may_grow_and_either_side_may_write(session):
    total = tf.Variable(1.0)
    total.initializer.run()
    (doubled,) = v1.tpu.rewrite(lambda: total.assign(total * 2))
    assert (doubled.eval(), session.make_callable(doubled)()) == (2, 4)
    session.run(total.assign_add(1.0))
    assert session.run({"sum": doubled + 1}) == {"sum": 11}
    assert session.run(doubled + 1, {doubled: 0.0}) == 1
    assert type(total.eval()) is type(doubled.eval()) is np.float32


def test_a_cluster_with_no_results_runs_as_a_target(session):
    count = tf.Variable(0)
    steps = v1.tpu.replicate(lambda: count.assign_add(2).op, [[], []])
    count.initializer.run()
    session.run(steps)
    tf.group(steps).run()
    assert count.eval() == 4


def test_a_session_goes_on_after_the_block():
    with tf.Graph().as_default():
        with tpusim.simulate_tensorflow():
            session, count = v1.InteractiveSession(), tf.Variable(3)
            count.initializer.run()
            session.run(v1.tpu.rewrite(lambda: count.assign_add(4)))
        assert (count + 1).eval() == 8
        session.close()


def test_a_session_from_before_the_block_is_refused():
    with tf.Graph().as_default(), v1.Session() as session, tpusim.simulate_tensorflow():
        assert session.run(tf.constant(1)) == 1
        with pytest.raises(tpusim.InputError, match="inside the block"):
            session.run(v1.tpu.rewrite(tf.sin, [tf.ones(2)]))


def test_steps_share_the_sessions_iterators_and_tables(session):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 2, 3], [10.0, 20.0, 30.0]), -1.0)
    iterator = v1.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices([0, 1, 2, 3]))
    key = iterator.get_next_as_optional().get_value()
    other = iterator.get_next()

    def step(key):
        return tf.reshape(v1.tpu.outside_compilation(table.lookup, key + 1), ()) * 2

    (looked_up,), (negated,) = v1.tpu.rewrite(step, [key]), v1.tpu.rewrite(tf.negative, [other])
    session.run(tf.group(v1.tpu.initialize_system(), iterator.initializer, v1.tables_initializer()))
    assert [session.run(key), session.run([looked_up, key]), session.run(negated), other.eval()] == [0, [40, 1], -2, 3]
    with pytest.raises(tf.errors.OutOfRangeError):
        negated.eval()


def test_reference_variables_work_on_the_host(session):
    steps, scale = (v1.Variable(each, use_resource=False) for each in (0, 2.0))
    (scaled,) = v1.tpu.rewrite(lambda x: x * scale, [tf.constant(3.0)])
    with tf.control_dependencies([scaled]):
        updates = [v1.assign_add(steps, 1), v1.assign(scale, scaled)]
    with tf.control_dependencies(updates):
        after = scale.read_value()
    session.run(v1.global_variables_initializer())
    assert [session.run([after, updates[0]]) for _ in range(2)] == [[6, 1], [18, 2]]


def test_a_host_loop_feeds_a_loop_on_the_cores(session, either_control_flow):
    numbers = v1.data.make_one_shot_iterator(tf.data.Dataset.range(100).map(lambda n: tf.cast(n, tf.float32)))
    queue = tpu_feed.InfeedQueue(number_of_tuple_elements=1)

    def enqueue(trip):
        with tf.control_dependencies(
            queue.generate_enqueue_ops([[numbers.get_next()[None]], [tf.ones(1)]], lambda i: i)
        ):
            return trip + 1

    def add_if_even(total, x):
        return tf.cond(tf.equal(x[0] % 2, 0), lambda: total + x[0], lambda: total)

    feeding = tf.while_loop(lambda trip: trip < 5, enqueue, [0], parallel_iterations=1)
    loop = v1.tpu.shard(lambda: training_loop.repeat(5, add_if_even, [0.0], queue), num_shards=2)
    assert [session.run([loop, feeding])[0][0].tolist() for _ in range(2)] == [[6, 0], [14, 0]]


def test_clusters_run_inside_nested_host_loops_and_branches(session, either_control_flow):
    def build(square):
        def outer(i, x):
            inner = tf.while_loop(lambda j, x: j < i, lambda j, x: (j + 1, x / 2 + offset), (0, x))[1]
            return i + 1, tf.cond(i > 0, lambda: square(inner), lambda: inner)

        offset = tf.constant(0.25)
        return tf.while_loop(lambda i, x: i < 3, outer, (0, tf.constant(2.0)))[1]

    assert session.run(build(lambda x: v1.tpu.rewrite(tf.square, [x])[0])) == session.run(build(tf.square))


def test_a_strategy_takes_a_distributed_dataset(session, monkeypatch):
    monkeypatch.setattr(tf2, "enabled", lambda: False)
    strategy = v1.distribute.experimental.TPUStrategy()
    with strategy.scope():
        seen = tf.Variable(
            0.0, synchronization=tf.VariableSynchronization.ON_READ, aggregation=tf.VariableAggregation.SUM
        )
    data = strategy.experimental_distribute_dataset(tf.data.Dataset.range(32, output_type=tf.float32).batch(16, True))
    iterator = data.make_initializable_iterator()
    step = strategy.run(lambda batch: seen.assign_add(tf.reduce_sum(batch)), (iterator.get_next(),))
    session.run([v1.global_variables_initializer(), iterator.initializer])
    for _ in range(2):
        session.run(strategy.experimental_local_results(step))
    assert session.run(seen.read_value()) == sum(range(32))


def test_random_values_follow_the_seed_and_never_repeat():
    def draws(seed):
        with tpusim.simulate_tensorflow(seed=seed), tf.Graph().as_default(), v1.Session() as session:
            start = tf.Variable(tf.random.normal(()))
            (step,) = v1.tpu.rewrite(tf.add, [start, tf.random.normal(())])
            start.initializer.run()
            return [start.eval(), step.eval(), session.run([step, start])[0]]

    first = draws(1)
    assert first == draws(1)
    assert len({*first, *draws(2)}) == 6


def test_mistakes_are_tensorflows_errors_and_name_the_line(session):
    x = v1.placeholder(tf.float32, (), "x")
    with pytest.raises(tf.errors.InvalidArgumentError, match="No value was given for 'x'"):
        session.run(v1.tpu.rewrite(tf.sin, [x]))
    with pytest.raises(tpusim.CompileError, match=r"AsString .*test_sessions\.py:\d+"):
        session.run(v1.tpu.rewrite(lambda x: tf.strings.length(tf.strings.as_string(x)), [x]), {x: 1})
    with pytest.raises(tpusim.Deadlock, match="infeed of core 0 ran dry"):
        session.run(v1.tpu.rewrite(lambda: tf.raw_ops.InfeedDequeue(dtype=tf.float32, shape=[])))
    assert session.run(v1.tpu.rewrite(tf.square, [x]), {x: 3}) == [9]


def test_a_host_loop_with_a_branch_has_a_gradient(session, either_control_flow):
    x = tf.constant([1.0, -2.0, 3.0])
    (gradient,) = tf.gradients(tf.map_fn(lambda a: tf.cond(a > 0, lambda: a * a, lambda: a * a * a), x), x)
    assert session.run(v1.tpu.rewrite(tf.negative, [gradient]))[0].tolist() == [-2, -12, -6]


def test_a_callable_takes_its_options_by_position(session):
    x = v1.placeholder(tf.float32, ())
    assert session.make_callable(v1.tpu.rewrite(tf.square, [x]), [x], True)(3, options=v1.RunOptions()) == [9]


def test_a_tensors_handle_is_refused_by_name(session):
    x = v1.placeholder(tf.float32, ())
    with pytest.raises(tpusim.InputError, match="handle"):
        session.run(v1.tpu.rewrite(tf.square, [x]), {x: session.run(v1.get_session_handle(tf.constant(1.0)))})


@pytest.mark.parametrize("is_staged", [False, True], ids=["queue", "staging area"])
def test_one_run_fills_and_empties_a_queue_of_the_host(session, is_staged):
    if is_staged:
        area = data_flow_ops.StagingArea([tf.float32], [()], capacity=1)
        put, take = lambda x: area.put([x]), lambda: tf.reshape(area.get(), ())
    else:
        queue = tf.queue.FIFOQueue(1, tf.float32, [()])
        put, take = queue.enqueue, queue.dequeue
    put_square = put(v1.tpu.rewrite(tf.square, [tf.constant(2.0)])[0])
    assert session.run([take(), put_square])[0] == 4
    session.run(put_square)
    assert session.run([put(tf.constant(3.0)), v1.tpu.rewrite(tf.square, [take()])])[1] == [16]
    with pytest.raises(tpusim.Deadlock, match="for room"):
        session.run(put_square)
    assert session.run(take()) == 3


def test_a_daemon_that_held_the_simulator_still_shows_its_errors(monkeypatch):
    def work():
        with tpusim.simulate_tensorflow(), tf.Graph().as_default(), v1.Session() as session:
            session.run(v1.tpu.initialize_system())
        raise KeyError

    errors = []
    monkeypatch.setattr(threading, "excepthook", lambda uncaught: errors.append(uncaught.exc_type))
    (thread := threading.Thread(target=work, daemon=True)).start()
    thread.join()
    assert errors == [KeyError]


def test_a_later_node_may_have_the_name_of_an_earlier_scope(session, either_control_flow):
    with v1.variable_scope("scale"):
        factor = v1.get_variable("factor", initializer=2.0, use_resource=True)
    session.run(factor.initializer)
    x = v1.placeholder(tf.float32, ())
    (start,) = v1.get_default_graph().create_op("Identity", [x], name="scale/").outputs
    power = tf.while_loop(lambda trip, _: trip < 3, lambda trip, y: (trip + 1, y * factor * x), (0, start))[1]
    (slope,) = v1.gradients(power, x)
    assert start.op.name == "scale"
    assert session.run([power, slope], {x: 3.0}) == [8 * 3**4, 32 * 3**3]
    assert session.run(v1.tpu.rewrite(tf.negative, [power]), {x: 1.0}) == [-8]


def test_feeds_are_empty_after_a_shutdown(tmp_path):
    with tpusim.simulate_tensorflow(record=tmp_path / "run.tpurec") as simulator, tf.Graph().as_default():
        x = v1.placeholder(tf.float32, ())
        enqueue = tf.raw_ops.InfeedEnqueue(input=x, shape=(), device_ordinal=0)
        dequeue = tf.raw_ops.OutfeedDequeue(dtype=tf.float32, shape=(), device_ordinal=0)

        def echo_twice():
            value = tf.raw_ops.InfeedDequeue(dtype=tf.float32, shape=())
            return [tf.raw_ops.OutfeedEnqueue(input=value) for _ in range(2)]

        step = v1.tpu.rewrite(echo_twice)
        for first in (10, 20):
            with v1.Session() as session:
                session.run(v1.tpu.initialize_system())
                for each in (first, first + 1):
                    session.run(enqueue, {x: each})
                session.run(step)
                session.run(v1.tpu.shutdown_system())
                assert session.run(dequeue) == first
    report, replayed = simulator.report(), tpusim.replay(tmp_path / "run.tpurec")
    assert {each.kind for each in report.findings} == {"unread_messages"}
    assert (replayed.status, replayed.digest) == ("ok", report.digest)


def test_a_partial_run_on_the_cpu_takes_feeds_later_and_runs_each_effect_once(session):
    a, b, count = v1.placeholder(tf.float32, ()), v1.placeholder(tf.float32, ()), tf.Variable(0.0)
    with tf.control_dependencies([bump := count.assign_add(a, read_value=False)]):
        first = count.read_value() + 1
    second, noise = first * b, tf.random.normal(())
    with tf.control_dependencies([bump]):
        third = b + 1
    session.run(count.initializer)
    session.run(v1.tpu.rewrite(lambda: count.assign_add(1.0) + 0))
    handle = session.partial_run_setup([first, second, third, noise + 0, noise], [a, b])
    value, drawn = session.partial_run(handle, [first, noise + 0], {a: 2})
    assert (value, session.partial_run(handle, [second, noise], {b: 10})) == (4, [40, drawn])
    with pytest.raises(tpusim.InputError, match="twice"):
        session.partial_run(handle, third)
    assert session.run(count) == 3
