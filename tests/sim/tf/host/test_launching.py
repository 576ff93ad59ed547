"""The launch ops, and the rules that decide when they compile."""

from contextlib import closing

import numpy as np
import pytest

import tpusim
from support.clustering import X, generated, saved, through_text
from support.graphs import Builder
from tpusim.channels.faults import InputError, RuntimeFault
from tpusim.frontends.scenario.link import link_to
from tpusim.tf.graph.dtypes import DType


@pytest.fixture
def simulator():
    with closing(tpusim.Simulator(precision="exact")) as made:
        yield made


def messages(report, kind):
    return [finding.message for finding in report.findings if finding.kind == kind]


def where_each_ran(simulator, sizes):
    """For a cluster of one Sin: "c" for each size that ran on the core, and "h" for each on the host."""
    g = Builder()
    y = g.Sin(g.placeholder("x", -1), _XlaCompile=True)
    graph, places = g.graph(), ""
    for size in sizes:
        launches, x = simulator.report().launches, np.arange(size, dtype=np.float32)
        np.testing.assert_allclose(link_to(simulator).run(graph, {"x": x}, [y])[0], np.sin(x), atol=1e-6)
        places += "c" if simulator.report().launches > launches else "h"
    return places


def test_a_new_signature_is_compiled_when_it_comes_again(simulator):
    assert where_each_ran(simulator, [1, 2, 2, 2, 3, 1, 3]) == "chcchcc"
    first, _ = messages(simulator.report(), "recompilation")
    assert "x changed from float32[1] to float32[2]" in first


def test_a_megamorphic_cluster_compiles_no_more(simulator):
    sizes = [size for size in range(1, 14) for _ in range(2)]
    assert where_each_ran(simulator, [*sizes, 1]) == "cc" + "hc" * 10 + "hh" * 2 + "c"
    assert simulator.report().compilations == 11
    assert len(messages(simulator.report(), "megamorphic")) == 1


def test_placement_names_the_host_only_once_the_fallback_has_run(simulator):
    where_each_ran(simulator, [1])
    assert "Sin" not in simulator.report().placement["host"]
    where_each_ran(simulator, [1, 2])
    assert all("Sin" in ops for ops in simulator.report().placement.values())


def test_a_must_compile_call_compiles_every_signature(simulator):
    g = Builder()
    y = g.call(lambda f, x: [f.Sin(x)], g.placeholder("x", -1), _XlaMustCompile=True)
    graph = g.graph()
    for size in range(1, 15):
        link_to(simulator).run(graph, {"x": np.zeros(size, np.float32)}, [y])
    assert simulator.report().compilations == 14
    assert len(messages(simulator.report(), "megamorphic")) == 1


def test_a_cluster_that_cannot_compile_falls_back_for_good(simulator):
    g = Builder()
    y = g.repeat(2, lambda f, x: [f.ConcatV2([x, x], f.const(0))], g.placeholder("x", 2, 2), _XlaCompile=True)[0]
    graph = g.graph()
    for _ in range(2):
        np.testing.assert_array_equal(link_to(simulator).run(graph, {"x": X}, [y])[0], np.tile(X, (4, 1)))
    report = simulator.report()
    assert report.placement["core"] == ()
    assert "enters as float32[2,2] and leaves as float32[4,2]" in messages(report, "fallback")[0]


def test_what_waits_for_a_cluster_runs_after_either_side(simulator):
    g = Builder()
    v = g.variable("v", X)
    write = g.AssignVariableOp(v, g.Neg(g.placeholder("x", -1), _XlaCompile=True))
    y = g.ReadVariableOp(v, dtype=DType.FLOAT, after=[write], _XlaCompile=False)
    graph = g.graph()
    for size in (1, 2, 2):
        x = np.arange(1, 1 + size, dtype=np.float32)
        np.testing.assert_array_equal(link_to(simulator).run(graph, {"x": x}, [y])[0], -x)


def test_a_variable_without_a_value_does_not_end_compilation(simulator):
    g = Builder()
    y = g.Neg(g.ReadVariableOp(g.variable("v", X), dtype=DType.FLOAT), _XlaCompile=True)
    graph = g.graph()
    with pytest.raises(RuntimeFault, match="before it is initialised"):
        link_to(simulator).run(graph, {}, [y])
    link_to(simulator).run(graph, {}, [], ["v/init"])
    for _ in range(2):
        np.testing.assert_array_equal(link_to(simulator).run(graph, {}, [y])[0], -X)
    assert "Neg" in simulator.report().placement["core"]


def scaled_update(g):
    """A function of a shape, a tensor and a variable, its result types, and those three."""

    def body(f, shape, x, v):
        write = f.AssignAddVariableOp(v, x)
        return [f.Reshape(f.ReadVariableOp(v, dtype=DType.FLOAT, after=[write]), shape)]

    inputs = [g.const([4], np.int32), g.placeholder("x", 2, 2), g.variable("v", X)]
    return *g.function(body, inputs), *inputs


@pytest.mark.parametrize("op", ["XlaLaunch", "XlaLaunchV2", "_XlaRun"])
def test_graphs_that_hold_launch_ops_run(op, tmp_path):
    g = Builder()
    function, types, shape, x, v = scaled_update(g)
    if op == "XlaLaunch":
        y = g.XlaLaunch([shape], [x], [v], function=function, Tresults=types)
    elif op == "XlaLaunchV2":
        y = g.XlaLaunchV2([shape, x, v], function=function, Tresults=types, constants=(0,), resources=(2,))
    else:
        key, _ = g.add("_XlaCompile", [shape], [x], [v], function=function, must_compile=True)
        y = g.add("_XlaRun", [x, v], key, Tresults=types)
    report = tpusim.run(saved(g.graph(), tmp_path), inputs={"x": X}, fetch=str(y), init="v/init", steps=2)
    np.testing.assert_array_equal(report.outputs[str(y)], 3 * X.ravel())
    assert (report.compilations, "Reshape" in report.placement["core"]) == (1, True)


def test_variables_are_read_when_the_key_is_made_and_a_key_is_used_once(simulator):
    g = Builder()
    function, types, shape, x, v = scaled_update(g)
    key, _ = g.add("_XlaCompile", [shape], [x], [v], function=function, must_compile=True, after=["v/init"])
    between = g.AssignVariableOp(v, g.const(100 * X), after=[key])
    y = g.add("_XlaRun", [x, v], key, Tresults=types, after=[between])
    again = g.add("_XlaRun", [x, v], key, Tresults=types, after=[y])
    np.testing.assert_array_equal(link_to(simulator).run(g.graph(), {"x": X}, [y])[0], 2 * X.ravel())
    with pytest.raises(RuntimeFault, match="fresh key"):
        link_to(simulator).run(g.graph(), {"x": X}, [again])


def test_a_launch_op_must_fit_its_function(simulator):
    g = Builder()
    function, types, _, x, v = scaled_update(g)
    y = g.XlaLaunch([], [x], [v], function=function, Tresults=types)
    with pytest.raises(InputError, match="does not have the types"):
        link_to(simulator).run(g.graph(), {"x": X}, [y])


def test_a_compile_id_makes_one_launch(tmp_path):
    g = Builder()
    x, v = g.placeholder("x", 2, 2), g.variable("v", X)
    g.tags = {"_xla_compile_id": b"group"}
    inside = g.Mul(g.ReadVariableOp(v, dtype=DType.FLOAT), x)
    g.tags = {}
    g.XlaClusterOutput(inside, name="y")
    report = tpusim.run(saved(g.graph(), tmp_path), inputs={"x": X}, fetch="y", init="v/init")
    np.testing.assert_array_equal(report.outputs["y"], X * X)
    assert report.placement["core"] == ("Mul", "ReadVariableOp")
    g.Neg(inside, name="leak")
    assert "Neg 'leak' uses" in str(tpusim.run(saved(g.graph(), tmp_path), inputs={"x": X}, fetch="y"))


@pytest.mark.parametrize("seed", range(12))
def test_clustering_changes_no_value(seed, tmp_path):
    graph, fetches = generated(seed)
    options = {"inputs": {"x": X}, "fetch": list(map(str, fetches)), "target": "update", "init": "init", "steps": 2}
    plain, clustered = (tpusim.run(saved(graph, tmp_path), auto_cluster=auto, **options) for auto in (False, True))
    assert (plain.ok, clustered.ok, messages(clustered, "fallback")) == (True, True, [])
    for name, value in plain.outputs.items():
        np.testing.assert_allclose(clustered.outputs[name], value, atol=1e-6)


def test_compile_shows_each_pass_and_each_cluster(tmp_path):
    g = Builder()
    y = g.placeholder("x", 2, 2)
    for _ in range(2):
        y = through_text(g, g.Sin(g.Cos(g.Tanh(g.Neg(y)))))
    report = tpusim.compile(saved(g.graph(), tmp_path), fetch=str(y), auto_cluster=True, dump=tmp_path / "dump")
    assert (report.compilations, report.placement["core"]) == (2, ("Cos", "Neg", "Sin", "Tanh"))
    written = {path.name.partition("_")[2] for path in (tmp_path / "dump").iterdir()}
    assert {"mark_clusters.pbtxt", "decluster.pbtxt", "build_xla_ops.pbtxt", "cluster_1.hlo.txt"} <= written


def test_a_step_with_replicas_is_left_alone(tmp_path):
    g = Builder()
    (y,) = g.replicate(g.Exp, [g.Sin(g.Cos(g.Tanh(g.Neg(g.placeholder("x", 2, 2)))))])
    report = tpusim.run(saved(g.graph(), tmp_path), inputs={"x": X}, fetch=str(y), auto_cluster=True)
    assert ("Sin" in report.placement["host"], len(messages(report, "not_clustered"))) == (True, 1)
