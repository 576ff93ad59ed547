"""Nothing of a tf.function outlives the script's last reference to it."""

import gc
import weakref

import numpy as np
import pytest

from tpusim.tf.graph.ir import Node

tf = pytest.importorskip("tensorflow")
from tensorflow.python.eager import context  # noqa: E402

MARK = 0.8125  # No other constant starts with it.


def replicated(strategy, work):
    @tf.function
    def step(x):
        return strategy.run(work, (x,))

    return step


def placed(strategy, work):
    @tf.function
    def step(x):
        with tf.device("/TPU:1"):
            return work(x)

    return step


def over_a_dataset(strategy, work):
    @tf.function
    def step(x):
        return strategy.run(tf.sin, (next(iter(tf.data.Dataset.from_tensors(x).map(work))),))

    return step


def with_host_ops(strategy, work):
    return replicated(strategy, lambda x: -tf.compat.v1.tpu.outside_compilation(work, work(x)))


def with_ops_from_tensorflow(strategy, work):
    return replicated(strategy, lambda x: tf.linalg.cholesky(tf.linalg.diag(work(x))))


@pytest.mark.parametrize("make", [replicated, placed, over_a_dataset, with_host_ops, with_ops_from_tensorflow])
def test_its_graph_constants_and_executables_are_freed(make, simulator, strategy, monkeypatch):
    session, watched = simulator.session, []
    compile_module = session.compile

    def compile_and_watch(*args, **kwargs):
        watched.append(weakref.ref(executable := compile_module(*args, **kwargs)))
        return executable

    def is_marked(node):
        return node.op == "Const" and node.attrs["value"].shape == (5,) and node.attrs["value"][0] == MARK

    def run_and_drop(last):
        step = make(strategy, lambda x: x * np.array([MARK, 1, 2, 3, last], np.float32))
        step(tf.ones(5))
        watched.append(weakref.ref(step.get_concrete_function(tf.ones(5)).graph))
        constants = [each.attrs["value"] for each in gc.get_objects() if type(each) is Node and is_marked(each)]
        assert constants
        watched.extend(map(weakref.ref, constants))

    def functions_after(last):
        run_and_drop(last)
        for _ in range(3):  # Each of TensorFlow's finalisers lets go of more.
            gc.collect()
        other(tf.ones(1))  # A core hears of what was dropped with the next launch.
        return len(context.context().list_function_names())

    other = replicated(strategy, tf.sin)
    other(tf.ones(1))
    monkeypatch.setattr(session, "compile", compile_and_watch)
    before = functions_after(4)
    assert functions_after(5) <= before
    assert [type(each()).__name__ for each in watched if each() is not None] == []
