"""Which device a tensor names, and TensorFlow's questions about its devices."""

import numpy as np
import pytest

import tpusim

tf = pytest.importorskip("tensorflow")
from tensorflow.python.client.device_lib import list_local_devices  # noqa: E402

from support.strategy_programs import tpu_strategy  # noqa: E402

MEGABYTE = (512, 512)


def name(kind, index=0, task=0):
    return f"/job:localhost/replica:0/task:{task}/device:{kind}:{index}"


def devices_of(strategy, value):
    results = strategy.experimental_local_results(value)
    assert [each.backing_device for each in results] == [each.device for each in results]
    return tuple(each.device for each in results)


@pytest.mark.parametrize("cores", [None, [[13], [2]], [[4, 5], [10, 11]]])
def test_a_steps_results_are_on_its_replicas(cores):
    with tpusim.simulate_tensorflow("v5e-16"):
        topology = tf.tpu.experimental.initialize_tpu_system()
        assignment = cores and tf.tpu.experimental.DeviceAssignment(
            topology, topology.device_coordinates.reshape(-1, 4)[cores]
        )
        strategy = tf.distribute.TPUStrategy(experimental_device_assignment=assignment)
        expected = tuple(name("TPU", core % 4, core // 4) for core, *_ in cores or zip(range(16)))

        @tf.function
        def step(x):
            return strategy.run(tf.square, (x,))

        @tf.function
        def several(x):
            last = step(x)
            for _ in tf.range(2):
                last = step(x)
            with tf.device("/CPU:0"):
                fetched = tf.identity(last.values[1])
            return last, strategy.reduce("sum", last, None), fetched

        last, total, fetched = several(tf.constant(2.0))
        assert devices_of(strategy, last) == strategy.extended.worker_devices == expected
        assert total.device == fetched.device == (last.values[1] + 1).device == name("CPU")
    assert last.values[1].device == name("CPU")


@pytest.mark.parametrize(("wrap", "drop_remainder"), [(lambda function: function, True), (tf.function, False)])
def test_inputs_are_prefetched_to_their_replica_or_its_host(wrap, drop_remainder):
    with tpusim.simulate_tensorflow("v5e-16"):
        strategy, dataset = tpu_strategy(), tf.data.Dataset.range(32).batch(16, drop_remainder)
        take = wrap(lambda iterator: next(iterator))
        batch = take(iter(strategy.experimental_distribute_dataset(dataset)))
        assert devices_of(strategy, batch) == strategy.extended.worker_devices
        on_hosts = tf.distribute.InputOptions(experimental_fetch_to_device=False)
        batch = take(iter(strategy.experimental_distribute_dataset(dataset, on_hosts)))
        assert devices_of(strategy, batch) == tuple(name("CPU", task=replica // 4) for replica in range(16))
        assert sorted(np.ravel(batch.values)) == list(range(16))


def test_what_is_made_under_a_scope(simulator):
    on_host, double = tf.Variable(1.0), tf.function(lambda x: 2 * x)
    with tf.device("/TPU:3"):
        variable = tf.Variable([1.0, 2.0])
        made = [tf.constant(1), tf.ones(3), variable + on_host, double(variable), *tf.unstack(variable)]
        left = [tf.constant("text"), tf.strings.length("text"), on_host.value()]
    made += [variable.value(), tf.function(variable.read_value)(), tf.function(lambda x: x)(made[0])]
    left += [variable + 1, double(made[1]), tf.identity(made[1]), made[1].cpu()]
    assert [each.device for each in (variable, variable.handle, *made)] == [name("TPU", 3)] * 11
    assert {each.device for each in left} | {variable.handle.backing_device} == {name("CPU")}

    @tf.function
    def placed(x):
        with tf.device("/TPU:5"):
            y = x * x
        assert y.device == "/device:TPU:5"
        return y, y + 1

    assert [each.device for each in placed(variable)] == [name("TPU", 5), name("CPU")]


@pytest.mark.parametrize("device", ["/TPU:8", "/task:1/device:TPU:0"])
def test_nothing_names_a_tpu_that_the_slice_lacks(simulator, device):
    with tf.device(device):
        made = tf.constant(1.0), tf.ones(2) + 1, tf.Variable(1.0)
    assert {each.device for each in made} == {name("CPU")}


def test_a_function_on_a_tpu_shows_its_hlo_from_before_the_passes(simulator):
    with tf.device("/TPU:0"):
        stages = tf.function(lambda x: tf.tanh(x), jit_compile=True).experimental_get_compiler_ir(tf.ones(2))
        assert "tanh(" in stages("hlo")
        with pytest.raises(ValueError, match="TPU:0"):
            stages("optimized_hlo")


def test_a_function_that_declines_compilation_is_placed_op_by_op(simulator):
    with tf.device("/TPU:2"):
        square, text = tf.function(lambda x: (x * x, tf.strings.as_string(x * x)), jit_compile=False)(tf.constant(3))
    assert (int(square), square.device, text.numpy(), text.device) == (9, name("TPU", 2), b"9", name("CPU"))
    assert list(simulator.session.machine.ledger.clocks) == [2]


@pytest.mark.parametrize(("slice_", "hosts", "each"), [("v3-8", 1, 8), ("v5p-8", 1, 4), ("v5e-16", 4, 4)])
def test_the_queries_agree(slice_, hosts, each):
    with tpusim.simulate_tensorflow(slice_):
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver("a-name")
        topology, metadata = tf.tpu.experimental.initialize_tpu_system(resolver), resolver.get_tpu_system_metadata()
        names = [name("TPU", index, task) for task in range(hosts) for index in range(each)]
        assert [device.name for device in tf.config.list_logical_devices("TPU")] == names
        assert [device.name for device in metadata.devices if device.device_type == "TPU"] == names
        assert list(tf.distribute.TPUStrategy(resolver).extended.worker_devices) == names
        assert len(tf.config.list_logical_devices()) == len(metadata.devices)
        assert len(tf.config.list_logical_devices("CPU")) == metadata.num_hosts == topology.num_tasks == hosts
        assert (
            resolver.num_accelerators()["TPU"] == metadata.num_of_cores_per_host == topology.num_tpus_per_task == each
        )
        physical = tf.config.list_physical_devices("TPU")
        assert [device.name for device in physical] == [f"/physical_device:TPU:{index}" for index in range(each)]
        assert tf.config.get_visible_devices() == tf.config.list_physical_devices()
        local = [device.name for device in list_local_devices() if device.device_type == "TPU"]
        assert local == [f"/device:TPU:{index}" for index in range(each)]
        assert tf.config.experimental.get_device_details(physical[0]) == {}
        tf.config.set_visible_devices(physical[1], "TPU")
        assert tf.config.get_visible_devices("TPU") == physical[1:2]
        assert tf.config.get_visible_devices("CPU") == tf.config.list_physical_devices("CPU")
    assert {device.device_type for device in (*tf.config.list_logical_devices(), *list_local_devices())} == {"CPU"}


def test_memory_follows_variables_tensors_and_launches(strategy):
    def megabytes(device="TPU:1"):
        return {key: round(value / 2**20) for key, value in tf.config.experimental.get_memory_info(device).items()}

    with strategy.scope():
        variable = tf.Variable(tf.ones(MEGABYTE))
    assert megabytes() == {"current": 1, "peak": 1}
    results = strategy.run(tf.function(lambda: (variable * 2, variable * 3)))
    assert megabytes()["current"] == 3
    del results
    assert megabytes()["current"] == 1
    assert megabytes()["peak"] >= 3
    tf.config.experimental.reset_memory_stats("/device:TPU:1")
    assert megabytes() == {"current": 1, "peak": 1}
    assert megabytes("TPU:2")["peak"] >= 3
    for device in ("TPU:8", "TPU", "TPU:x"):
        with pytest.raises(ValueError, match="No matching devices"):
            megabytes(device)


def test_initialising_twice_and_shutting_down_twice_warn(simulator, caplog):
    system = tf.tpu.experimental
    tf.get_logger().addHandler(caplog.handler)
    try:
        for act, warning in [
            (system.initialize_tpu_system, None),
            (system.initialize_tpu_system, "already been initialized"),
            (system.shutdown_tpu_system, None),
            (system.shutdown_tpu_system, "has not been initialized"),
            (system.initialize_tpu_system, None),
        ]:
            caplog.clear()
            act()
            assert warning in caplog.text if warning else "been initialized" not in caplog.text
    finally:
        tf.get_logger().removeHandler(caplog.handler)
    with pytest.raises(RuntimeError, match="not supported within"):
        tf.function(system.shutdown_tpu_system)()


def test_a_packed_variable_reaches_the_copies():
    with tpusim.simulate_tensorflow("v5e-4"):
        with tpu_strategy().scope():
            variable = tf.Variable(1.0)
        packed = variable._packed_var

        @tf.function
        def update():
            packed.assign_add(3.0).assign_sub(1.0)
            with tf.device("/TPU:2"):
                packed.assign_add(10.0)
                return packed.read_value()

        assert float(update()) == 13
        assert [float(copy) for copy in variable.values] == [3, 3, 13, 3]
    variable.assign_add(1.0)
    assert [float(copy) for copy in variable.values] == [4, 4, 14, 4]
