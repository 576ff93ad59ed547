"""Seeded programs, traced by TensorFlow. Values come from its CPU kernels, and placement from its bridge."""

import random
import re

import numpy as np
import pytest

from tpusim.frontends.scenario.link import link_to
from tpusim.runtime.simulator import Simulator
from tpusim.tf.graph.calls import reachable_functions
from tpusim.tf.graph.ir import Ref
from tpusim.tf.graph.reader import parse_graph
from tpusim.tf.passes.pipeline import split_graph

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1

# A program uses each of these once, so that an op's type tells which op it is.
TRACERS = ("Sin", "Cos", "Tanh", "Sigmoid", "Erf", "Atan", "Softsign", "Asinh", "Softplus", "Elu", "Selu", "Relu6")


class Program:
    """The same seed draws the same maths, whether or not `outside` really leaves the core."""

    def __init__(self, seed, outside, variables, *, with_case):
        self.seed, self.outside, self.variables, self.with_case = seed, outside, variables, with_case
        self.tracers = {}

    def step(self, x):
        text = tf.strings.as_string(x * x, precision=1)
        return self.block(f"{self.seed}", [x, x * 0.5], text, depth=2)

    def unary(self, path, x):
        if path not in self.tracers and len(self.tracers) < len(TRACERS):
            self.tracers[path] = TRACERS[len(self.tracers)]
        op = self.tracers.get(path, "Negative")
        return getattr(tf.nn if hasattr(tf.nn, op.lower()) else tf.math, op.lower())(x)

    def block(self, path, values, text, depth):
        values = list(values)
        for index in range(random.Random(path).randint(2, 3)):
            values.append(self.statement(f"{path}.{index}", values, text, depth))
        return tf.add_n(values[1:]) * 0.25

    def statement(self, path, values, text, depth):
        draw = random.Random(path)
        a, b = draw.choice(values), values[-1]
        on_core, on_host = self.variables

        def inner(tag, *more):
            return self.block(path + tag, [a, b, *more], text, depth - 1)

        def add_to(variable):
            with tf.control_dependencies([variable.assign_add(b)]):
                return variable.read_value()

        def through_list():
            rows = tf.TensorArray(tf.float32, 2, element_shape=[3]).write(0, a)
            return self.outside(lambda: rows.write(1, b).stack()[1]) + rows.read(0)

        def gradient():
            y = tf.square(self.outside(tf.square, tf.square(b * 0.5)))
            return tf.clip_by_value(tf.gradients(y, b)[0], -1.0, 1.0)

        def loop():
            return tf.while_loop(lambda i, _: self.outside(tf.less, i, 2), lambda i, x: (i + 1, inner("w", x)), (0, b))[
                1
            ]

        def twice():
            function = tf.function(lambda x: inner("f", x), autograph=False)
            return function(function(a))

        simple = [
            lambda: self.unary(path, a) + b,
            lambda: self.outside(lambda: self.unary(path, a) - b),
            lambda: self.outside(lambda: self.unary(path, b)),
            lambda: tf.strings.to_number(tf.strings.as_string(tf.round(b * 2.01))) * 0.5,
            lambda: tf.strings.to_number(text) * b,
            lambda: self.outside(lambda: tf.reduce_sum(tf.boolean_mask(b, b > 0.01))) + a,
            lambda: add_to(on_core),
            lambda: self.outside(add_to, on_host),
            through_list,
            gradient,
        ]
        nested = [
            lambda: tf.cond(b[0] > 0.01, lambda: inner("t"), lambda: inner("e")),
            lambda: tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, inner("w", x)), (0, b))[1],
            loop,
            twice,
        ]
        if self.with_case:
            index = lambda: tf.cast(b[1] > 0.01, tf.int32) * 2  # noqa: E731
            nested.append(lambda: tf.switch_case(index(), [lambda: inner("0"), lambda: a, lambda: inner("2")]))
        return draw.choice(nested if depth and draw.random() < 0.5 else simple)()


def trace(seed, replicas, *, on_tpu, with_case=True):
    """One step in a tf.function, whose automatic control edges order the variables' uses."""
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [replicas, 3], name="x")
        variables = [tf.Variable([0.0, 0.5, -0.5], name=name) for name in ("on_core", "on_host")]
        outside = v1.tpu.outside_compilation if on_tpu else lambda function, *args: function(*args)
        program = Program(seed, outside, variables, with_case=with_case)

        @tf.function(autograph=False)
        def step(x):
            if on_tpu:
                return [y for (y,) in v1.tpu.replicate(lambda row: program.step(row), [[row] for row in tf.unstack(x)])]
            return [program.step(row) for row in tf.unstack(x)]

        y = tf.stack(step(x), name="y")
        with tf.control_dependencies([y]):
            tf.stack([variable.read_value() for variable in variables], name="state")
        v1.variables_initializer(variables, name="init")
    return graph


@pytest.fixture(autouse=True)
def soft_placement():
    before = tf.config.get_soft_device_placement()
    tf.config.set_soft_device_placement(True)
    yield
    tf.config.set_soft_device_placement(before)


@pytest.mark.parametrize("seed", range(10))
def test_values_match_tensorflow_on_a_cpu(seed):
    x = np.random.default_rng(seed).uniform(-1, 1, (1, 3)).astype(np.float32)
    with v1.Session(graph=trace(seed, 1, on_tpu=False)) as session:
        session.run("init")
        expected = [session.run(["y:0", "state:0"], {"x:0": x}) for _ in range(2)]
    graph = parse_graph(trace(seed, 1, on_tpu=True).as_graph_def().SerializeToString())
    with Simulator("v3-8", precision="exact", executor="numpy") as simulator:
        link_to(simulator).run(graph, {}, [], ["init"])
        for y, state in expected:
            got = link_to(simulator).run(graph, {"x": x}, [Ref("y"), Ref("state")])
            np.testing.assert_allclose(got[0], y, rtol=1e-3, atol=1e-4)
            np.testing.assert_allclose(got[1], state, rtol=1e-3, atol=1e-4)


def bridge_placement(graph_def):
    from tensorflow.python import pywrap_mlir

    text = pywrap_mlir.import_graphdef(graph_def, "", False, ["x"], ["DT_FLOAT"], ["1,3"], ["y", "state"])
    devices = ", ".join(f'"/job:localhost/replica:0/task:0/device:{d}"' for d in ("CPU:0", "TPU_SYSTEM:0", "TPU:0"))
    text = text.replace("module attributes {", f"module attributes {{tf.devices = [{devices}], ", 1)
    text = tf.mlir.experimental.run_pass_pipeline(text, "tf-replicated-clustering-bridge-v2")
    functions = {re.match(r"[^@]*@([\w.]+)", each)[1]: each for each in text.split("func.func ")[1:]}
    pending, on_core = re.findall(r"cluster_func.*?func = @([\w.]+)", text), set()
    while pending:
        if (name := pending.pop()) not in on_core:
            on_core.add(name)
            pending.extend(re.findall(r"@([\w.]+)", functions[name]))
    sides = {"host": set(), "core": set()}
    for name, body in functions.items():
        sides["core" if name in on_core else "host"].update(re.findall(r'"tf\.(\w+)"', body))
    return sides


@pytest.mark.parametrize("seed", range(6))
def test_placement_matches_the_bridge(seed):
    graph_def = trace(seed, 1, on_tpu=True, with_case=False).as_graph_def()  # The bridge cannot mirror a Case.
    with Simulator("v3-8") as simulator:
        split = split_graph(parse_graph(graph_def.SerializeToString()), simulator.slice)
    everything = [*split.nodes, *(node for function in split.functions.values() for node in function.nodes)]
    on_core = reachable_functions([node for node in everything if node.op == "_Execute"], split)
    ours = {"host": set(), "core": set()}
    for function in split.functions.values():
        if not function.name.startswith("_outside_compilation_shape_inference"):
            ours["core" if function in on_core else "host"].update(node.op for node in function.nodes)
    compared = {*TRACERS, "AsString", "StringToNumber"}
    theirs = bridge_placement(graph_def)
    assert theirs["host"] & compared or theirs["core"] & compared
    assert {side: ops & compared for side, ops in ours.items()} == {
        side: ops & compared for side, ops in theirs.items()
    }
