"""Host transfers, feeds and collectives."""

import numpy as np
import pytest

from support.lowering import F32, I32, Sketch, instructions
from tpusim.channels.faults import CompileError
from tpusim.devices.hlo.ir import RENDEZVOUS_KEY, TRANSFERS
from tpusim.devices.hlo.writer import serialize_module
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import FunctionRef, Shape

X = np.ones((4, 6), np.float32)


def exchange(f, *inputs, outputs=(F32,), shapes=((4, 6),), **attrs):
    attrs = {"key": "k", "ancestors": (), "shape_inference_graph": FunctionRef(), **attrs}
    return f("XlaHostCompute", *inputs, Toutputs=outputs, shapes=tuple(map(Shape, shapes)), **attrs)


def keys(lowered):
    return [each.attrs["frontend_attributes"][RENDEZVOUS_KEY] for each in instructions(lowered.module, "send", "recv")]


def table(*rows):
    return np.array(rows, np.int32)


def test_transfers_keep_their_order_even_when_unused():
    f = Sketch(F32)
    (x,) = f.arguments
    exchange(f, x, x, cost_estimate_ns=7)
    f("XlaSendToHost", x, key="predicate_dtoh_0")
    exchange(f, x, send_key="args", recv_key="retvals")
    f("XlaRecvFromHost", Toutput=I32, shape=Shape(()), key="bare")
    lowered = f.lower([], X)
    assert keys(lowered) == [
        *("k_dtoh_0", "k_dtoh_1", "k_htod_0", "predicate_dtoh_0", "args_dtoh_0", "retvals_htod_0", "bare_htod_0")
    ]
    assert instructions(lowered.module, "recv")[0].attrs["frontend_attributes"]["cost_estimate_ns"] == "7"


def test_a_constant_predicate_keeps_the_transfers_of_its_branch_only():
    f = Sketch(F32)
    f("XlaSendToHost", False, key="if_dtoh_0")
    f.branch(False, lambda f, x: [exchange(f, x, key="a")], lambda f, x: [exchange(f, x, key="b")], *f.arguments)
    assert keys(f.lower([], X)) == ["if_dtoh_0", "b_dtoh_0", "b_htod_0"]


def test_result_shapes_come_from_what_was_sent_on_any_key():
    f = Sketch(F32)

    def host_side(g):
        program = g("Placeholder", dtype=DType.STRING)
        first, second = (g("_XlaRecvAtHost", program, Toutputs=(F32,), key=key, device_ordinal=0) for key in "ab")
        return g("_XlaSendFromHost", g("ConcatV2", first, second, 0), program, key="b", device_ordinal=0)

    exchange(f, f.arguments[0], key="a", outputs=(), shapes=())
    joined = exchange(f, X[:1], key="b", shapes=(), shape_inference_graph=f.define(host_side, ())[0])
    assert f.lower([joined], X).module.entry.result_type.elements[0].shape == (5, 6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda f, x: exchange(f, x, tpu_core=9), "logical core 9, but a replica has 1 core"),
        (lambda f, x: exchange(f, x, shapes=[(-1, 6)]), r"result 0 from the host has shape \[\?,6\]"),
        (lambda f, x: exchange(f, b"text"), "cannot send string"),
        (lambda f, x: exchange(f, x, outputs=(DType.STRING,)), "is a string"),
        (lambda f, x: f("CrossReplicaSum", x, table([0, 1], [2, 4])), "names replica 4"),
        (lambda f, x: f("CrossReplicaSum", x, table([0, 1], [1, 2])), "each of the 4 replicas once"),
        (lambda f, x: f("CollectivePermute", x, table([0, 1], [2, 1])), "as a target only once"),
        (
            lambda f, x: f("AllToAll", x, table([0, 1, 2, 3]), split_dimension=1, concat_dimension=0, split_count=4),
            "does not divide into 4 blocks",
        ),
    ],
)
def test_refusals(build, message):
    f = Sketch(F32)
    build(f, *f.arguments)
    with pytest.raises(CompileError, match=message):
        f.lower([], X, num_replicas=4)


def test_xla_accepts_transfers_and_collectives_in_a_loop():
    native = pytest.importorskip("jaxlib._jax")
    f = Sketch(F32)

    def body(f, i, x):
        x = f("AddV2", x, f("InfeedDequeueTuple", dtypes=(F32, I32), shapes=(Shape(X.shape), Shape(())))[0])
        x = f("AddV2", exchange(f, x), f("InfeedDequeue", dtype=F32, shape=Shape(())))
        x = f("CollectivePermute", f("CrossReplicaSum", x, table([0, 1])), table([0, 1]))
        f("OutfeedEnqueueTuple", x, f("XlaReplicaId"))
        f("OutfeedEnqueue", f("AllToAll", x, table([1, 0]), split_dimension=1, concat_dimension=0, split_count=2))
        return f("AddV2", i, 1), x

    module = f.lower(f.loop(lambda f, i, x: [f("Less", i, 3)], body, 0, *f.arguments), X, num_replicas=2).module
    assert module.entry.opcodes >= TRANSFERS
    assert native.mlir.hlo_to_stablehlo(serialize_module(module))  # It runs XLA's verifier and StableHLO's.
