"""Nodes of a graph that are placed on a TPU run on that core, which shows in how their products round."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tpusim
from support.clustering import saved
from support.graphs import Builder
from tpusim.frontends.scenario.link import link_to
from tpusim.tf.graph.dtypes import DType

X = np.random.default_rng(0).uniform(1, 2, (4, 4)).astype(np.float32)


def rounded_square(x):
    x = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    return x @ x


def run(g, fetches, **feeds):
    """The values, and the cores that ran something."""
    with tpusim.Simulator("v3-8") as simulator:
        values = link_to(simulator).run(g.graph(), {"x": X, **feeds}, fetches)
        return values, sorted(simulator._simulation.engine.session.machine.ledger.clocks)


def square(g, x, **options):
    return g.MatMul(x, x, **options)


@pytest.mark.parametrize("device", ["/device:TPU:2", "/tpu:2", "/job:worker/replica:0/task:0/device:TPU:2"])
@pytest.mark.parametrize(
    "form",
    [
        square,
        lambda g, x, **options: g.call(lambda f, x: [square(f, x)], x, **options),
        lambda g, x, **options: g.call(lambda f, x: [square(f, x)], x, _XlaMustCompile=True, **options),
        lambda g, x, **options: g.repeat(1, lambda f, x: [square(f, x)], x, **options)[0],
    ],
)
def test_a_node_runs_on_its_device(form, device):
    g = Builder()
    (y,), cores = run(g, [form(g, g.placeholder("x", 4, 4), device=device)])
    assert_allclose(y, rounded_square(X), rtol=1e-6)
    assert cores == [2]


def test_a_path_through_the_host_splits_a_launch_and_its_nodes_can_be_fetched():
    g = Builder()
    first = square(g, g.placeholder("x", 4, 4), device="/TPU:1")
    last = g.AddV2(first, square(g, first), device="/TPU:1")
    (y, z), _ = run(g, [first, last])
    assert_allclose(y, rounded_square(X), rtol=1e-6)
    assert_allclose(z, y + y @ y, rtol=1e-6)


@pytest.mark.parametrize("taken", [False, True])
def test_the_two_sides_of_a_switch_are_not_joined(taken):
    g = Builder()
    no, yes = g.Switch(g.placeholder("x", 4, 4), g.placeholder("p", dtype=DType.BOOL))
    merged = g.Merge([g.Neg(no, device="/TPU:0"), square(g, yes, device="/TPU:0")])[0]
    assert_allclose(run(g, [merged], p=np.array(taken))[0][0], rounded_square(X) if taken else -X, rtol=1e-6)


def test_moving_a_value_launches_nothing():
    g = Builder()
    (y,), cores = run(g, [g.Identity(g.placeholder("x", 4, 4), device="/TPU:1")])
    assert (y.tolist(), cores) == (X.tolist(), [])


@pytest.mark.parametrize("verb", [tpusim.run, tpusim.compile, tpusim.estimate])
@pytest.mark.parametrize(
    ("device", "status"), [("/TPU:7", "ok"), ("/TPU:8", "compile_error"), ("/task:1/TPU:0", "compile_error")]
)
def test_every_verb_checks_the_device(verb, device, status, tmp_path):
    g = Builder()
    square(g, g.placeholder("x", 4, 4), name="y", device=device)
    report = verb(saved(g.graph(), tmp_path), tpu="v3-8", inputs={"x": X}, fetch="y:0")
    assert report.status == status
    assert ("MatMul" in report.placement["core"]) == (status == "ok")
