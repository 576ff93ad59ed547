"""What a TPU refuses, in situations from public bug reports."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import tpusim

tf = pytest.importorskip("tensorflow")
import keras  # noqa: E402

from support.strategy_programs import tpu_strategy  # noqa: E402


def line_of(text):
    """The `file:line` of the calling test's first line that holds the text."""
    lines, first = inspect.getsourcelines(inspect.currentframe().f_back.f_code)
    return f"{Path(__file__).name}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def messages(strategy, replica, *args, fault=tpusim.CompileError):
    @tf.function
    def step(*args):
        return strategy.run(replica, args)

    with pytest.raises(fault) as raised:
        step(*args)
    return [finding.message for finding in raised.value.findings]


def test_a_rotation_layer_is_named_with_its_op(simulator, strategy):
    with strategy.scope():
        layers = [keras.layers.RandomRotation(0.1, name="spin"), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4, 4, 1)), *layers])
        model.compile("sgd", "mse")
    with pytest.raises(tpusim.CompileError) as raised:
        model.fit(np.ones((8, 4, 4, 1)), np.ones(8), 8, verbose=0)
    (finding,) = raised.value.findings
    for part in (
        "ImageProjectiveTransformV3",
        "/spin",
        "has no TPU kernel",
        "outside_compilation",
        line_of("model.fit"),
    ):
        assert part in finding.message
    first, cost = simulator.report().findings
    assert first.message == finding.message.replace(__file__, re.search(r" at (\S+):", first.message)[1])
    assert re.search(r"V3 .*/spin.*: 108 B to the host and 64 B back, .*us in transit", cost.message)


@pytest.mark.parametrize("soft_placement", [False, True])
def test_a_string_field_of_the_dataset_is_named(strategy, soft_placement):
    tf.config.set_soft_device_placement(soft_placement)
    data = tf.data.Dataset.from_tensor_slices({"image": np.ones(11, np.float32), "caption": ["a cat"] * 11})
    (batch,) = strategy.experimental_distribute_dataset(data.batch(16))

    def replica(batch):
        return batch["image"] * tf.cast(tf.strings.length(batch["caption"]), tf.float32)

    first = messages(strategy, replica, batch)[0]
    assert first.startswith(f"args[0]['caption'] of the TPU step ({__file__}:")
    assert "Dataset.map" in first


def test_an_old_summary_in_a_step_is_refused_with_the_ways_out(strategy):
    def replica(x):
        return x * 2, tf.strings.length(tf.raw_ops.ScalarSummary(tags="loss", values=x))

    (summary,) = (each for each in messages(strategy, replica, tf.constant(1.0)) if each.startswith("ScalarSummary"))
    for part in (line_of("raw_ops"), "outside_compilation", "set_soft_device_placement"):
        assert part in summary


def test_a_print_beside_a_step_appends_to_its_file(strategy, tmp_path):
    @tf.function
    def step(path):
        tf.print(
            "loss", strategy.reduce("sum", strategy.run(lambda: tf.ones(())), None), output_stream=f"file://{path}"
        )

    for _ in range(2):
        step(str(tmp_path / "loss.txt"))
    assert (tmp_path / "loss.txt").read_text() == "loss 8\nloss 8\n"
    with pytest.raises(tpusim.RuntimeFault, match="cannot append"):
        step(str(tmp_path / "absent" / "loss.txt"))


def test_a_print_needs_soft_placement_and_appears_on_each_replicas_host(capfd):
    def replica():
        tf.print("replica", tf.distribute.get_replica_context().replica_id_in_sync_group * 2)

    with tpusim.simulate_tensorflow("v5e-16") as simulator:
        tf.config.set_soft_device_placement(False)
        strategy = tpu_strategy()
        assert any("PrintV2" in each and line_of("tf.print") in each for each in messages(strategy, replica))
        tf.config.set_soft_device_placement(True)
        strategy.run(tf.function(replica))
        (note,) = (finding for finding in simulator.report().findings if finding.kind == "remote_print")
    printed = [line for line in capfd.readouterr().err.splitlines() if line.startswith("replica")]
    assert sorted(printed) == sorted(f"replica {2 * index}" for index in range(16))
    assert "4 machines" in note.message


def test_a_computed_tile_count_shows_its_chain_once(strategy):
    def replica(x):
        count = tf.reduce_max(tf.cast(x, tf.int32))
        return tf.cond(x[0] > 0, lambda: tf.reduce_sum(tf.tile(x, [count])), lambda: x[0])

    (message,) = messages(strategy, replica, tf.constant([1.0, 2.0]))
    assert message.startswith("Tile")
    assert "compile-time constant" in message
    assert message.index(line_of("tf.tile")) < message.index("Max") < message.index("Cast")
    assert line_of("reduce_max") in message


def test_errors_of_every_kind_come_together(strategy):
    def replica(x):
        text = tf.strings.as_string(x)
        rows = tf.reshape(x, [tf.cast(x[0], tf.int32), -1])
        return tf.strings.length(text), tf.linalg.eig(tf.eye(2) * x)[0], tf.reduce_sum(rows)

    ops = {message.split()[0] for message in messages(strategy, replica, tf.constant([1.0, 2.0]))}
    assert ops == {"AsString", "StringLength", "Eig", "Reshape"}


def test_gathering_batches_of_different_sizes_is_reported(strategy):
    (batch,) = strategy.experimental_distribute_dataset(tf.data.Dataset.range(11, output_type=tf.float32).batch(16))

    def replica(x):
        return tf.distribute.get_replica_context().all_gather(x, 0)

    (message,) = messages(strategy, replica, batch, fault=tpusim.RuntimeFault)
    assert "drop_remainder=True" in message
    assert line_of("all_gather") in message


def test_an_exception_in_host_python_is_a_fault_and_the_next_step_runs(simulator, strategy):
    def check(x):
        if x < 0:
            raise ValueError("negative")
        return x

    def replica(x):
        return tf.compat.v1.tpu.outside_compilation(lambda: tf.reshape(tf.py_function(check, [x * 2], x.dtype), ())) + 1

    (message,) = messages(strategy, replica, tf.constant(-1.0), fault=tpusim.RuntimeFault)
    assert "ValueError: negative" in message
    assert line_of("py_function") in message
    assert strategy.run(tf.function(replica), (tf.constant(1.0),)).values[7] == 3


def test_a_short_batch_that_only_some_replicas_notice_runs_with_a_warning(simulator, strategy):
    x = np.arange(27, dtype=np.float32)[:, None]
    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(2)])
    np.testing.assert_array_equal(model.predict(x, 16, verbose=0), 2 * x)
    assert "mixed_static_shapes" in [finding.kind for finding in simulator.report().findings]


def test_a_script_s_handlers_for_tensorflow_s_errors_work(strategy):
    def kind_and_text(replica, kind):
        @tf.function
        def step(x):
            return tf.debugging.check_numerics(strategy.run(replica, (x,)).values[0], "the loss")

        with pytest.raises(kind) as raised:
            step(tf.constant(0.0))
        return raised.value.status, raised.value.message

    def huge(x):
        return tf.reduce_sum(tf.sort(tf.random.uniform([1 << 16, 1 << 17]) + x)[:, 0])

    status, text = kind_and_text(tf.math.log, tf.errors.InvalidArgumentError)
    assert (status, "the loss" in text) == ("runtime_error", True)
    status, text = kind_and_text(lambda x: tf.strings.to_number(tf.as_string(x)), tf.errors.InvalidArgumentError)
    assert (status, "AsString" in text) == ("compile_error", True)
    assert kind_and_text(huge, tf.errors.ResourceExhaustedError)[0] == "out_of_memory"


def test_a_retrace_is_a_recompilation_with_its_cause(simulator, strategy):
    @tf.function
    def step(batch, rate):
        return strategy.run(lambda x: x * rate, (batch["x"],))

    for size, rate in ((2, 0.1), (2, 0.1), (3, 0.1), (3, 0.5)):
        step({"x": tf.ones(size)}, rate)
    first, second = (finding.message for finding in simulator.report().findings if finding.kind == "recompilation")
    assert "args[0]['x'] changed from float32[2] to float32[3]." in first
    assert second.startswith("Compilation 3 of step (")
    assert f"{line_of('tf.ones(size)')}): args[1] changed from 0.1 to 0.5." in second


def test_a_step_that_only_a_dataset_s_kernel_could_call_gives_one_error(strategy):
    def step(batch):
        return strategy.run(tf.reduce_sum, (batch,)).values[0]

    @tf.function
    def epoch(batches):
        return next(iter(batches.map(step).shuffle(2)))

    with pytest.raises(tpusim.CompileError) as raised:
        epoch(tf.data.Dataset.from_tensors(tf.ones((2, 2))))
    (finding,) = raised.value.findings
    assert "Dataset.reduce" in finding.message


@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize("state_shape", [tf.ensure_shape, tf.reshape])
def test_the_shape_of_a_py_function_can_be_stated_after_it(simulator, strategy, state_shape, is_set):
    tf.config.set_soft_device_placement(True)

    @tf.function
    def replica(x):
        y = tf.numpy_function(np.sort, [-x], x.dtype)
        if is_set:
            y.set_shape([3])
        return state_shape(y, [3]) * 2

    assert strategy.run(replica, (tf.constant([1, 3, 2]),)).values[0].numpy().tolist() == [-6, -4, -2]
    assert [finding.kind for finding in simulator.report().findings] == ["shape_stated_on_core"] * (not is_set)


@pytest.mark.parametrize("is_automatic", [False, True])
def test_host_ops_in_a_case_are_refused(strategy, is_automatic):
    tf.config.set_soft_device_placement(is_automatic)

    def on_the_host(x):
        if is_automatic:
            return tf.strings.to_number(tf.strings.as_string(x))
        return tf.compat.v1.tpu.outside_compilation(tf.sin, x)

    def replica(index, x):
        return tf.switch_case(index, [lambda: x, lambda: on_the_host(x * 2) + 1, lambda: -x])

    (message,) = messages(strategy, replica, tf.constant(1), tf.constant(1.0))
    assert "cannot split a Case" in message
    assert line_of("switch_case") in message
