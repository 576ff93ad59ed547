"""SymbolicGradient, generated shared names and staging areas."""

from dataclasses import replace

import numpy as np
import pytest

import tpusim
from support.clustering import X, saved
from support.graphs import Builder
from tpusim.frontends.scenario.link import link_to
from tpusim.tf import extra
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import FunctionRef, Ref
from tpusim.tf.passes.shared_names import generate_shared_names

FLOAT = (DType.FLOAT,)
PLACES = {
    "host": lambda g, body, x: body(g, x),
    "compiled call": lambda g, body, x: g.call(lambda f, x: [body(f, x)], x, _XlaMustCompile=True),
    "replicated": lambda g, body, x: g.replicate(lambda x: body(g, x), [x])[0],
}


def run(graph, folder, y, **options):
    return tpusim.run(saved(graph, folder), inputs={"x": X}, fetch=str(y), precision="exact", **options)


@pytest.mark.parametrize("place", PLACES)
def test_a_declared_gradient_is_used(place, tmp_path):
    g = Builder()
    x = g.placeholder("x", 2, 2)
    forward, _ = g.function(lambda f, x: [f.Sin(x)], [x])
    declared, _ = g.function(lambda f, x, dy: [f.Sub(f.Square(x), dy)], [x, x])
    y = PLACES[place](g, lambda f, x: f.SymbolicGradient([x, f.Neg(x)], f=forward, Tout=FLOAT), x)
    report = run(replace(g.graph(), gradients={forward.name: declared.name}), tmp_path, y)
    np.testing.assert_array_equal(report.outputs[str(y)], X * X + X)
    assert "Square" in report.placement["host" if place == "host" else "core"]


@pytest.mark.parametrize("place", PLACES)
def test_other_gradients_come_from_tensorflow(place, tmp_path):
    pytest.importorskip("tensorflow")
    g = Builder()
    x = g.placeholder("x", 2, 2)
    forward, _ = g.function(lambda f, x, unused: [f.Mul(x, f.call(lambda h, x: [h.Sin(x)], x))], [x, x])

    def body(f, x):
        first, second = f.SymbolicGradient([x, x, f.Neg(x)], f=forward, Tout=FLOAT * 2)
        of_an_op = f.SymbolicGradient([x, x], f=FunctionRef("Exp", {"T": DType.FLOAT}), Tout=FLOAT)
        return f.AddN([first, second, of_an_op])

    y = PLACES[place](g, body, x)
    expected = -X * (np.sin(X) + X * np.cos(X)) + X * np.exp(X)
    np.testing.assert_allclose(run(g.graph(), tmp_path, y).outputs[str(y)], expected, rtol=1e-5)


def test_a_derived_gradient_passes_over_integers_and_makes_slices_dense(tmp_path):
    pytest.importorskip("tensorflow")
    g = Builder()
    x, rows = g.placeholder("x", 2, 2), g.const([1, 1], np.int32)
    forward, _ = g.function(lambda f, x, rows: [f.GatherV2(x, rows, f.const(0)), f.Neg(rows)], [x, rows])
    dx, _ = g.SymbolicGradient([x, rows, x, rows], f=forward, Tout=(DType.FLOAT, DType.INT32))
    np.testing.assert_array_equal(run(g.graph(), tmp_path, dx).outputs[str(dx)], [[0, 0], X.sum(axis=0)])


def test_without_tensorflow_only_a_step_that_needs_the_gradient_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(extra, "is_available", lambda: False)
    g = Builder()
    x = g.placeholder("x", 2, 2)
    dx = g.SymbolicGradient([x, x], f=g.function(lambda f, x: [f.Sin(x)], [x])[0], Tout=FLOAT)
    assert run(g.graph(), tmp_path, x).ok
    assert "`tensorflow` extra" in str(run(g.graph(), tmp_path, dx))


def test_unnamed_tables_are_named_after_their_node_and_function():
    g, types = Builder(), {"key_dtype": DType.INT32, "value_dtype": DType.FLOAT}
    g.HashTableV2(name="top", **types)
    g.HashTableV2(name="named", shared_name=b"kept", **types)
    g.call(lambda f: [f.HashTableV2(name="inner", **types)])
    graph = generate_shared_names(g.graph())
    nodes = (*graph.nodes, *graph.functions["f0"].nodes)
    assert [node.text("shared_name") for node in nodes if node.op == "HashTableV2"] == ["top", "kept", "inner@f0"]


def test_a_staging_area_is_a_queue_that_lasts_between_steps():
    g, area = Builder(), {"shared_name": b"area"}
    put = g.Stage([g.placeholder("x")], **area)
    get, size = g.Unstage(dtypes=FLOAT, **area), g.StageSize(dtypes=FLOAT, **area)
    peek, clear = g.StagePeek(g.const(1), dtypes=FLOAT, **area), g.StageClear(dtypes=FLOAT, **area)
    graph = g.graph()
    with tpusim.Simulator() as simulator:
        for value in (1, 2, 3):
            link_to(simulator).run(graph, {"x": np.array(value, np.float32)}, [], [put])
        assert [link_to(simulator).run(graph, {}, [ref])[0] for ref in (peek, get, size, peek)] == [2, 1, 2, 3]
        link_to(simulator).run(graph, {}, [], [clear])
        assert link_to(simulator).run(graph, {}, [size]) == [0]


@pytest.mark.parametrize(
    ("limits", "status"),
    [
        ({}, "ok"),
        ({"capacity": 1}, "deadlock"),
        ({"memory_limit": 20}, "deadlock"),
        ({"memory_limit": 8}, "runtime_error"),
    ],
)
def test_a_full_staging_area_blocks(limits, status, tmp_path):
    g = Builder()
    put = g.Stage([g.placeholder("x", 2, 2)], **limits)
    assert run(g.graph(), tmp_path, Ref("x"), target=put, steps=2).status == status


def test_an_empty_staging_area_is_a_deadlock_that_names_the_op(tmp_path):
    g = Builder()
    g.placeholder("x", 2, 2)
    y = g.Unstage(dtypes=FLOAT, name="starved")
    report = run(g.graph(), tmp_path, y)
    assert (report.status, "starved" in str(report)) == ("deadlock", True)
