"""Each rule of clustering, on the smallest graph that shows it."""

import random

import numpy as np
import pytest

from support.clustering import X, marked_groups, stages, through_text
from support.graphs import Builder
from tpusim.channels.faults import CompileError
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.passes.clustering.contraction import Contraction


def sines(g, x, prefix, count=4, **attrs):
    for index in range(count):
        x = g.Sin(x, name=f"{prefix}{index}", **attrs)
    return x


def names(*prefixes):
    return sorted(f"{prefix}{index}" for prefix in prefixes for index in range(4))


def clusters(g, *fetches, targets=(), auto=True):
    return marked_groups(stages(g.graph(), fetches, targets, auto=auto)["decluster"])


@pytest.fixture
def g():
    return Builder()


@pytest.fixture
def x(g):
    return g.placeholder("x", 2, 2)


def test_identities_and_constants_do_not_count_towards_the_minimum_size(g, x):
    three = g.Identity(g.Mul(sines(g, x, "a", 2), g.const(2.0)))
    assert clusters(g, three) == []
    assert len(clusters(g, g.Cos(three))) == 1


def test_a_path_through_the_host_keeps_neighbours_apart(g, x):
    first = sines(g, x, "a")
    y = sines(g, g.Sub(first, through_text(g, first), name="b3"), "b", 3)
    assert clusters(g, y) == [names("a"), names("b")]


def test_the_sides_of_a_switch_stay_apart_and_their_merge_is_alive_again(g, x):
    before = sines(g, x, "a")
    off, on = g.Switch(x, g.placeholder("p", dtype=DType.BOOL))
    taken = sines(g, g.AddV2(on, before, name="b3"), "b", 3)
    merged, _ = g.Merge([sines(g, off, "c"), on])
    after = sines(g, g.AddV2(merged, before, name="d3"), "d", 3)
    assert clusters(g, taken, after) == [names("a", "d"), names("b"), names("c")]


@pytest.mark.parametrize("order", ["read then write", "write then read"])
def test_no_read_follows_a_write_in_one_cluster_whichever_the_variable(g, x, order):
    v, w = g.variable("v", X), g.variable("w", X)
    if order == "read then write":
        g.AssignVariableOp(w, sines(g, g.ReadVariableOp(v, dtype=DType.FLOAT, name="read"), "a"), name="write")
        assert clusters(g, targets=["write"]) == [[*names("a"), "read", "write"]]
    else:
        write = g.AssignVariableOp(w, sines(g, x, "a"), name="write")
        y = sines(g, g.ReadVariableOp(v, dtype=DType.FLOAT, name="read", after=[write]), "b")
        assert clusters(g, y) == [[*names("a"), "write"], [*names("b"), "read"]]


def test_attributes_ask_for_and_forbid_compilation(g, x):
    asked = g.Cos(x, name="asked", _XlaCompile=True)
    y = sines(g, g.Cos(asked, _XlaCompile=False), "a")
    assert clusters(g, y, auto=False) == [["asked"]]
    assert clusters(g, y) == [names("a"), ["asked"]]


def test_user_scopes_count_only_without_auto_clustering(g, x):
    y = sines(g, sines(g, x, "a", _XlaCompile=True, _XlaScope=b"a"), "b", _XlaCompile=True, _XlaScope=b"b")
    assert clusters(g, y, auto=False) == [names("a"), names("b")]
    assert clusters(g, y) == [names("a", "b")]


def test_what_leads_to_a_stage_is_apart_from_what_follows_an_unstage(g, x):
    early = sines(g, x, "a")
    late = sines(g, g.AddV2(g.Unstage(dtypes=(DType.FLOAT,)), early, name="b3"), "b", 3)
    assert clusters(g, late) == [names("a", "b")]
    assert clusters(g, late, targets=[g.Stage([early])]) == [names("a"), names("b")]


def test_only_what_the_step_needs_is_clustered(g, x):
    y = sines(g, x, "a")
    sines(g, y, "unused")
    assert clusters(g, y) == [names("a")]


def test_a_function_that_stays_on_the_host_is_clustered_inside(g, x):
    y = g.call(lambda f, x: [through_text(f, sines(f, x, "a"))], x)
    marked = stages(g.graph(), [y])["decluster"]
    assert marked_groups(marked) == []
    assert marked_groups(marked.functions[marked.by_name[y.node].attrs["f"].name]) == [names("a")]


def test_arguments_are_constants_then_tensors_then_resources(g, x):
    value = g.ReadVariableOp(g.variable("v", X), dtype=DType.FLOAT)
    size = g.Abs(g.placeholder("size", 1, dtype=DType.INT32), name="abs")
    y = g.Reshape(sines(g, g.AddV2(value, x), "a"), size)
    call = stages(g.graph(), [y])["encapsulate_clusters"].by_name["cluster_0"]
    assert [ref.node for ref in call.inputs] == ["abs", "x", "v"]
    assert (call.attrs["_XlaNumConstantArgs"], call.attrs["_XlaNumResourceArgs"]) == (1, 1)


def test_a_host_memory_value_is_computed_again_outside_its_cluster(g, x):
    inside = sines(g, x, "a")
    shape = g.ShapeN([inside], name="shape")
    outside = g.Reshape(x, shape, name="outside", _XlaCompile=False)
    fetches = [outside, g.Reshape(inside, shape, name="inside")]
    graph = stages(g.graph(), fetches)["decluster"]
    assert graph.by_name["outside"].inputs[1].node == "shape/declustered"
    assert marked_groups(graph) == [[*names("a"), "inside", "shape"]]


def test_given_marks_that_make_a_cycle_are_refused(g, x):
    y = g.Cos(through_text(g, g.Sin(x, _XlaCluster=b"c")), _XlaCluster=b"c")
    with pytest.raises(CompileError, match="through a node outside their group"):
        stages(g.graph(), [y])


@pytest.mark.parametrize("seed", range(20))
def test_contraction_refuses_exactly_the_edges_that_have_a_detour(seed):
    rng, size = random.Random(seed), 25
    edges = [(rng.randrange(target), target) for target in range(1, size) for _ in range(rng.randint(0, 3))]
    contraction = Contraction([[s for s, t in edges if t == target] for target in range(size)])
    for edge in rng.sample(edges, len(edges)):
        source, target = map(contraction.group, edge)
        if source == target:
            continue
        step = np.zeros((size, size), bool)
        for each in edges:
            step[tuple(map(contraction.group, each))] = True
        step[source, target] = False
        has_detour = np.linalg.matrix_power(step | np.eye(size, dtype=bool), size)[source, target]
        assert (contraction.contract(source, target) is None) == has_detour
