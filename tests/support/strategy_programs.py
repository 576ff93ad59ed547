"""Programs that take any distribution strategy. Run as a module, it saves what eight mirrored CPU devices give."""

import sys
import tempfile

import keras
import numpy as np
import tensorflow as tf

from tpusim.tf import private

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def run(name, strategy):
    keras.utils.set_random_seed(3)
    results = PROGRAMS[name](strategy, np.random.default_rng(5))
    return np.concatenate([np.ravel(each).astype(np.float64) for each in tf.nest.flatten(results)])


def tpu_strategy():
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu="a-name-in-some-cloud")
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)


def _floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


@program
def dropout_with_validation_and_callbacks(strategy, rng):
    """Arrays as input, with a last batch that leaves replicas empty."""
    x, y = _floats(rng, 75, 6), rng.integers(0, 2, (75, 1)).astype(np.float32)
    with strategy.scope():
        layers = [keras.layers.Dense(8, "swish"), keras.layers.Dropout(0.3), keras.layers.Dense(1, "sigmoid")]
        model = keras.Sequential([keras.Input((6,)), *layers])
        metrics = [keras.metrics.AUC(num_thresholds=10), keras.metrics.Precision()]
        model.compile(keras.optimizers.AdamW(0.01, global_clipnorm=1.0), "binary_crossentropy", metrics=metrics)
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
    ]
    history = model.fit(x, y, 32, 2, verbose=0, shuffle=False, validation_data=(x[:32], y[:32]), callbacks=callbacks)
    return history.history, model.get_weights(), model.predict(x[:35], 32, verbose=0)


@program
def embedding_and_lstm(strategy, rng):
    tokens = rng.integers(0, 9, (32, 5)).astype(np.int32)
    data = tf.data.Dataset.from_tensor_slices((tokens, tokens[:, 0] % 3)).batch(16, drop_remainder=True)
    with strategy.scope():
        layers = [keras.layers.Embedding(9, 4), keras.layers.LSTM(4), keras.layers.Dense(3, "softmax")]
        model = keras.Sequential([keras.Input((5,), dtype="int32"), *layers])
        # Keras cannot give MirroredStrategy several steps at once, and their number does not change the values.
        steps = 2 if isinstance(strategy, tf.distribute.TPUStrategy) else 1
        model.compile(keras.optimizers.Adagrad(0.1), "sparse_categorical_crossentropy", steps_per_execution=steps)
    return model.fit(data, epochs=2, verbose=0, shuffle=False).history, model.get_weights()


@program
def datasets_from_function_and_checkpoints(strategy, rng):
    """Each replica has sequences of another length."""
    rows = [_floats(rng, 1 + index % 3, 3) for index in range(32)]

    def dataset(context):
        spec = tf.TensorSpec((None, 3))
        batch = context.get_per_replica_batch_size(16)
        return tf.data.Dataset.from_generator(lambda: iter(rows), output_signature=spec).padded_batch(batch)

    with strategy.scope():
        weights = tf.Variable(_floats(rng, 3, 2))
        count = tf.Variable(
            0.0, synchronization=tf.VariableSynchronization.ON_READ, aggregation=tf.VariableAggregation.SUM
        )

    def replica(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.tanh(tf.einsum("btd,de->bte", x, weights)))
        weights.assign_sub(tf.distribute.get_replica_context().all_reduce("MEAN", tape.gradient(loss, weights)))
        count.assign_add(tf.cast(tf.shape(x)[1], tf.float32))
        return loss

    @tf.function
    def epoch(batches):
        total = 0.0
        for batch in batches:
            total += strategy.reduce("SUM", strategy.run(replica, (batch,)), None)
        return total

    batches = strategy.distribute_datasets_from_function(dataset)
    checkpoint = tf.train.Checkpoint(weights=weights)
    with tempfile.TemporaryDirectory() as folder:
        first = epoch(batches)
        path = checkpoint.write(f"{folder}/model")
        second = epoch(batches)
        checkpoint.read(path)
    return first, second, epoch(batches), weights.numpy(), count.numpy()


@program
def gathering_and_ops_from_tensorflow(strategy, rng):
    matrices = _floats(rng, 8, 3, 3)
    shards = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(matrices[context.replica_id_in_sync_group])
    )

    @tf.function
    def replica(x):
        positive = x @ tf.transpose(x) + tf.eye(3)
        image = tf.image.resize(x[None, :, :, None], (5, 4))[0, :, :, 0]
        everyone = tf.distribute.get_replica_context().all_gather(x[:1], axis=0)
        return tf.linalg.cholesky(positive), tf.linalg.inv(positive), image, tf.abs(tf.signal.rfft(x)), everyone

    outputs = strategy.run(replica, (shards,))
    return [strategy.gather(each, axis=0) for each in outputs], strategy.reduce("MEAN", outputs[0], axis=0)


@program
def masked_loss(strategy, rng):
    """The size of what boolean_mask gives depends on values."""
    data = tf.data.Dataset.from_tensor_slices((_floats(rng, 64, 3), rng.integers(0, 3, 64).astype(np.int32)))
    with strategy.scope():
        weights = tf.Variable(_floats(rng, 3, 3))

    def replica(x, labels):
        with tf.GradientTape() as tape:
            logits, kept = x @ weights, labels > 0
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels[kept], tf.boolean_mask(logits, kept))
            loss = tf.reduce_sum(losses) / (1 + tf.cast(tf.shape(losses)[0], tf.float32))
        weights.assign_sub(tf.distribute.get_replica_context().all_reduce("MEAN", tape.gradient(loss, weights)))
        return loss, tf.size(tf.unique(labels).y)

    @tf.function
    def step(batch):
        return strategy.experimental_local_results(strategy.run(replica, batch))

    batches = strategy.experimental_distribute_dataset(data.batch(32, drop_remainder=True))
    return [step(batch) for batch in batches], weights.numpy()


@program
def sizes_from_values_and_a_defun(strategy, rng):
    """Slices of a run-time length, a masked tensor that passes between functions, and the Defun in ctc_loss."""
    logits = _floats(rng, 8, 5, 3)
    data = tf.data.Dataset.from_tensors((logits, 1 + np.arange(8, dtype=np.int32) % 4)).unbatch()
    (shards,) = strategy.distribute_datasets_from_function(lambda context: data)
    positive, total = tf.function(lambda x: x[x > 0]), tf.function(lambda x: tf.reduce_sum(x))

    def replica(x, length):
        with tf.GradientTape() as tape:
            tape.watch(x)
            ctc = tf.nn.ctc_loss(tf.constant([[1, 2]]), x[None], [2], [5], logits_time_major=False, blank_index=0)
            loss = ctc + tf.reduce_sum(tf.sin(x[:length])) + tf.reduce_mean(x[length:, 1:] ** 2)
        return loss, tape.gradient(loss, x), total(positive(x))

    @tf.function
    def step(shards):
        return strategy.experimental_local_results(strategy.run(replica, shards))

    return step(shards)


if __name__ == "__main__":
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 8)
    mirrored = tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(8)])
    with private.without_autotuning():
        np.savez(sys.argv[1], **{name: run(name, mirrored) for name in PROGRAMS})
