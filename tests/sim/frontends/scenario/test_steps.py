"""Steps, variables, control flow, collectives and feeds, against values worked out with NumPy."""

import re
import runpy
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tpusim
from support.paths import ROOT
from support.steps import graphs_run_by, run_traced, simulator
from tpusim.channels.faults import Deadlock
from tpusim.tf.graph.writer import serialize_graph

ROWS = np.arange(8, dtype=np.float32).reshape(4, 2)


def test_nests_keywords_and_scalars(sim):
    Pair = namedtuple("Pair", "total nothing")

    @tpusim.replicate(sim, replicas=4)
    def step(batch, *, scale):
        return {"pair": Pair(batch["x"].sum() * scale, None), "list": [batch["y"][0], 7]}

    result = step({"y": (ROWS + 1,), "x": ROWS}, scale=0.5)
    assert_array_equal(result["pair"].total, ROWS.sum(1) / 2)
    assert result["pair"].nothing is None
    assert list(result) == ["pair", "list"]
    assert_array_equal(result["list"][0], ROWS + 1)
    assert_array_equal(result["list"][1], [7] * 4)


def test_a_step_is_traced_once_for_each_signature(sim):
    traced = []
    step = tpusim.replicate(sim, replicas=4)(lambda x: traced.append((x.shape, x.dtype)) or x * 2)
    for argument in (ROWS, ROWS + 1, ROWS.astype(np.float64), ROWS[:, 0], ROWS.astype(int), ROWS):
        assert_array_equal(step(argument), argument * 2)
    assert traced == [((2,), np.float32), ((), np.float32), ((2,), np.int32)]


def test_a_variable_keeps_a_copy_for_each_replica(sim):
    w, other = tpusim.Variable([1.0, 1.0]), tpusim.Variable([1.0, 1.0])

    @tpusim.replicate(sim, replicas=4)
    def step(x):
        before = w + 0
        w.assign(w * 2)
        w.assign_add(x)
        return before, w + other

    assert_array_equal(w.numpy(), [1, 1])
    assert_array_equal(step(ROWS), [np.ones((4, 2)), ROWS + 3])
    assert_array_equal([w.numpy(replica) for replica in range(4)], ROWS + 2)
    assert_array_equal(other, [1, 1])

    w.assign([5, 6])
    w.assign_add(1)
    assert_array_equal(step(ROWS)[0], [[6, 7]] * 4)


def test_steps_of_different_widths_share_a_variable(sim):
    count = tpusim.Variable(0)
    narrow, wide = (tpusim.replicate(sim, replicas=n)(lambda: (count.assign_add(1), count)[1]) for n in (1, 4))
    assert [step().tolist() for step in (narrow, wide, narrow, wide)] == [[1], [2] * 4, [3], [4] * 4]


def test_the_caller_cannot_reach_the_simulator_s_arrays(sim):
    initial = np.zeros(2, np.float32)
    w = tpusim.Variable(initial)
    step = tpusim.replicate(sim, replicas=1)(lambda: w)
    initial += 1
    step()[0] += 1
    w.numpy()[:] = 5
    assert_array_equal(step(), [[0, 0]])


def test_nested_loops_capture_tensors_and_variables(sim):
    turns = tpusim.Variable(0)

    @tpusim.replicate(sim, replicas=4)
    def step(x, limit):
        def add_x(state):
            tpusim.cond(state["j"] % 2 == 0, lambda: turns.assign_add(1), lambda: None)
            return {"j": state["j"] + 1, "sum": state["sum"] + x}

        def outer(state):
            i, total = state
            return i + 1, tpusim.while_loop(lambda inner: inner["j"] <= i, add_x, {"j": 0, "sum": total})["sum"]

        return tpusim.while_loop(lambda state: state[0] < limit, outer, (0, np.zeros(2)))[1], turns

    totals, counted = step(ROWS, np.arange(4))
    assert_array_equal(totals, ROWS * [[0], [1], [3], [6]])
    assert_array_equal(counted, [0, 1, 2, 4])


def test_each_replica_takes_its_own_branch(sim):
    @tpusim.replicate(sim, replicas=4)
    def step(x, index):
        total = x.sum()
        branches = [lambda v: v[0], lambda v: total, lambda v: -1]
        return tpusim.cond(total > 5, np.negative, lambda v: v + total, x), tpusim.switch(index, branches, x)

    chosen, switched = step(ROWS, np.array([-3, 0, 1, 9]))
    assert_array_equal(chosen, [[1, 2], [7, 8], [-4, -5], [-6, -7]])
    assert_array_equal(switched, [-1, 2, 9, -1])


OPERATIONS = [np.tanh, np.flip, lambda x: x * 0.5 + 1, lambda x: x - x.mean(), lambda x: np.roll(x, 1)]
PROGRAMS = st.recursive(
    st.sampled_from(OPERATIONS),
    lambda inner: st.tuples(st.sampled_from(["then", "cond", "loop", "switch", "host", "callback"]), inner, inner),
    max_leaves=6,
)


def interpret(program, x, traced):
    """Runs a program with tpusim's control flow if `traced`, else with Python's."""
    if callable(program):
        return program(x)
    kind, *parts = program
    first, second = (lambda v, part=part: interpret(part, v, traced) for part in parts)
    if not traced:
        choices = {"cond": first if x[0] > x[1] else second, "switch": [first, second, second][x.argmax()]}
        return choices[kind](x) if kind in choices else second(first(first(x)) if kind == "loop" else first(x))
    if kind == "cond":
        return tpusim.cond(x[0] > x[1], first, second, x)
    if kind == "switch":
        return tpusim.switch(x.argmax(), [first, second], x)
    if kind == "loop":
        return second(tpusim.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, first(s[1])), (0, x))[1])
    if kind == "host":
        return second(tpusim.outside_compilation(first, x))
    if kind == "callback":
        return second(tpusim.outside_compilation(interpret, parts[0], x, False, returns=x))
    return second(first(x))


@given(PROGRAMS)
def test_generated_mixtures_of_control_flow_and_host_code(program):
    rows = np.float32([[0.3, -1.2, 0.8], [1.1, 0.2, -0.6]])
    with simulator() as sim:
        results = tpusim.replicate(sim, replicas=2)(lambda x: interpret(program, x, traced=True))(rows)
    assert_allclose(results, [interpret(program, row, traced=False) for row in rows], atol=1e-5)


def test_collectives(sim):
    blocks = np.arange(24, dtype=np.float32).reshape(4, 2, 3)

    @tpusim.replicate(sim, replicas=4)
    def step(x):
        groups = [[3, 0], [1, 2]]
        return (
            tpusim.cross_replica_sum({"x": x, "id": tpusim.replica_id()}),
            tpusim.cross_replica_sum(x, groups),
            tpusim.all_to_all(x, 0, -1, groups),
            tpusim.collective_permute(x, [(0, 2), (2, 3)]),
        )

    everyone, paired, swapped, moved = step(blocks)
    assert_array_equal(everyone["x"], [blocks.sum(0)] * 4)
    assert_array_equal(everyone["id"], [6] * 4)
    assert_array_equal(paired, blocks + blocks[::-1])
    assert_array_equal(swapped[0], [[*blocks[3, 1], *blocks[0, 1]]])
    assert_array_equal(swapped[1], [[*blocks[1, 0], *blocks[2, 0]]])
    assert_array_equal(moved, [0 * blocks[0], 0 * blocks[0], blocks[0], blocks[2]])


@pytest.mark.parametrize(("tpu", "cores_per_replica"), [("v3-8", 1), ("v3-8", 2), ("v3-32", 1)])
def test_queues_keep_their_order_and_outlast_a_step(tpu, cores_per_replica):
    with simulator(tpu) as sim:

        @tpusim.replicate(sim, cores_per_replica=cores_per_replica)
        def step():
            first, second = (tpusim.infeed({"x": np.float32(0)})["x"] for _ in range(2))
            tpusim.outfeed((first - second, tpusim.replica_id()))

        batch = np.arange(step.replicas, dtype=np.float32)
        for scale in (5, 2, 1, 8):
            step.enqueue({"x": batch * scale})
        batch *= -1
        step()
        step()
        assert_array_equal([step.dequeue(), step.dequeue()], [[-3 * batch, -batch], [7 * batch, -batch]])


def test_outfeeds_of_two_types_are_told_apart_by_like(sim):
    step = tpusim.replicate(sim, replicas=4)(lambda x: (tpusim.outfeed(x), tpusim.outfeed(x.argmax())))
    step(ROWS)
    with pytest.raises(ValueError, match="several types"):
        step.dequeue()
    assert_array_equal(step.dequeue(tpusim.TensorSpec((2,))), ROWS)
    assert_array_equal(step.dequeue(0), [1] * 4)


def test_an_empty_infeed_is_a_deadlock_at_the_user_s_line():
    with pytest.raises(Deadlock, match=r"test_steps\.py:\d+"):
        run_traced(lambda: tpusim.infeed(0.0))


def traced_graph(monkeypatch):
    with simulator() as sim:
        graphs = graphs_run_by(sim, monkeypatch)
        w = tpusim.Variable([1.0, 2.0])

        @tpusim.replicate(sim, cores_per_replica=2)
        def step(x):
            with tpusim.logical_core(1):
                y = tpusim.while_loop(lambda v: v.sum() < 9, lambda v: v + w, x)
                tpusim.host_print(y)
            w.assign(tpusim.switch(y.argmax(), [lambda: y, lambda: tpusim.cond(y[0] > 0, lambda: x, lambda: y)]))
            return tpusim.cross_replica_sum(tpusim.outside_compilation(np.sort, y, returns=y))

        step(ROWS)
    return graphs[-1]


def test_the_graph_has_tensorflow_s_markers_and_is_the_same_every_time(monkeypatch):
    graph = traced_graph(monkeypatch)
    by_op = {node.op: node for node in graph.nodes}
    assert by_op["TPUReplicateMetadata"].attrs["host_compute_core"] == (b"0:1", b"1:0")
    assert by_op["While"].device == "/device:TPU_REPLICATED_CORE:1"
    assert [by_op[op].text("_xla_outside_compilation") for op in ("PrintV2", "PyFunc", "While")] == ["0", "1", ""]
    assert by_op["PyFunc"].text("_tpu_replicate") == "cluster_step"
    assert (by_op["PyFunc"].control, by_op["CrossReplicaSum"].control) == (("PrintV2",), ("PyFunc",))
    assert by_op["PyFunc"].source.startswith(f"{__file__}:")
    assert serialize_graph(graph) == serialize_graph(traced_graph(monkeypatch))


def test_tensorflow_imports_the_graph(monkeypatch):
    tf = pytest.importorskip("tensorflow")
    graph = traced_graph(monkeypatch)
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(serialize_graph(graph)), name="")
    assert {op.name for op in imported.get_operations()} == set(graph.by_name)


def test_the_manual_s_example_runs(tmp_path, capsys):
    manual = (ROOT / "docs/scenarios.md").read_text(encoding="utf-8")
    (tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    runpy.run_path(str(tmp_path / "example.py"))
    assert capsys.readouterr().out.startswith(f"{-np.ones(8)}\n[[1.28 1.28]")
