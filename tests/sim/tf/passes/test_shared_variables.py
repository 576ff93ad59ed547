"""A variable that the core and the host both use keeps program order. The oracle is the same program in NumPy."""

import itertools

import numpy as np
import pytest

from support.graphs import Builder
from tpusim.frontends.scenario.link import link_to
from tpusim.runtime.simulator import Simulator
from tpusim.tf.graph.dtypes import DType

START = np.array([1, 2, 3], np.float32)
X = np.array([0.5, -1, 2], np.float32)


def read(g, x, v, **side):
    return g.AddV2(x, g.ReadVariableOp(v, dtype=DType.FLOAT, after=[x], **side), **side)


def write(g, x, v, **side):
    done = g.AssignAddVariableOp(v, x, **side)
    return g.Neg(x, after=[done], **side)


def plain(g, use, x, v, **side):
    return use(g, x, v, **side)


def call(g, use, x, v, **side):
    return g.call(lambda f, x, v: [f.call(lambda h, x, v: [use(h, x, h.Identity(v))], x, v)], x, v, **side)


def branch(g, use, x, v, **side):
    return g.cond(g.const(True, bool), lambda f, x, v: [use(f, x, v)], lambda f, x, v: [x], x, v, **side)


def loop(g, use, x, v, **side):
    return g.repeat(1, lambda f, x, v: [use(f, x, v), v], x, v, **side)[0]


def ordered(g, uses, x, v):
    for form, use, label in uses:
        x = g.Sin(form(g, use, g.Square(x), v, host=label))
    return x


def expected(uses, times):
    x, v = X, START
    for _, use, _ in uses * times:
        x = x * x
        x, v = (np.sin(x + v), v) if use is read else (np.sin(-x), v + x)
    return x, v


def simulated(body, keys, replicas=2):
    g = Builder()
    rows = [g.placeholder(f"x{replica}", 3) for replica in range(replicas)]
    copies = [g.variable(f"v{replica}", START) for replica in range(replicas)]
    results = g.replicate(lambda x, v: body(g, x, v), rows, copies, replicas=replicas)
    fetches = [*results, *(g.ReadVariableOp(each, dtype=DType.FLOAT, after=results) for each in copies)]
    graph = g.graph()
    with Simulator("v3-8", executor="numpy", keys=keys) as simulator:
        link_to(simulator).run(graph, {}, [], [f"{each.node}/init" for each in copies])
        values = link_to(simulator).run(graph, {row.node: X for row in rows}, fetches)
        return values[:replicas], values[replicas:]


@pytest.mark.parametrize("keys", ["graph", "mlir"])
@pytest.mark.parametrize("form", [plain, call, branch, loop])
@pytest.mark.parametrize("times", [1, 2])
def test_every_order_of_reads_and_writes(form, keys, times):
    for kinds in itertools.product([read, write], repeat=3):
        for labels in ((None, "a", None), ("a", None, "b")):
            uses = list(zip([form] * 3, kinds, labels, strict=True))

            def body(g, x, v, uses=uses):
                if times == 1:
                    return ordered(g, uses, x, v)
                return g.repeat(times, lambda f, x, v: [ordered(f, uses, x, v), v], x, v)[0]

            results, variables = simulated(body, keys)
            for got, wanted in zip((results, variables), expected(uses, times), strict=True):
                np.testing.assert_allclose(got, [wanted] * 2, rtol=1e-4, atol=1e-5, err_msg=f"{kinds} {labels}")


@pytest.mark.parametrize("keys", ["graph", "mlir"])
def test_a_call_with_a_collective_stays_on_the_core_and_sees_the_hosts_write(keys):
    def total(f, v):
        return [f.CrossReplicaSum(f.ReadVariableOp(v, dtype=DType.FLOAT), f.const([[0, 1]], np.int32))]

    def body(g, x, v):
        return g.call(total, v, after=[g.AssignAddVariableOp(v, g.Square(x), host="a")])

    results, variables = simulated(body, keys)
    np.testing.assert_allclose(variables, [START + X * X] * 2)
    np.testing.assert_allclose(results, [2 * (START + X * X)] * 2)


def test_a_slow_host_loop_that_nothing_waits_for_does_not_see_a_later_write():
    g = Builder()
    v, seen = g.variable("v", START), g.variable("seen", START * 0)

    def body(x):
        def step(f, x, v, seen):
            f.AssignVariableOp(seen, f.ReadVariableOp(v, dtype=DType.FLOAT))
            return [x, v, seen]

        slow = g.repeat(300, step, g.Square(x), v, seen, host="a")[0]
        return g.Neg(x, after=[g.AssignVariableOp(v, x, after=[slow])])

    (result,) = g.replicate(body, [g.placeholder("x", 3)])
    last = g.ReadVariableOp(seen, dtype=DType.FLOAT, after=[result])
    graph = g.graph()
    with Simulator("v3-8", executor="numpy") as simulator:
        link_to(simulator).run(graph, {}, [], ["v/init"])
        np.testing.assert_array_equal(link_to(simulator).run(graph, {"x": X}, [last]), [START])
