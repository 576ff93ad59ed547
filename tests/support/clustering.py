"""Generated graphs for auto-clustering, and ways to see what became of a graph."""

import random

import numpy as np

from support.graphs import Builder
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Ref
from tpusim.tf.graph.writer import serialize_graph
from tpusim.tf.host.dataflow import needed_nodes
from tpusim.tf.passes.clustering.pipeline import Step, cluster_step

X = np.array([[0.5, -1.0], [0.25, 2.0]], np.float32)


def saved(graph, folder):
    path = folder / "graph.pb"
    path.write_bytes(serialize_graph(graph))
    return path


def stages(graph, fetches, targets=(), *, auto=True):
    """Each pass's result for one step, in which every Placeholder is fed."""
    feeds = [Ref(node.name) for node in graph.nodes if node.op == "Placeholder"]
    nodes = needed_nodes(graph, [*(ref.node for ref in fetches), *targets], feeds)
    seen = {}
    cluster_step(Step(graph, nodes, feeds, fetches), auto=auto, observe=seen.__setitem__)
    return seen


def marked_groups(body):
    """The names in each cluster, without constants, whose copies have made-up names."""
    groups = {}
    for node in body.nodes:
        if "_XlaCluster" in node.attrs and node.op != "Const":
            groups.setdefault(node.text("_XlaCluster"), []).append(node.name)
    return sorted(map(sorted, groups.values()))


def through_text(g, x):
    return g.StringToNumber(g.AsString(x, precision=9, scientific=True))


def generated(seed):
    """A graph with the Placeholder `x`, the NoOp `init`, the NoOp `update`, and the fetches that come with it."""
    rng, g = random.Random(seed), Builder()
    values = [g.placeholder("x", 2, 2)]
    half, variable = g.const(0.5), g.variable("v", X)
    area = {"shared_name": b"area"}
    g.NoOp(name="init", after=["v/init", g.Stage([g.const(X)], **area)])
    accesses, stagings = [], []

    def pick():
        return values[-1 - min(int(rng.expovariate(0.5)), len(values) - 1)]

    def chain(b, x):
        for _ in range(rng.randint(1, 5)):
            x = b.add(rng.choice(["Sin", "Cos", "Tanh", "Neg", "Identity"]), x)
        return x

    def switch():
        off, on = g.Switch(pick(), g.Greater(g.Sum(pick(), g.const([0, 1], np.int32)), half))
        return g.Merge([chain(g, off), chain(g, on)])[0]

    def read():
        accesses.append(g.ReadVariableOp(variable, dtype=DType.FLOAT, after=accesses[-1:]))
        return g.AddV2(accesses[-1], pick())

    def write():
        op = rng.choice(["AssignVariableOp", "AssignAddVariableOp"])
        accesses.append(g.add(op, variable, pick(), after=accesses[-1:]))
        return g.Sin(pick(), after=accesses[-1:])

    def stage():
        if stagings:
            return pick()
        staged = g.Unstage(dtypes=(DType.FLOAT,), **area)
        stagings.append(g.Stage([chain(g, pick())], **area))
        return g.AddV2(chain(g, staged), pick())

    makers = [
        *[lambda: chain(g, pick())] * 3,
        *[lambda: g.add(rng.choice(["AddV2", "Sub", "Maximum"]), pick(), pick())] * 4,
        *[lambda: through_text(g, pick())] * 2,
        lambda: g.Mul(pick(), half),
        lambda: g.Reshape(pick(), g.Shape(pick())),
        lambda: g.Reshape(pick(), g.Abs(g.const([2, -2], np.int32))),
        lambda: g.Fill(g.Shape(pick()), half),
        lambda: g.Sin(pick(), _XlaCompile=False),
        lambda: g.Sin(pick(), _XlaCompile=True),
        lambda: g.repeat(2, lambda f, x: [f.Sin(x)], pick())[0],
        lambda: g.Reshape(pick(), g.ShapeN([pick()]), _XlaCompile=False),
        lambda: g.call(lambda f, x: [chain(f, x)], pick()),
        lambda: g.cond(g.const(True, bool), lambda f, x: [f.Sin(x)], lambda f, x: [f.Cos(x)], pick()),
        switch,
        read,
        write,
        stage,
    ]
    for _ in range(rng.randint(8, 24)):
        values.append(rng.choice(makers)())
    g.NoOp(name="update", after=[*accesses[-1:], *stagings])
    used = {ref for node in g.nodes.values() for ref in node.inputs}
    return g.graph(), list(dict.fromkeys(ref for ref in values[1:] if ref not in used or ref == values[-1]))
