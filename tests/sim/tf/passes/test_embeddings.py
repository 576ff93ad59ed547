"""Sequenced and pipelined loops against the same training written in NumPy."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tpusim
from support.graphs import Builder
from tpusim.devices.hardware.slices import find_slice
from tpusim.frontends.scenario.link import link_to
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Ref
from tpusim.tf.graph.writer import serialize_graph
from tpusim.tf.passes.pipeline import split_graph

RANDOM = np.random.default_rng(0)
TABLE, DENSE = RANDOM.normal(size=(5, 3)).astype(np.float32), RANDOM.normal(size=3).astype(np.float32)
IDS = RANDOM.integers(5, size=(6, 2, 4)).astype(np.int32)  # By step and replica.


def by_hand(steps, lag):
    """A lookup sees all updates but the last `lag`. Replicas have a table each, and share the dense gradient."""
    tables, dense, total = [np.stack([TABLE, TABLE])], DENSE, 0.0
    for step, ids in enumerate(IDS[:steps]):
        rows = np.take_along_axis(tables[max(step - lag, 0)], ids[..., None], 1)
        tables.append(tables[-1].copy())
        for replica in range(2):
            np.add.at(tables[-1][replica], ids[replica], -0.1 * np.tanh(rows[replica] * dense))
        total, dense = total + (rows[0] * dense).sum(), dense - 0.01 * rows.sum((0, 1))
    return tables[-1], dense, total


@contextmanager
def tagged(builder, tag):
    before = builder.tags
    builder.tags = before | ({"_embedding_pipelining": tag.encode()} if tag else {})
    yield
    builder.tags = before


def training(forward="forward", backward="backward", *, mistake=None, on_host=False):
    g = Builder()
    handles = [g.variable(f"{name}{r}", value) for name, value in (("table", TABLE), ("dense", DENSE)) for r in (0, 1)]
    g.NoOp(name="init", after=[f"{handle.node}/init" for handle in handles])
    state = [g.const(0), g.placeholder("n", dtype=DType.INT32), g.const(0.0), g.const(IDS, np.int32), *handles]

    def body(f, i, n, total, all_ids, *handles):
        table = f.TPUReplicatedInput(list(handles[:2]), is_mirrored_variable=mistake != "unpacked")
        table = handles[0] if mistake == "direct" else table
        dense = f.TPUReplicatedInput(list(handles[2:]), is_mirrored_variable=True)
        rate = f.Cast(i, DstT=DType.FLOAT) if mistake == "host value" else f.const(-0.1)

        def step(ids):
            with tagged(f, forward):
                rows = f.ResourceGather(table, ids, dtype=DType.FLOAT)
                shape = f.Shape(rows)
            weights = f.ReadVariableOp(dense, dtype=DType.FLOAT)
            scores = f.Reshape(f.Mul(rows, weights), shape)
            gradient = f.Tanh(scores, host="h" if on_host else None)
            change = f.CrossReplicaSum(f.Sum(rows, f.const(0)), f.const([[0, 1]], np.int32))
            f.AssignSubVariableOp(dense, f.Mul(change, f.const(0.01)), after=[weights])
            loss = f.Sum(f.Mul(scores, f.OnesLike(gradient)), f.const([0, 1], np.int32))
            with tagged(f, backward):
                update = f.ResourceScatterAdd(table, ids, f.Mul(gradient, rate))
                loss = f.Neg(loss) if mistake == "late result" else loss
            return f.Identity(loss, after=[update])

        losses = f.replicate(step, f.Unpack(f.Gather(all_ids, i), num=2), replicas=2)
        if mistake == "two clusters":
            f.replicate(lambda: f.Neg(f.const(1.0), _embedding_pipelining=b"forward"), cluster="d")
        if mistake == "stray reader":
            f.Assert(f.Less(total, f.const(1e9)), [total])
        return [f.AddV2(i, f.const(1)), n, f.AddV2(total, losses[0]), all_ids, *handles]

    def goes_on(f, i, n, total, *_):
        return [f.Less(total, f.const(1.0)) if mistake == "condition" else f.Less(i, n)]

    if mistake == "no loop":
        loop = g.call(body, *state, name="loop")
    else:
        loop = g.While(state, cond=g.function(goes_on, state)[0], body=g.function(body, state)[0], name="loop")
    for handle in handles:
        g.ReadVariableOp(handle, dtype=DType.FLOAT, name=f"{handle.node}/read", after=[loop[0]])
    return g.graph()


def train(graph, steps, tpu="v5p-8", **choices):
    fetches = [Ref("table0/read"), Ref("table1/read"), Ref("dense1/read"), Ref("loop", 2), Ref("loop", 0)]
    with tpusim.Simulator(tpu, precision="exact", **choices) as sim:
        link_to(sim).run(graph, {}, [], ["init"])
        first, second, dense, total, count = link_to(sim).run(graph, {"n": np.int32(steps)}, fetches)
    assert count == steps
    return (np.stack([first, second]), dense, total), sim.report()


def assert_trained(found, steps, lag):
    for ours, theirs in zip(found, by_hand(steps, lag), strict=True):
        assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def test_staleness_shows_in_these_numbers():
    assert not np.allclose(by_hand(2, 0)[0], by_hand(2, 1)[0], atol=1e-3)
    assert not np.allclose(by_hand(6, 1)[0], by_hand(6, 2)[0], atol=1e-3)


@pytest.mark.parametrize(
    "tags", [("", ""), ("forward_sequential", "backward_sequential"), ("forward", "backward_sequential")]
)
def test_sequencing_gives_the_original_results(tags):
    assert_trained(train(training(*tags), 4)[0], 4, lag=0)


OFF = "--tf_xla_disable_full_embedding_pipelining"


@pytest.mark.parametrize(
    ("flags", "has_summary", "lag"),
    [
        (OFF, False, 0),
        (f"--tf_xla_auto_jit=0 {OFF}=true", False, 0),
        (f"{OFF}=false", False, 1),
        ("", True, 0),
        (f"{OFF}_with_summaries=false", True, 1),
    ],
)
def test_tensorflows_flags_and_summaries_turn_pipelining_off(flags, has_summary, lag, monkeypatch):
    monkeypatch.setenv("TF_XLA_FLAGS", flags)
    graph, g = training(), Builder()
    if has_summary:
        g.WriteSummary(g.SummaryWriter(), g.const(0, np.int64), g.const(1.0), g.const(b"tag"), g.const(b""))
    nodes = (
        replace(node, name=f"s/{node.name}", inputs=tuple(Ref(f"s/{r.node}") for r in node.inputs))
        for node in g.nodes.values()
    )
    assert_trained(train(replace(graph, nodes=(*graph.nodes, *nodes)), 4)[0], 4, lag=lag)


def test_sequencing_needs_no_loop():
    assert_trained(train(training("forward_sequential", "backward_sequential", mistake="no loop"), 1)[0], 1, lag=0)


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 6])
@pytest.mark.parametrize("on_host", [False, True])
def test_a_pipelined_lookup_misses_one_update(steps, on_host):
    values, report = train(training(on_host=on_host), steps)
    assert_trained(values, steps, lag=1)
    assert report.launches == 3 * steps
    assert bool(report.channels) == (on_host and steps > 0)


def test_the_parts_are_called_in_the_documented_order():
    split = split_graph(training(), find_slice("v5p-8"))

    def calls(suffix):
        (function,) = (each for name, each in split.functions.items() if name.endswith(suffix))
        names = (node.name.rstrip("_0123456789") for node in function.nodes if node.op != "_Arg")
        letters = {"non_tpu": "N", "sc_forward": "F", "core_tpu": "T", "sc_backward": "B", "pipeline": "*"}
        return "".join(letters.get(name, "") for name in names)

    assert [calls(each) for each in ("some_steps", "many_steps", "overlapped")] == ["NF", "TNF*BTB", "BTNF"]


def test_only_sparse_cores_overlap():
    sequenced = training("forward_sequential", "backward_sequential")
    seconds = {}
    for tpu in ("v5p-8", "v3-8"):
        values, report = train(training(), 6, tpu)
        assert_trained(values, 6, lag=1)
        assert ("no_sparse_core" in {finding.kind for finding in report.findings}) == (tpu == "v3-8")
        seconds[tpu] = report.simulated_seconds, report.time["launch"], train(sequenced, 6, tpu)[1].simulated_seconds
    assert seconds["v5p-8"][0] < 0.85 * seconds["v5p-8"][2]
    assert seconds["v5p-8"][0] < seconds["v3-8"][0]
    assert seconds["v5p-8"][1] < seconds["v3-8"][1] / 2  # The TensorCore starts one program in three.


def test_a_pipelined_run_replays_with_its_times(tmp_path):
    _, recorded = train(training(on_host=True), 4, record=tmp_path / "run.rec")
    replayed = tpusim.replay(tmp_path / "run.rec")
    assert (replayed.status, replayed.timing_digest) == ("ok", recorded.timing_digest)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forward": "sideways"}, "unknown _embedding_pipelining tag"),
        ({"forward": ""}, "has no forward pass"),
        ({"forward": "backward", "backward": "forward"}, "forward pass depends on"),
        ({"mistake": "two clusters"}, "different clusters"),
        ({"mistake": "unpacked"}, "unpacked input"),
        ({"mistake": "direct"}, "directly, and so does ResourceScatterAdd"),
        ({"mistake": "stray reader"}, "Loop variable 2 .* is read by non_tpu"),
        ({"mistake": "no loop"}, "no While loop"),
        ({"mistake": "late result"}, "loop variable 2 comes from .* sc_backward"),
        ({"mistake": "host value"}, "sc_backward uses Cast .* from non_tpu"),
        ({"mistake": "condition"}, "condition depends on loop variable 2"),
    ],
)
def test_what_cannot_be_split_is_refused(options, message):
    with pytest.raises(tpusim.CompileError, match=message):
        split_graph(training(**options), find_slice("v5p-8"))


def test_tags_in_a_branch_are_refused():
    g = Builder()

    def lookup(f, x):
        return [f.Neg(x, _embedding_pipelining=b"forward_sequential")]

    g.replicate(lambda: g.cond(g.const(True, bool), lookup, lambda f, x: [x], g.const(1.0)))
    with pytest.raises(tpusim.CompileError, match="must be in one region"):
        split_graph(g.graph(), find_slice("v5p-8"))


def test_sequencing_in_the_main_graph_keeps_its_names():
    g = Builder()
    table = g.variable("table", TABLE)

    def step(ids):
        rows = g.ResourceGather(table, ids, dtype=DType.FLOAT, _embedding_pipelining=b"forward_sequential")
        squares = g.Square(rows)
        g.ResourceScatterUpdate(table, ids, squares, _embedding_pipelining=b"backward_sequential")
        return g.Neg(squares)

    (result,) = g.replicate(step, [g.const([1, 3], np.int32)])
    after = g.ReadVariableOp(table, dtype=DType.FLOAT, after=[result])
    with tpusim.Simulator("v6e-8") as sim:
        link_to(sim).run(graph := g.graph(), {}, [], ["table/init"])
        result, after = link_to(sim).run(graph, {}, [result, after])
    assert_allclose(result, -(TABLE[[1, 3]] ** 2))
    assert_allclose(after, TABLE ** np.array([[1], [2], [1], [2], [1]]), rtol=1e-6)
    assert sim.report().launches == 3


def test_every_part_compiles_ahead_of_time(tmp_path):
    (tmp_path / "graph.pb").write_bytes(serialize_graph(training()))
    report = tpusim.compile(tmp_path / "graph.pb", tpu="v5p-8")
    assert (report.status, report.findings, report.compilations) == ("ok", (), 3)


def test_a_variable_that_two_parts_share_keeps_the_program_order():
    """B(i) comes after T(i) and before T(i + 1), so it reads the count of its own step."""
    with tpusim.Simulator("v5p-8") as sim:
        table, count = tpusim.Variable(np.zeros(5)), tpusim.Variable(0.0)

        @tpusim.replicate(sim, replicas=2)
        def step(row):
            with tpusim.sparse_core("forward"):
                seen = table[row]
            count.assign_add(1.0)
            with tpusim.sparse_core("backward"):
                np.add.at(table, row - 5, count + seen)
            return seen + count

        assert step.loop(np.tile(np.arange(5)[:, None], 2)).tolist() == [5, 5]
        assert table.numpy(1).tolist() == [1, 2, 3, 4, 5]


def test_a_loop_without_tags_is_just_its_steps():
    with tpusim.Simulator("v3-8") as sim:
        total = tpusim.Variable(0.0)

        @tpusim.replicate(sim, replicas=2)
        def step(x):
            total.assign_add(tpusim.outside_compilation(np.median, x * 2, returns=np.float32(0)))
            return {"total": total + 0}

        batches = np.arange(18.0).reshape(3, 2, 3)
        assert_allclose(step.loop(batches)["total"], 2 * np.median(batches, 2).sum(0))
        for bad in (batches[:0], batches[:, :1], 1.0):
            with pytest.raises(tpusim.InputError, match=r"must start with \(steps, 2\)"):
                step.loop(bad)
