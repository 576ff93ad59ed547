"""A steady Keras training step on a simulated v3-8, against MirroredStrategy on eight CPU devices.

Same model and data, each in a new process, since both tune the memory allocator. Needs the `tensorflow` extra.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tpusim
from tpusim.devices.executors.allocator import claim_allocator
from tpusim.tf.private import without_autotuning

REPLICAS = 8
WARM_UP_STEPS = 5
layers = keras.layers


class Workload(NamedTuple):
    example_shape: tuple[int, ...]
    batch: int
    hidden: Callable[[Any], Any]


def _convolutions(x: Any) -> Any:
    for filters in (32, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, activation="relu")(x))
    return layers.Flatten()(x)


def _encoder(x: Any) -> Any:
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "gelu")(x)))
    return layers.GlobalAveragePooling1D()(x)


WORKLOADS = {
    "tiny": Workload((10,), 64, lambda x: layers.Dense(24, "relu")(x)),
    "mlp": Workload((784,), 1024, lambda x: layers.Dense(256, "relu")(layers.Dense(512, "relu")(x))),
    "convnet": Workload((28, 28, 1), 256, _convolutions),
    "transformer": Workload((64, 128), 64, _encoder),
}


def time_steps(strategy: Any, workload: Workload, steps: int) -> tuple[float, float]:
    """The median wall-clock and CPU seconds from the end of one step of `fit` to the end of the next."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(workload.batch, *workload.example_shape)).astype(np.float32)
    data = tf.data.Dataset.from_tensors((x, rng.integers(0, 10, workload.batch).astype(np.int32))).repeat()
    with strategy.scope():
        inputs = keras.Input(workload.example_shape)
        model = keras.Model(inputs, layers.Dense(10, "softmax")(workload.hidden(inputs)))
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    ends: list[tuple[float, float]] = []

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            ends.append((time.perf_counter(), time.process_time()))

    model.fit(data, steps_per_epoch=WARM_UP_STEPS + steps, verbose=0, shuffle=False, callbacks=[Clock()])
    wall, cpu = np.diff(ends[WARM_UP_STEPS - 1 :], axis=0).T
    return statistics.median(wall), statistics.median(cpu)


def time_mirrored(name: str, steps: int) -> tuple[float, float]:
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * REPLICAS)
    mirrored = tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(REPLICAS)])
    with without_autotuning():  # As under tpusim.
        return time_steps(mirrored, WORKLOADS[name], steps)


def time_simulated(name: str, steps: int, executor: str, as_library: bool) -> tuple[float, float]:
    if not as_library:
        claim_allocator()  # As `tpusim run` does.
    with tpusim.simulate_tensorflow("v3-8", executor=executor):
        return time_steps(tf.distribute.TPUStrategy(), WORKLOADS[name], steps)


def in_new_process(function: Callable[..., tuple[float, float]], *arguments: Any) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--executor", default="auto")
    parser.add_argument("--library", action="store_true", help="leave the allocator alone, as tpusim does in a caller")
    options = parser.parse_args()
    print(f"{'workload':<12}{'mirrored ms':>12}{'tpusim ms':>11}{'ratio':>7}{'ratio of CPU time':>19}")
    for name in options.workloads:
        peer_wall, peer_cpu = in_new_process(time_mirrored, name, options.steps)
        wall, cpu_time = in_new_process(time_simulated, name, options.steps, options.executor, options.library)
        ratios = f"{wall / peer_wall:>7.2f}{cpu_time / peer_cpu:>19.2f}"
        print(f"{name:<12}{peer_wall * 1e3:>12.1f}{wall * 1e3:>11.1f}{ratios}", flush=True)


if __name__ == "__main__":
    main()
