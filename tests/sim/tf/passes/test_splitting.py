"""Small programs through the passes and the simulator, against NumPy."""

import numpy as np
import pytest

from support.graphs import Builder
from tpusim.channels.faults import CompileError
from tpusim.devices.hardware.slices import find_slice
from tpusim.frontends.scenario.link import link_to
from tpusim.runtime.simulator import Simulator
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import FunctionRef, Shape
from tpusim.tf.graph.reader import parse_graph
from tpusim.tf.graph.values import messages
from tpusim.tf.graph.writer import serialize_graph
from tpusim.tf.passes.pipeline import split_graph

X = np.array([[0.5, -1.0, 2.0], [-0.25, 3.0, 1.5]], np.float32)


def program(body, replicas=2, dims=(3,), **metadata):
    g = Builder()
    rows = [g.placeholder(f"x{replica}", *dims) for replica in range(replicas)]
    v = g.variable("v", [1.0, 2.0, 3.0])
    results = g.replicate(lambda x: body(g, x, v), rows, replicas=replicas, **metadata)
    return g.graph(), [*results, g.ReadVariableOp(v, dtype=DType.FLOAT, after=results)], g


def run(body, replicas=2, **options):
    """Each replica's result, the variable's final value, and the messages on each channel."""
    _, fetches, g = program(body, replicas, **options)
    graph = g.graph()
    with Simulator("v3-8", precision="exact", executor="numpy") as simulator:
        link_to(simulator).run(graph, {}, [], ["v/init"])
        *results, state = link_to(simulator).run(graph, {f"x{r}": X[r] for r in range(replicas)}, fetches)
        return np.array(results), state, {each.key: each.messages for each in simulator.report().channels}


def split(body, replicas=2, tpu="v3-8", **options):
    return split_graph(program(body, replicas, **options)[0], find_slice(tpu))


def nodes_of(graph, op):
    return [node for body in (graph, *graph.functions.values()) for node in body.nodes if node.op == op]


def close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)


def round_trip(g, x, v=None):
    return g.Exp(g.Sin(g.Square(x), host="a"))


def test_an_exchange_has_tensorflows_nodes_and_keys():
    stages = {}
    split_graph(program(round_trip)[0], find_slice("v3-8"), observe=stages.__setitem__)
    graph = stages["extract_outside_compilation"]
    identifier = "c_c_a"
    (call,) = nodes_of(graph, "XlaHostCompute")
    assert (call.name, call.attrs["shapes"]) == ("outside_compilation_a_host_compute", (Shape((3,)),))
    assert call.attrs["_xla_token_input_nodes"] == (b"_xla_token_arg_node",)
    transfers = [graph.by_name[f"outside_compilation_{identifier}_{end}"] for end in ("recv", "send")]
    assert {node.text("key") for node in (call, *transfers)} == {f"host_compute_channel_{identifier}"}
    assert {node.inputs[-1].node for node in transfers} == {"c_key_placeholder"}
    assert graph.by_name["c_sequencer"].control == tuple(node.name for node in transfers)


def spelled_out(graph):
    """Every body as plain values, by code that shares nothing with the reader or the writer."""

    def fields(node):
        attrs = {
            key: (x.dtype, x.shape, x.tolist()) if isinstance(x, np.ndarray) else x for key, x in node.attrs.items()
        }
        return node.op, node.inputs, node.control, node.dtypes, node.device, node.source, attrs

    bodies = {"": (graph.nodes, ())} | {name: (each.nodes, each.results) for name, each in graph.functions.items()}
    return {name: ({node.name: fields(node) for node in nodes}, results) for name, (nodes, results) in bodies.items()}


def test_every_stage_comes_back_whole_from_a_file():
    stages = {}
    split_graph(program(round_trip)[0], find_slice("v3-8"), observe=stages.__setitem__)
    assert len(stages) > 1
    for name, stage in stages.items():
        assert spelled_out(parse_graph(serialize_graph(stage))) == spelled_out(stage), name


def test_a_split_graph_that_went_through_a_file_gives_numpys_values():
    graph, (*fetches, _), _ = program(round_trip)
    stored = parse_graph(serialize_graph(split_graph(graph, find_slice("v3-8"))))
    with Simulator("v3-8", precision="exact") as simulator:
        close(link_to(simulator).run(stored, {"x0": X[0], "x1": X[1]}, fetches), np.exp(np.sin(X**2)))


def test_a_label_that_depends_on_itself_through_the_core_or_another_label_is_split():
    def body(g, x, v):
        first = g.Sin(g.Square(x), host="a")
        second = g.AddV2(g.Cos(g.Neg(first), host="a"), first, host="a")
        return g.Neg(g.Mul(g.Tanh(second, host="b"), first, host="a"))

    first = np.sin(X**2)
    close(run(body)[0], -np.tanh(np.cos(first) + first) * first)


def test_a_label_whose_ops_are_apart_is_one_exchange():
    def body(g, x, v):
        early = g.Neg(g.Sin(g.Square(x), host="a"))
        return g.AddV2(early, g.Cos(g.Exp(x), host="a"))

    y, _, channels = run(body)
    close(y, np.cos(np.exp(X)) - np.sin(X**2))
    assert list(channels.values()) == [8]


def test_head_and_tail_need_no_channel():
    y, _, channels = run(lambda g, x, v: g.Cos(g.Square(g.Sin(x, host="a")), host="b"))
    close(y, np.cos(np.sin(X) ** 2))
    assert not channels


def test_a_string_result_goes_from_host_to_host():
    def body(g, x, v):
        text = g.AsString(g.Square(x), precision=2, host="a")
        g.AssignVariableOp(v, g.Neg(g.StringToNumber(text, host="a")))
        return text

    y, state, _ = run(body)
    assert y.tolist() == [[b"0.25", b"1.00", b"4.00"], [b"0.06", b"9.00", b"2.25"]]
    close(state, [-0.25, -1, -4])


def test_each_replica_takes_its_own_branch_of_a_case_in_a_loop():
    def step(f, x):
        index = f.ArgMax(x, f.const(0), output_type=DType.INT32)
        return [f.case(index, [lambda b, x: [x], lambda b, x: [round_trip(b, x)], lambda b, x: [b.Neg(x)]], x)]

    def expected(x):
        for _ in range(3):
            x = [x, np.exp(np.sin(x**2)), -x][x.argmax()]
        return x

    close(run(lambda g, x, v: g.repeat(3, step, x)[0])[0], list(map(expected, X)))


def test_a_function_called_twice_has_two_channels():
    def body(g, x, v):
        function, types = g.function(lambda f, x: [round_trip(f, x)], [x])
        return g.PartitionedCall([g.PartitionedCall([x], f=function, Tout=types)], f=function, Tout=types)

    y, _, channels = run(body)
    close(y, np.exp(np.sin(np.exp(np.sin(X**2)) ** 2)))
    assert list(channels.values()) == [4, 4]


@pytest.mark.parametrize("dims", [(3,), (-1,)])
def test_a_variable_and_a_string_reach_host_ops_through_nested_control_flow(dims):
    def branch(f, x, v, text):
        f.AssignAddVariableOp(v, f.StringToNumber(text, host="a"), host="a")
        return [f.Neg(f.AddV2(x, f.StringToNumber(text, host="b"), host="b"))]

    def step(f, x, v, text):
        return [f.cond(f.const(True, bool), branch, lambda f, x, *_: [x], x, v, text), f.Identity(v), text]

    y, state, _ = run(lambda g, x, v: g.repeat(3, step, x, v, g.AsString(g.Square(x), host="s"))[0], dims=dims)
    close(y, -X - X**2)
    close(state, [1, 2, 3] + 3 * (X**2).sum(0))


def test_host_effects_keep_their_order_without_control_edges():
    def step(f, x, v):
        f.AssignVariableOp(v, f.Mul(f.ReadVariableOp(v, dtype=DType.FLOAT, host="a"), f.Neg(x), host="a"), host="a")
        f.AssignAddVariableOp(v, f.const([1.0, 1.0, 1.0], host="b"), host="b")
        return [x, v]

    state = run(lambda g, x, v: g.repeat(2, step, x, v)[0], replicas=1)[1]
    close(state, ([1, 2, 3] * -X[0] + 1) * -X[0] + 1)


@pytest.mark.parametrize(("writer", "reader"), [("a", None), (None, "a")])
def test_each_side_sees_what_the_other_wrote(writer, reader):
    def body(g, x, v):
        before = g.ReadVariableOp(v, dtype=DType.FLOAT, host=reader)
        write = g.AssignVariableOp(v, g.const([7.0, 8.0, 9.0], host=writer), host=writer, after=[before])
        return g.Sub(g.ReadVariableOp(v, dtype=DType.FLOAT, host=reader, after=[write]), before)

    close(run(body, replicas=1)[0], [[6, 6, 6]])


def test_a_tensor_list_that_the_host_touches_stays_there():
    def body(g, x, v):
        shape = g.const([3], np.int32)
        rows = g.TensorListReserve(shape, g.const(1), element_dtype=DType.FLOAT)
        rows = g.TensorListSetItem(rows, g.const(0), g.Square(x), host="a")
        return g.Neg(g.TensorListGetItem(rows, g.const(0), shape, element_dtype=DType.FLOAT))

    graph = split(body, replicas=1)
    assert {"TensorListReserve", "TensorListSetItem", "TensorListGetItem"} <= {node.op for node in graph.nodes}


def strings_in_a_call(g, x, v):
    return g.Neg(g.StringToNumber(g.call(lambda f, x: [f.AsString(f.Square(x), precision=0, name="inner")], x)))


def test_soft_placement_moves_string_ops_in_called_functions():
    close(run(strings_in_a_call, allow_soft_placement=True)[0], -np.round(X**2))


def test_every_problem_is_reported_at_once():
    with pytest.raises(CompileError) as error:
        split(strings_in_a_call, replicas=9)
    messages = [finding.message for finding in error.value.findings]
    assert len(messages) == 3
    assert "9 replicas, but v3-8 has only 8" in messages[0]
    assert all("set_soft_device_placement" in message for message in messages[1:])


def test_an_assert_stays_on_the_core():
    def body(g, x, v):
        g.Assert(g.const(False, bool), [g.const(b"ignored"), x])
        return g.Neg(x)

    y, _, channels = run(body, allow_soft_placement=True)
    close(y, -X)
    assert not channels


def test_a_size_from_the_host_is_a_compile_time_constant():
    def body(g, x, v):
        sizes = g.Pack([g.Size(g.Square(x), host="a"), g.const(1, host="a")], host="a")
        return g.Reshape(x, sizes)

    close(run(body)[0], X[..., None])


def test_captured_constants_and_what_is_made_from_them_are_compile_time_constants():
    def outer(f, x, rows):
        axis, sizes = f.const(0), f.Pack([rows, f.const(1)])
        return f.replicate(lambda x: f.Sum(f.Reshape(x, sizes), axis), [x])

    g = Builder()
    y = g.call(outer, g.placeholder("x", 3), g.AddV2(g.const(1), g.const(2)))
    with Simulator("v3-8") as simulator:
        close(link_to(simulator).run(g.graph(), {"x": X[0]}, [y])[0], [1.5])


@pytest.mark.parametrize("owner", [{}, {"_host_compute_call_node": b"c"}])
def test_a_graph_that_is_already_split_runs_with_v2_transfers(owner):
    g = Builder()
    key = g.placeholder("key", 3, dtype=DType.STRING, **owner)
    ordinal, floats = g.const(0, np.int64), (DType.FLOAT,)
    received = g.add("_XlaRecvAtHostV2", key, ordinal, Toutputs=floats, key=b"up")
    send = g.add("_XlaSendFromHostV2", [g.Sin(received)], key, ordinal, key=b"down")
    attrs = {
        "key": b"",
        "send_key": b"up",
        "recv_key": b"down",
        "ancestors": (),
        "shape_inference_graph": FunctionRef(),
    }
    (other,) = g.replicate(g.Neg, [g.placeholder("x", 3)], cluster="other")
    (y,) = g.replicate(
        lambda x: g.XlaHostCompute([x], Toutputs=floats, shapes=(Shape((3,)),), after=[send], **attrs), [other]
    )
    with Simulator("v3-8") as simulator:
        close(link_to(simulator).run(g.graph(), {"x": X[0]}, [y])[0], np.sin(-X[0]))


def test_transfers_go_to_the_host_and_ordinal_of_their_logical_core():
    tpu = find_slice("v3-32")
    chosen = [tpu.device_at(*each) for each in ((0, 0), (2, 5), (1, 1), (3, 2))]
    flat = tuple(number for device in chosen for number in (*device.coords, device.core_on_chip))
    graph = split(round_trip, tpu="v3-32", num_cores_per_replica=2, device_assignment=flat, host_compute_core=(b"a:1",))
    assert nodes_of(graph, "_Execute")[0].attrs["cores"] == tuple(device.id for device in chosen)
    assert [(node.device, node.attrs["device_ordinal"]) for node in nodes_of(graph, "_XlaRecvAtHost")] == [
        ("/job:localhost/replica:0/task:2/device:CPU:0", 5),
        ("/job:localhost/replica:0/task:3/device:CPU:0", 2),
    ]


def test_the_graphs_own_topology_gives_the_ordinals():
    flat = [number for device in find_slice("v3-8").devices[::-1] for number in (*device.coords, device.core_on_chip)]
    topology = messages().TopologyProto(num_tasks=1, num_tpu_devices_per_task=8, device_coordinates=flat)
    graph = split(round_trip, replicas=1, device_assignment=(0, 0, 0, 0), topology=topology.SerializeToString())
    assert nodes_of(graph, "_XlaRecvAtHost")[0].attrs["device_ordinal"] == 7


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (round_trip, {"device_assignment": (0, 0, 0, 0, 5, 0, 0, 0)}, r"\(5, 0, 0, 0\), which v3-8 lacks"),
        (round_trip, {"device_assignment": (0,) * 8}, "twice"),
        (round_trip, {"device_assignment": (0,) * 5}, "5 numbers"),
        (round_trip, {"host_compute_core": (b"a:1",)}, "logical core 1"),
        (round_trip, {"host_compute_core": (b"a",)}, "<label>:<core>"),
        (lambda g, x, v: g.Neg(x, device="/device:TPU_REPLICATED_CORE:3"), {}, "logical core 3"),
        (lambda g, x, v: g.call(lambda f, x: f.replicate(f.Neg, [x], cluster="d"), x), {}, "cannot nest"),
        (lambda g, x, v: g.placeholder("inside", 3), {"allow_soft_placement": True}, "pass it in"),
        (lambda g, x, v: g.CrossReplicaSum(x, g.const([[0, 1]], np.int32), host="a"), {}, "only on a TPU core"),
    ],
)
def test_what_cannot_run_is_refused(body, options, message):
    with pytest.raises(CompileError, match=message):
        split(body, **options)


def test_a_deep_chain_needs_no_recursion():
    def body(g, x, v):
        for index in range(3000):
            x = g.Neg(x, host="a" if index % 100 == 50 else None)
        return x

    assert len(nodes_of(split(body, replicas=1), "XlaHostCompute")) == 30


def compile_errors(body, monkeypatch):
    monkeypatch.setattr("tpusim.tf.extra.is_available", lambda: False)
    g = Builder()
    fetches = g.replicate(lambda x: body(g, x), [g.placeholder("features", 2, 2)])
    with Simulator() as sim, pytest.raises(CompileError) as raised:
        link_to(sim).run(g.graph(), {"features": np.eye(2)}, fetches)
    return [finding.message for finding in raised.value.findings]


def test_a_missing_host_kernel_is_not_also_blamed_for_its_shape(monkeypatch):
    (message,) = compile_errors(lambda g, x: g.Neg(g.MatrixSquareRoot(g.Exp(x), host="a")), monkeypatch)
    assert "no built-in kernel" in message


def test_a_host_result_of_unknown_size_is_named(monkeypatch):
    (message,) = compile_errors(lambda g, x: g.Neg(g.Where(g.Exp(x), host="a", name="hits")), monkeypatch)
    assert "from Where 'hits' has shape [?,2]" in message


def test_an_argument_has_the_name_of_the_user_s_input(monkeypatch):
    def body(g, x):
        return g.Reshape(x, g.Cast(g.DiagPart(x), DstT=DType.INT32))

    assert "argument 'features'" in compile_errors(body, monkeypatch)[0]


def test_a_collective_outside_any_cluster_is_not_called_a_missing_kernel():
    g = Builder()
    total = g.CrossReplicaSum(g.const(X), g.const([[0]], np.int32))
    with Simulator() as sim, pytest.raises(CompileError, match="is in no cluster"):
        link_to(sim).run(g.graph(), {}, [total])
