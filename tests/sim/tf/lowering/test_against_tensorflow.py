"""Each case is traced by TensorFlow, then run as a core would, as the host would, and through shape inference."""

import importlib.util

import numpy as np
import pytest

from support.lowering import as_function, run, verify
from tpusim.devices.executors import xla
from tpusim.devices.hlo.types import ArrayType
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Shape
from tpusim.tf.graph.reader import parse_graph
from tpusim.tf.lowering.function import Argument, lower_function
from tpusim.tf.lowering.host import Evaluator, can_evaluate
from tpusim.tf.lowering.shapes import Known, infer_body

tf = pytest.importorskip("tensorflow")
op_cases = pytest.importorskip("support.op_cases")

TOLERANCES = {"float64": 1e-9, "float32": 2e-5, "complex64": 2e-5, "float16": 4e-3, "bfloat16": 2e-2}
XLA_CASES_PER_FAMILY = 8
CASES = [pytest.param(family, *case[1:2], case[2:], id=case[0]) for family in op_cases.FAMILIES for case in family()]


def trace(function, *arrays):
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in arrays]
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    graph = parse_graph(concrete.graph.as_graph_def().SerializeToString())
    names = [[tensor.op.name for tensor in tensors] for tensors in (concrete.inputs, concrete.outputs)]
    return concrete, graph, as_function(graph, *names)


def assert_same(actual, expected):
    assert [ArrayType.of(x) for x in actual] == [ArrayType.of(x) for x in expected]
    for got, want in zip(actual, expected, strict=True):
        if tolerance := TOLERANCES.get(want.dtype.name):
            wide = np.complex128 if want.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(got.astype(wide), want.astype(wide), rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, want)


def on_host(function, arrays):
    """The outputs of each node, and the arguments as the function leaves them."""
    evaluator, values = Evaluator(), {node.name: [x] for node, x in zip(function.arguments, arrays, strict=True)}
    for node in function.nodes:
        if node.op != "_Arg":
            values[node.name], updates = evaluator.evaluate(node, [values[ref.node][ref.slot] for ref in node.inputs])
            assert [x.dtype for x in values[node.name]] == [dtype.numpy for dtype in node.dtypes], node.op
            values.update({node.inputs[position].node: [value] for position, value in updates.items()})
    return values


@pytest.mark.parametrize(("family", "python_function", "arrays"), CASES)
def test_op_agrees_with_tensorflow(family, python_function, arrays):
    _, graph, function = trace(python_function, *arrays)
    expected = [np.asarray(x.numpy()) for x in tf.nest.flatten(python_function(*map(tf.constant, arrays)))]

    lowered = lower_function(graph, function, [Argument(ArrayType.of(x)) for x in arrays])
    verify(lowered.module)
    assert_same(run(lowered, *arrays), expected)

    if all(node.op == "_Arg" or can_evaluate(node.op) for node in function.nodes):
        values = on_host(function, arrays)
        assert_same([values[ref.node][0] for ref in function.results], expected)

    for hidden in (0, 1):  # With every size known, then with the first of each input hidden.
        shapes = [Shape((-1,) * min(hidden, x.ndim) + x.shape[hidden:]) for x in arrays]
        given = {node.name: [Known(shape)] for node, shape in zip(function.arguments, shapes, strict=True)}
        known = infer_body(graph, function, given)
        for ref, want in zip(function.results, expected, strict=True):
            inferred = known[ref.node][0].shape
            assert inferred.admits(want.shape)
            assert inferred.is_known or hidden or family in op_cases.BEYOND_INFERENCE


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs the jax extra")
@pytest.mark.parametrize("family", op_cases.FAMILIES)
def test_xla_accepts_the_hlo_and_agrees(family):
    # XLA multiplies by the reciprocal of a broadcast divisor, which moves a whole quotient across the rounding step.
    cases = [case for case in family() if case[0] not in ("FloorDiv-float32", "TruncateDiv-float32")]
    for _, python_function, *arrays in cases[:: -(-len(cases) // XLA_CASES_PER_FAMILY)]:
        _, graph, function = trace(python_function, *arrays)
        lowered = lower_function(graph, function, [Argument(ArrayType.of(x)) for x in arrays])
        assert_same(xla.compile_computation(lowered.module.entry)(arrays), run(lowered, *arrays))


@pytest.mark.parametrize("update", [pytest.param(case[1], id=case[0]) for case in op_cases.variable_updates()])
def test_variable_op_agrees_with_tensorflow(update):
    variables = [tf.Variable(np.abs(op_cases.floats(4, 3, 4)[..., i])) for i in range(4)]
    concrete, graph, function = trace(lambda: [x for x in [update(*variables)] if isinstance(x, tf.Tensor)])
    used = [next(v for v in variables if v.handle is handle) for handle in concrete.captured_inputs]
    before = [variable.numpy() for variable in used]
    expected = [np.asarray(x) for x in (*concrete(), *used)]

    lowered = lower_function(graph, function, [Argument(ArrayType.of(x), is_resource=True) for x in before])
    results = run(lowered, *before)
    after = dict(enumerate(before)) | dict(zip(lowered.updates, results[len(function.results) :], strict=True))
    assert_same([*results[: len(function.results)], *after.values()], expected)

    values = on_host(function, before)
    names = [*(ref.node for ref in function.results), *(node.name for node in function.arguments)]
    assert_same([values[name][0] for name in names], expected)


def test_generator_draws_and_advances_as_in_tensorflow():
    generator = tf.random.Generator.from_state([-300, 5, 9], alg="philox")  # The low word is about to carry.
    concrete, graph, function = trace(lambda: generator.normal([5]))
    state = generator.state.numpy()
    lowered = lower_function(graph, function, [Argument(ArrayType.of(state), is_resource=True)])
    assert function.arguments[0].dtypes == (DType.RESOURCE,)
    assert_same(run(lowered, state), [concrete().numpy(), generator.state.numpy()])
