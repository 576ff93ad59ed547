"""Single ops on the host, and shape inference, against NumPy."""

import numpy as np
import pytest

from support.lowering import F32, I32, Sketch, node_for, run
from tpusim.channels.faults import CompileError, RuntimeFault
from tpusim.devices.hlo.types import ArrayType
from tpusim.tf.graph.ir import Graph, Shape
from tpusim.tf.lowering import host
from tpusim.tf.lowering.function import Argument
from tpusim.tf.lowering.host import Evaluator
from tpusim.tf.lowering.shapes import Known, infer_node

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
IMAGE = X.reshape(1, 3, 4, 1)
WORDS = np.array([b"a", b"bc", b""], object)


def i32(*values):
    return np.array(values[0] if len(values) == 1 else values, np.int32)


def evaluate(op, *inputs, evaluator=None, **attrs):
    return (evaluator or Evaluator()).evaluate(node_for(op, *inputs, **attrs), inputs)[0][0]


NUMPY_CASES = [
    ("FloorDiv", [i32(-7, 7, -7), i32(2, -2, -2)], {}, i32(-4, -4, 3)),
    ("FloorMod", [X, X[0]], {}, X % X[0]),
    ("Asinh", [X], {}, np.arcsinh(X)),
    ("Softplus", [X], {}, np.logaddexp(X, np.float32(0))),
    ("Softmax", [X], {}, np.exp(X) / np.exp(X).sum(1, keepdims=True)),
    ("Mean", [X, i32(-1)], {"keep_dims": True}, X.mean(1, keepdims=True)),
    ("ArgMin", [X, i32(0)], {}, X.argmin(0)),
    ("Cumsum", [X, i32(1)], {"reverse": True}, X[:, ::-1].cumsum(1)[:, ::-1]),
    ("TopKV2", [X, i32(2)], {}, np.sort(X)[:, :1:-1]),
    ("Tile", [X, i32(2, 3)], {}, np.tile(X, (2, 3))),
    ("MirrorPad", [X, i32([[1, 2], [3, 0]])], {"mode": "REFLECT"}, np.pad(X, [[1, 2], [3, 0]], "reflect")),
    ("Roll", [X, i32(-1), i32(1)], {}, np.roll(X, -1, 1)),
    ("StridedSlice", [X, i32(-1, 3), i32(0, 0), i32(1, -2)], {"shrink_axis_mask": 1}, X[-1, 3:0:-2]),
    ("GatherV2", [X, i32([[3], [0], [1]]), i32(1)], {"batch_dims": 1}, X[[[0], [1], [2]], [[3], [0], [1]]]),
    ("UnsortedSegmentSum", [X, i32(1, 0, 1), i32(2)], {}, np.stack([X[1], X[0] + X[2]])),
    ("OneHot", [i32(2, 0), i32(3), i32(1), i32(0)], {}, np.eye(3, dtype=np.int32)[[2, 0]]),
    ("MatMul", [X, X], {"transpose_a": True}, X.T @ X),
    ("Einsum", [X, X], {"equation": "ij,kj->ki"}, X @ X.T),
    ("MatrixBandPart", [X, i32(-1), i32(1)], {}, np.tril(X, 1)),
    ("Conv2D", [IMAGE, X[..., None, None]], {"strides": (1,) * 4, "padding": "VALID"}, (IMAGE**2).sum(keepdims=True)),
    ("MaxPool", [IMAGE], {"ksize": (1, 3, 1, 1), "strides": (1,) * 4, "padding": "VALID"}, IMAGE.max(1, keepdims=True)),
]


@pytest.mark.parametrize(("op", "inputs", "attrs", "expected"), NUMPY_CASES, ids=[case[0] for case in NUMPY_CASES])
def test_host_and_core_agree_with_numpy(op, inputs, attrs, expected):
    f = Sketch()
    output = f(op, *inputs, **attrs)
    on_core = run(f.lower(output if isinstance(output, list) else [output]))[0]
    for actual in (evaluate(op, *inputs, **attrs), on_core):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)


def test_strings_can_be_moved_and_compared():
    assert evaluate("GatherV2", WORDS, i32(1, 0), i32(0)).tolist() == [b"bc", b"a"]
    assert evaluate("Pad", WORDS, i32([[1, 0]])).tolist() == [b"", b"a", b"bc", b""]
    assert evaluate("Pack", WORDS, WORDS[::-1], axis=1).tolist() == [[b"a", b""], [b"bc", b"bc"], [b"", b"a"]]
    assert evaluate("Equal", WORDS, WORDS[1:2]).tolist() == [False, True, False]
    assert evaluate("StridedSlice", WORDS, i32([1]), i32([2]), i32([1]), shrink_axis_mask=1).item() == b"bc"
    assert evaluate("Const", value=WORDS, dtype=node_for("Identity", WORDS).dtypes[0]).tolist() == WORDS.tolist()


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("GatherV2", [X, i32(0, 3), i32(0)], {}, "index 3 is out of range for size 3"),
        ("FloorDiv", [i32(1, 2), i32(1, 0)], {}, "integer division by zero"),
        ("CheckNumerics", [np.float32([1, np.inf])], {"message": "loss"}, "holds inf: loss"),
        ("EnsureShape", [X], {"shape": Shape((3, 5))}, r"expected shape \[3,5\]"),
        ("ReadVariableOp", [None], {"dtype": F32}, "'input0' is uninitialised"),
        ("AddV2", [X, X.T], {}, "do not broadcast"),
        ("StridedSlice", [X, i32([3]), i32([4]), i32([1])], {"shrink_axis_mask": 1}, "index 3 is out of range"),
    ],
)
def test_the_host_raises_where_tensorflow_does(op, inputs, attrs, message):
    with pytest.raises(RuntimeFault, match=rf"{op} 'it' \(model.py:it\) on the host: .*{message}"):
        evaluate(op, *inputs, **attrs)


def test_a_node_is_lowered_again_only_for_a_value_that_it_asked_for(monkeypatch):
    compiled, compile_computation = [], host.compile_computation
    monkeypatch.setattr(host, "compile_computation", lambda body: compiled.append(body) or compile_computation(body))
    evaluator, node = Evaluator(), node_for("Sum", X, i32(0))
    for scale, axis in ((1, 0), (2, 0), (3, 1), (4, 0), (5, 1)):
        np.testing.assert_allclose(evaluator.evaluate(node, [X * scale, i32(axis)])[0][0], (X * scale).sum(axis), 1e-5)
    assert len(compiled) == 2


def test_updates_are_returned_by_input_position():
    outputs, updates = Evaluator().evaluate(node_for("AssignVariableOp", None, X), [None, X])
    assert (outputs, list(updates)) == ([], [0])
    np.testing.assert_array_equal(updates[0], X)


@pytest.mark.parametrize(
    ("op", "mean", "deviation", "bound"),
    [("RandomUniform", 0.5, 12**-0.5, 1), ("RandomStandardNormal", 0, 1, 6), ("TruncatedNormal", 0, 0.8796, 2)],
)
def test_random_ops_follow_their_distribution_and_the_seed(op, mean, deviation, bound):
    node, evaluator = node_for(op, i32([20000]), dtype=F32), Evaluator(1)
    first, second, again, other = (
        each.evaluate(node, [i32([20000])])[0][0] for each in (evaluator, evaluator, Evaluator(1), Evaluator(2))
    )
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.02)
    assert abs(first).max() <= bound
    assert [np.array_equal(first, each) for each in (second, again, other)] == [False, True, False]


def test_discrete_random_ops():
    assert set(evaluate("RandomUniformInt", i32([300]), i32(-2), i32(3))) == {-2, -1, 0, 1, 2}
    shuffled = evaluate("RandomShuffle", i32(range(50))).tolist()
    assert shuffled != sorted(shuffled) == list(range(50))
    samples = evaluate("Multinomial", np.log(np.float32([[0.1, 0.6, 0.3]])), i32(10000))
    assert np.bincount(samples[0]) / 10000 == pytest.approx([0.1, 0.6, 0.3], abs=0.02)


def test_a_core_draws_with_the_rng_opcode():
    f = Sketch(I32)
    shape = Argument(ArrayType.of(i32([3])), value=i32([3]))
    assert "rng" in f.lower([f("RandomUniform", *f.arguments, dtype=F32)], shape).module.entry.opcodes


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "expected"),
    [
        ("AddV2", [(-1, 1, -1), (5, 3)], {}, (-1, 5, 3)),
        ("AddV2", [None, (3,)], {}, None),
        ("AddV2", [None, (3,)], {"_output_shapes": (Shape((2, 3)),)}, (2, 3)),
        ("MatMul", [(-1, 3), (3, 7)], {}, (-1, 7)),
        ("Sum", [(-1, 3), i32(0)], {}, (3,)),
        ("ConcatV2", [(-1, 3), (2, 3), i32(0)], {}, (-1, 3)),
        ("StridedSlice", [(-1, 3), i32([0]), i32([5]), i32([1])], {}, (-1, 3)),
        ("Reshape", [None, i32(2, 3)], {}, (2, 3)),
        ("Shape", [(-1, 3)], {}, (2,)),
        ("AsString", [(2, -1)], {}, (2, -1)),
        ("AddV2", [(2,), (3,)], {}, None),
    ],
)
def test_partial_shapes(op, inputs, attrs, expected):
    node = node_for(op, *(x if isinstance(x, np.ndarray) else X for x in inputs), **attrs)
    known = [Known(Shape(x.shape), x) if isinstance(x, np.ndarray) else Known(Shape(x)) for x in inputs]
    (output,) = infer_node(Graph(()), node, known)
    assert (output.shape, output.value) == (Shape(expected), None)


def test_inference_gives_constant_values_and_raises_only_when_strict():
    assert infer_node(Graph(()), node_for("Shape", X), [Known(Shape((3, 4)))])[0].value.tolist() == [3, 4]
    with pytest.raises(CompileError, match="do not broadcast"):
        infer_node(Graph(()), node_for("AddV2", X, X), [Known(Shape((2,))), Known(Shape((3,)))], strict=True)


def test_inference_widens_the_state_of_a_loop():
    f = Sketch(F32)
    state = f.loop(lambda f, *_: [True], lambda f, i, x: [f("AddV2", i, 1), f("ConcatV2", x, x, 0)], 0, *f.arguments)
    counter, grown = infer_node(f.graph, f.nodes[state[0].node], [Known(Shape(()), i32(0)), Known(Shape((3, 4)))])
    assert (counter, grown) == (Known(Shape(())), Known(Shape((-1, 4))))
