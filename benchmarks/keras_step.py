"""A steady Keras training step on a simulated v3-8, against MirroredStrategy on eight CPU devices.

Same model and data, each in a new process, since both tune the memory allocator. The two take short turns, since a
shared machine's speed drifts. Needs the `tensorflow` extra.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tpusim
from tpusim.devices.executors.allocator import claim_allocator
from tpusim.tf.private import without_autotuning

REPLICAS = 8
WARM_UP_STEPS, TIMED_STEPS = 3, 7  # Of each turn.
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


def train(strategy: Any, workload: Workload, turns: int, pipe: Connection) -> None:
    """Sends each turn's median wall-clock and CPU seconds from the end of one step of `fit` to the end of the next."""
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
            if len(ends) == WARM_UP_STEPS + TIMED_STEPS:
                pipe.send(np.median(np.diff(ends[WARM_UP_STEPS - 1 :], axis=0), axis=0))
                ends.clear()
                pipe.recv()

    model.fit(
        data, steps_per_epoch=turns * (WARM_UP_STEPS + TIMED_STEPS), verbose=0, shuffle=False, callbacks=[Clock()]
    )


def train_mirrored(name: str, options: argparse.Namespace, pipe: Connection) -> None:
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * REPLICAS)
    mirrored = tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(REPLICAS)])
    with without_autotuning():  # As under tpusim.
        train(mirrored, WORKLOADS[name], options.turns, pipe)


def train_simulated(name: str, options: argparse.Namespace, pipe: Connection) -> None:
    if not options.library:
        claim_allocator()  # As `tpusim run` does.
    with tpusim.simulate_tensorflow("v3-8", executor=options.executor):
        train(tf.distribute.TPUStrategy(), WORKLOADS[name], options.turns, pipe)


def time_in_turns(name: str, options: argparse.Namespace) -> Any:
    """By side, clock and turn."""
    context, sides, seconds = multiprocessing.get_context("spawn"), [], []
    for side in train_mirrored, train_simulated:
        near, far = context.Pipe()
        process = context.Process(target=side, args=(name, options, far), daemon=True)
        process.start()
        far.close()
        sides.append((process, near))
        seconds.append([near.recv()])
    for _ in range(options.turns - 1):
        for (_, pipe), own in zip(sides, seconds, strict=True):
            pipe.send(None)
            own.append(pipe.recv())
    for process, pipe in sides:
        pipe.send(None)
        process.join()
    return np.transpose(seconds, (0, 2, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--executor", default="auto")
    parser.add_argument("--library", action="store_true", help="leave the allocator alone, as tpusim does in a caller")
    options = parser.parse_args()
    print(f"{'workload':<12}{'mirrored ms':>12}{'tpusim ms':>11}{'ratio':>7}{'ratio of CPU time':>19}")
    for name in options.workloads:
        peer, own = time_in_turns(name, options)
        wall, cpu = np.median(own / peer, axis=1)
        times = f"{np.median(peer[0]) * 1e3:>12.1f}{np.median(own[0]) * 1e3:>11.1f}"
        print(f"{name:<12}{times}{wall:>7.2f}{cpu:>19.2f}", flush=True)


if __name__ == "__main__":
    main()
