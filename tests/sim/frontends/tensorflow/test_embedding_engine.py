"""TPUEmbedding, against NumPy."""

import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest

import tpusim
from support import embeddings as oracle
from support.embeddings import as_step, by_replica, joined
from tpusim.report.advice import TIME_KINDS

ROWS, WIDTH, BATCH = 37, 3, 4
FIRST = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float32)


@contextmanager
def on_slice(tpu="tpu7x-2", **options):
    from support.strategy_programs import tpu_strategy

    with tpusim.simulate_tensorflow(tpu, **options) as simulator:
        yield simulator, tpu_strategy()


def table_of(tf, name="table", **options):
    def initializer(shape, dtype, shard_info=None):
        return FIRST[shard_info.offset[0] :][: shard_info.shape[0]] if shard_info else FIRST

    return tf.tpu.experimental.embedding.TableConfig(ROWS, WIDTH, initializer, name=name, **options)


def one_feature(tf, strategy, optimizer=None, pipelined=False, table=None, **options):
    api = tf.tpu.experimental.embedding
    with strategy.scope():
        feature = api.FeatureConfig(table or table_of(tf, combiner="sum"), **options)
        embedding = api.TPUEmbedding(feature, optimizer or api.SGD(1.0), pipelined)
        embedding.build(per_replica_batch_size=BATCH)
    return embedding


def stepper(tf, strategy, embedding, enqueues=True, training=True, applies=True):
    def on_core():
        rows = embedding.dequeue()
        if applies:
            embedding.apply_gradients(tf.ones_like(rows))
        return rows

    @tf.function(autograph=False)
    def step(ids):
        if enqueues:
            embedding.enqueue(ids, training=training)
        return strategy.run(on_core)

    return step


def saved_table(tf, embedding, folder, name="table"):
    path = tf.train.Checkpoint(embedding=embedding).write(str(folder / "saved"))
    return tf.train.load_variable(path, f"embedding/{name}/.ATTRIBUTES/VARIABLE_VALUE")


def test_two_hosts_train_checkpoint_and_replay(tf, tmp_path):
    api, rng = tf.tpu.experimental.embedding, np.random.default_rng(1)
    limits = {"clipvalue": 0.5, "clip_weight_max": 1.0, "weight_decay_factor": 0.1}

    def limited(state, gradient, rate):
        return {"x": np.minimum(state["x"] * (1 - 0.1 * rate) - rate * np.clip(gradient, -0.5, 0.5), 1)}

    with on_slice("v4-16", record=tmp_path / "run.tpurec", check_values=True) as (simulator, strategy):
        with strategy.scope():
            rate = tf.Variable(0.0)
            # Each has its combiner, its kind of input, its longest list and its update. 400 ids take several rounds.
            plans = {
                "a": ("sum", oracle.dense, 1, oracle.adagrad, api.Adagrad(rate.read_value)),
                "b": ("mean", oracle.sparse, 400, oracle.adam, api.Adam(rate.read_value)),
                "c": (
                    *("sqrtn", oracle.ragged, 3, limited),
                    api.SGD(rate.read_value, multiply_weight_decay_factor_by_learning_rate=True, **limits),
                ),
            }
            features = {
                name: api.FeatureConfig(table_of(tf, name, combiner=plan[0], optimizer=plan[-1]), output_shape=[BATCH])
                for name, plan in plans.items()
            }
            embedding = api.TPUEmbedding(features, None)
            embedding.build()

        @tf.function(autograph=False)
        def on_core():
            rows = embedding.dequeue()
            embedding.apply_gradients({name: each + 1 for name, each in rows.items()})
            return rows

        @tf.function(autograph=False, reduce_retracing=True)
        def enqueue(ids, weights):
            embedding.enqueue(ids, weights)

        states = {name: {"x": FIRST} for name in plans}
        for step_rate in (0.1, 0.05):
            rate.assign(step_rate)
            lists = {
                name: oracle.single_ids(rng, 8 * BATCH, ROWS) if n == 1 else oracle.random_lists(rng, 8 * BATCH, 30, n)
                for name, (_, _, n, _, _) in plans.items()
            }
            parts = [{k: plans[k][1](tf, v[r * BATCH :][:BATCH]) for k, v in lists.items()} for r in range(8)]
            enqueue(*(by_replica(strategy, lambda r, i=i, p=parts: {k: v[i] for k, v in p[r].items()}) for i in (0, 1)))
            found = strategy.run(on_core)
            for name, (combiner, _, _, update, _) in plans.items():
                matrix = oracle.mixing(lists[name], ROWS, combiner)
                rows = matrix @ states[name]["x"]
                np.testing.assert_allclose(joined(strategy, found[name]), rows, atol=1e-4)
                states[name] = oracle.on_touched_rows(
                    update, states[name], matrix.T @ (rows + 1), step_rate, matrix.any(0)
                )
        for name, state in states.items():
            np.testing.assert_allclose(saved_table(tf, embedding, tmp_path, name), state["x"], atol=1e-4)
        report = simulator.report()
    assert {each.kind for each in report.findings} <= {"recompilation", *TIME_KINDS}
    replayed = tpusim.replay(tmp_path / "run.tpurec")
    assert (replayed.status, replayed.digest) == ("ok", report.digest)


@pytest.mark.parametrize("form", [oracle.sparse, oracle.ragged])
def test_a_sequence_enqueued_inside_the_step_is_cut_padded_and_quantized(tf, form):
    lists = [(np.array(ids, np.int64), np.ones(len(ids), np.float32)) for ids in ([5, 6, 7], [], [8], [9, 9])]
    with on_slice() as (_, strategy):
        table = table_of(tf, quantization_config=tf.tpu.experimental.embedding.QuantizationConfig(5, -1, 1))
        embedding = one_feature(tf, strategy, table=table, max_sequence_length=2)

        def on_core(ids):
            embedding.enqueue(ids, training=False)
            return embedding.dequeue()

        found = as_step(tf, strategy, on_core)(form(tf, lists)[0])
    rows = np.vstack([np.round(np.clip(FIRST, -1, 1) * 2) / 2, np.zeros(WIDTH)])
    np.testing.assert_allclose(found.values[1], rows[[[5, 6], [-1, -1], [8, -1], [9, 9]]])


@pytest.mark.parametrize(("pipelined", "updates_seen"), [(False, [0, 1, 2]), (True, [0, 0, 1])])
def test_a_loop_on_the_cores_takes_batches_in_order(tf, tmp_path, pipelined, updates_seen):
    with on_slice() as (_, strategy):
        embedding = one_feature(tf, strategy, pipelined=pipelined)

        @tf.function
        def on_core():
            found = tf.TensorArray(tf.float32, 3)
            for index in tf.range(3):
                rows = embedding.dequeue()
                embedding.apply_gradients(tf.ones_like(rows))
                found = found.write(index, rows)
            return found.stack()

        @tf.function(autograph=False)
        def steps():
            for own in (10, 11, 12):
                embedding.enqueue(tf.constant([0, 1, 2, own]))
            return strategy.run(on_core)

        found = steps().values[0].numpy()
        np.testing.assert_allclose(found[:, 0], FIRST[0] - 2 * np.array(updates_seen)[:, None], atol=1e-5)
        np.testing.assert_allclose(found[:, 3], FIRST[10:13])
        np.testing.assert_allclose(saved_table(tf, embedding, tmp_path)[0], FIRST[0] - 6, atol=1e-5)


def test_a_thread_may_enqueue_before_or_after_the_step_starts(tf):
    def digests(is_ahead):
        with on_slice() as (simulator, strategy), ThreadPoolExecutor(1) as pool:
            embedding = one_feature(tf, strategy)
            enqueue, step = tf.function(embedding.enqueue, autograph=False), stepper(tf, strategy, embedding, False)
            batches = [tf.range(BATCH) + 10 * index for index in range(3)]
            for function in (enqueue, step):
                function.get_concrete_function(batches[0])
            feeding = pool.submit(lambda: list(map(enqueue, batches)))
            if is_ahead:
                feeding.result()
            for index, ids in enumerate(batches):
                np.testing.assert_array_equal(step(ids).values[1], FIRST[10 * index :][:BATCH])
            feeding.result()
            return simulator.report().digest

    assert digests(True) == digests(False)


def test_each_core_of_a_partitioned_replica_brings_its_half_of_the_batch(tf, tmp_path):
    with tpusim.simulate_tensorflow("v3-8") as simulator:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver()
        topology = tf.tpu.experimental.initialize_tpu_system(resolver)
        assignment = tf.tpu.experimental.DeviceAssignment.build(topology, [1, 1, 1, 2], num_replicas=2)
        strategy = tf.distribute.TPUStrategy(resolver, assignment, experimental_spmd_xla_partitioning=True)
        embedding, ids = one_feature(tf, strategy), np.arange(4 * BATCH)[::-1].reshape(2, -1)

        def on_core():
            rows = strategy.experimental_split_to_logical_devices(embedding.dequeue(), [2, 1])
            embedding.apply_gradients(rows / 2)
            return rows

        tf.function(embedding.enqueue, autograph=False)(by_replica(strategy, lambda r: tf.constant(ids[r])))
        np.testing.assert_array_equal(joined(strategy, as_step(tf, strategy, on_core)()), FIRST[ids.ravel()])
        np.testing.assert_array_equal(saved_table(tf, embedding, tmp_path)[: ids.size], FIRST[: ids.size] / 2)
        assert ("unsplit_cost" in {each.kind for each in simulator.report().findings}) == (not find_spec("jaxlib"))


def test_adam_that_is_not_lazy_moves_rows_of_earlier_batches(tf, tmp_path):
    with on_slice() as (_, strategy):
        embedding = one_feature(tf, strategy, tf.tpu.experimental.embedding.Adam(0.1, lazy_adam=False))
        step, state = stepper(tf, strategy, embedding), {"x": FIRST}
        for ids in (np.arange(4), np.arange(2, 6)):
            step(tf.constant(ids))
            state = oracle.adam(state, 2 * np.isin(np.arange(ROWS), ids)[:, None], 0.1)
        np.testing.assert_allclose(saved_table(tf, embedding, tmp_path), state["x"], atol=1e-4)


@pytest.mark.parametrize(
    ("mistake", "steps", "key"),
    [
        ({"enqueues": False}, 1, "embedding_ids"),
        ({"training": False}, 1, "embedding_update_ids"),
        ({"applies": False}, 2, "embedding_gradients"),
    ],
)
def test_a_missing_call_is_a_hang(tf, mistake, steps, key):
    with on_slice() as (simulator, strategy):
        step = stepper(tf, strategy, one_feature(tf, strategy), **mistake)
        for _ in range(steps - 1):
            step(tf.range(BATCH))
        with pytest.raises(tpusim.Deadlock, match="embedding"):
            step(tf.range(BATCH))
        assert key in {edge.on for edge in simulator.report().waits}


def test_initialising_again_drops_the_tables_and_what_was_enqueued(tf, tmp_path):
    from support.strategy_programs import tpu_strategy

    with on_slice(record=tmp_path / "run.tpurec") as (_, strategy):
        old = one_feature(tf, strategy)
        tf.function(old.enqueue, autograph=False)(tf.fill([BATCH], 20))
        strategy = tpu_strategy()
        with pytest.raises(tf.errors.InvalidArgumentError, match="not configured"):
            stepper(tf, strategy, old)(tf.range(BATCH))
        step = stepper(tf, strategy, one_feature(tf, strategy))
        np.testing.assert_array_equal(step(tf.range(BATCH)).values[0], FIRST[:BATCH])
        with pytest.raises(tf.errors.InvalidArgumentError, match="has the id 37"):
            step(tf.fill([BATCH], ROWS))
    assert tpusim.replay(tmp_path / "run.tpurec").status != "diverged"


def test_a_graph_with_its_own_configuration_runs_in_a_session_and_from_a_file(tf, tmp_path):
    from tensorflow.core.protobuf.tpu.tpu_embedding_configuration_pb2 import TPUEmbeddingConfiguration

    optimizer = {"momentum": {"momentum": 0.5}, "learning_rate": {"constant": 1}}
    config = TPUEmbeddingConfiguration(
        table_descriptor=[{"vocabulary_size": ROWS, "dimension": WIDTH, "optimization_parameters": optimizer}],
        feature_descriptor=[{"input_shape": [2]}],
        mode="TRAINING",
        num_hosts=1,
        num_tensor_cores=2,
    )
    raw, v1, text, shard = tf.raw_ops, tf.compat.v1, config.SerializeToString(), {"num_shards": 1, "shard_id": 0}

    def on_core():
        (rows,) = raw.RecvTPUEmbeddingActivations(num_outputs=1, config=text)
        return rows, raw.SendTPUEmbeddingGradients(inputs=[tf.ones_like(rows)], learning_rates=[], config=text)

    with tf.Graph().as_default() as graph:
        with tf.control_dependencies([v1.tpu.initialize_system(embedding_config=config)]):
            raw.LoadTPUEmbeddingMomentumParameters(
                parameters=FIRST, momenta=0 * FIRST, table_id=0, name="load", **shard
            )
        unused = {"sample_indices_or_row_splits": [np.int32([])], "aggregation_weights": [np.float32([])]}
        enqueue = partial(raw.EnqueueTPUEmbeddingArbitraryTensorBatch, mode_override="unspecified", **unused)
        tf.group([enqueue(embedding_indices=[[core, 4]], device_ordinal=core) for core in (0, 1)], name="enqueue")
        tf.identity(v1.tpu.replicate(on_core, [[], []])[1][0], "rows")
        retrieved = raw.RetrieveTPUEmbeddingMomentumParameters(table_id=0, **shard)
    with tpusim.simulate_tensorflow("v3-8"), v1.Session(graph=graph) as session:
        for _ in range(2):
            for target in ("load", "enqueue", "rows", "enqueue", "rows"):
                session.run(target)
            np.testing.assert_allclose(session.run(retrieved)[0][[1, 4]], FIRST[[1, 4]] - [[2.5], [5]], atol=1e-5)
    path = tf.io.write_graph(graph, str(tmp_path), "graph.pb", as_text=False)
    names = {"init": ["load"], "fetch": ["rows:0"], "target": ["enqueue"]}
    np.testing.assert_array_equal(tpusim.run(path, **names).outputs["rows:0"], FIRST[[1, 4]])
    assert tpusim.compile(path, **names).compilations == 1
    assert {each.key for each in tpusim.estimate(path, **names).channels} == {"embedding_ids", "embedding_update_ids"}


def test_tables_count_against_hbm(tf):
    api = tf.tpu.experimental.embedding
    with on_slice("v3-8") as (_, strategy), pytest.raises(tf.errors.ResourceExhaustedError, match="embedding tables"):
        # The weights alone would fit, at 6.4 GB a core.
        one_feature(tf, strategy, api.Adam(), table=api.TableConfig(10**8, 128, name="huge"))


@pytest.mark.parametrize(
    ("tpu", "feature", "count"),
    [("v3-8", "V1", 2), ("v4-8", "V1", 4), ("v5e-4", "UNSUPPORTED", 0), ("v5p-8", "V2", 4), ("v6e-4", "V2", 2)],
)
def test_the_hardware_feature_is_the_chips(tf, tpu, feature, count):
    with on_slice(tpu) as (_, strategy):
        found = strategy.extended.tpu_hardware_feature
        assert (found.embedding_feature.value, found.num_embedding_devices_per_chip) == (feature, count)
        if not count:
            with pytest.raises(tf.errors.InvalidArgumentError, match="UNSUPPORTED"):
                one_feature(tf, strategy)


def test_the_estimate_of_a_loop_finds_no_batch_unread(tf, tmp_path):
    body = """
        import tensorflow as tf
        api, strategy = tf.tpu.experimental.embedding, tf.distribute.TPUStrategy()
        with strategy.scope():
            embedding = api.TPUEmbedding(api.FeatureConfig(api.TableConfig(64, 8), output_shape=[8]), api.SGD(0.1))

        @tf.function
        def train(ids):
            for _ in tf.range(3):
                embedding.enqueue(ids, training=True)
                strategy.run(lambda: embedding.apply_gradients(embedding.dequeue()))

        train(strategy.experimental_distribute_values_from_function(lambda _: tf.range(8)))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(body))
    estimate = tpusim.estimate(tmp_path / "train.py")
    assert estimate.ok
    assert "unread_messages" not in {each.kind for each in estimate.findings}
