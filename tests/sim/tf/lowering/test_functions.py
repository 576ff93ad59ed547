"""Variables, control flow, compile-time constants and errors."""

import numpy as np
import pytest

from support.lowering import BOOL, F32, I32, RESOURCE, Sketch, instructions, run
from tpusim.channels.faults import CompileError
from tpusim.devices.hlo.loops import trip_count
from tpusim.devices.hlo.types import ArrayType
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import FunctionRef, Shape
from tpusim.tf.lowering.function import Argument, constant_arguments

X = np.arange(6, dtype=np.float32)
PAIR = np.array([2, 3], np.int32)


def below(limit):
    return lambda f, i, *_: [f("Less", i, limit)]


def read(f, variable):
    return f("ReadVariableOp", variable, dtype=F32)


def messages(f, results, *arguments, **options):
    with pytest.raises(CompileError) as caught:
        f.lower(results, *arguments, **options)
    return [finding.message for finding in caught.value.findings]


def test_only_written_variables_are_updates_and_each_is_aliased():
    f = Sketch(RESOURCE, RESOURCE)

    def body(f, i, source, total):
        f("AssignAddVariableOp", total, read(f, source))
        return f("AddV2", i, 1), source, total

    _, source, total = f.loop(below(3), body, 0, *f.arguments)
    lowered = f.lower([source, read(f, total)], X, X + 1)
    assert (lowered.updates, lowered.resource_results, lowered.module.aliases) == ((1,), {0: 0}, ((1, 1),))
    np.testing.assert_array_equal(run(lowered, X, X + 1), [4 * X + 1] * 2)


@pytest.mark.parametrize("taken", [True, False])
def test_a_write_in_one_branch_happens_only_there(taken):
    f = Sketch(BOOL, RESOURCE, RESOURCE)
    predicate, written, untouched = f.arguments

    def then(f, written, untouched):
        f.call(lambda f, v, w: f("AssignSubVariableOp", v, read(f, w)), written, untouched)
        return [written]

    handle = f.branch(predicate, then, lambda f, written, untouched: [written], written, untouched)
    lowered = f.lower([read(f, handle)], taken, X, X)
    assert lowered.updates == (1,)
    np.testing.assert_array_equal(run(lowered, taken, X, X * 3), [X - 3 * X * taken] * 2)


def test_an_uninitialised_variable_can_be_assigned_but_not_read():
    f, nothing = Sketch(RESOURCE), Argument(None, is_resource=True)
    f("AssignVariableOp", f.arguments[0], X)
    lowered = f.lower([], nothing)
    assert (lowered.parameters, lowered.updates, lowered.module.aliases) == ((), (0,), ())
    g = Sketch(RESOURCE)
    assert "'arg0' is uninitialised" in messages(g, [read(g, g.arguments[0])], nothing)[0]


def test_a_constant_reaches_into_calls_branches_and_loops():
    f = Sketch(F32, I32, BOOL)
    x, shape, predicate = f.arguments

    def reshaped_sum(f, x, shape):
        return [f("Sum", f("Reshape", x, shape), 0)]

    def body(f, i, total, x, shape, predicate):
        row = f.branch(predicate, lambda f, *xs: [f.call(reshaped_sum, *xs)], reshaped_sum, x, shape)
        return f("AddV2", i, 1), f("AddV2", total, row), x, f("Identity", shape), predicate

    total = f.loop(below(2), body, 0, X[:3], x, f("Mul", shape, 1), predicate)[1]
    assert constant_arguments(f.graph, f.finish(total)) == {1}
    lowered = f.lower([total], X, Argument(ArrayType.of(PAIR), value=PAIR), True)
    assert lowered.parameters == (0, 2)
    np.testing.assert_array_equal(run(lowered, X, PAIR, True)[0], X[:3] + 2 * X.reshape(2, 3).sum(0))


def test_the_shape_of_a_value_is_constant_though_the_value_is_not():
    f = Sketch(F32)
    ones = f("Fill", f("Shape", f("Exp", f.arguments[0])), 1.0)
    assert constant_arguments(f.graph, f.finish(ones)) == set()
    lowered = f.lower([ones], X)
    assert not instructions(lowered.module, "exponential")
    np.testing.assert_array_equal(run(lowered, X)[0], np.ones(6))


def test_a_run_time_shape_shows_its_chain():
    f = Sketch(F32)
    size = f("Cast", f("Max", f.arguments[0], 0), DstT=I32)
    (message,) = messages(f, [f("Neg", f("Reshape", f.arguments[0], f("Pack", size)))], X)
    assert message.startswith("Reshape 'Reshape_5' (model.py:Reshape_5): input 1 must be a compile-time constant")
    places = [message.index(link) for link in ("Pack_4", "Cast_3", "Max_2", "'arg0'", "input of the program")]
    assert places == sorted(places)


def test_a_huge_constant_is_never_computed():
    f = Sketch()
    huge = f("Fill", np.array([1 << 20, 1 << 20], np.int32), 1)
    state = f.loop(below(2), lambda f, i, x: [f("AddV2", i, 1), f("Neg", x)], 0, huge)[1]
    assert f.lower([state]).module.entry.result_type.elements[0].size == 1 << 40
    (message,) = messages(f, [f("Fill", f("Max", huge, np.array([0, 1], np.int32)), 1)])
    assert "the limit is" in message


def test_the_trip_count_is_visible_when_the_bound_is_computed():
    f = Sketch(F32)
    bound = f("FloorDiv", f("Size", f.arguments[0]), 2)
    state = f.loop(lambda f, i, n: [f("Less", i, f("FloorMod", n, 9))], lambda f, i, n: [f("AddV2", i, 1), n], 0, bound)
    entry = f.lower(state, X).module.entry
    assert [trip_count(entry, each) for each in entry.instructions if each.opcode == "while"] == [3]


def test_every_error_is_reported_once_and_none_follows_from_another(monkeypatch):
    monkeypatch.setattr("tpusim.tf.extra.is_available", lambda: False)
    f = Sketch(F32, BOOL)
    x, predicate = f.arguments
    mismatch = f("Tanh", f("AddV2", x, X[:4]))
    text = f("AsString", x)
    growing = f.loop(below(2), lambda f, i, x: [f("AddV2", i, 1), f("ConcatV2", x, x, 0)], 0, x)[1]
    uneven = f.branch(predicate, lambda f, x: [x], lambda f, x: [f("Sum", x, 0)], x)
    no_kernel, not_built_in = f("MatrixLogarithm", f("Cast", x, DstT=DType.COMPLEX64)), f("Cholesky", x)
    inside = f.loop(below(2), lambda f, i, x: [f("Reshape", i, 5), f("Neg", x)], 0, mismatch)[1]
    found = messages(f, [f("AddN", growing, uneven, inside), text, no_kernel, not_built_in], X, True)
    expected = [
        "[6] and [4] do not broadcast",
        "works on strings",
        "loop variable 1 enters as float32[6] and leaves as float32[12]",
        "branches disagree about result 0 (float32[6] and float32[])",
        "MatrixLogarithm has no TPU kernel",
        "a TPU supports Cholesky, but tpusim has no built-in lowering.\n  fix: install the `tensorflow` extra",
        "cannot reshape int32[]",
    ]
    assert len(found) == len(expected)
    for message, part in zip(found, expected, strict=True):
        assert part in message
        assert "(model.py:" in message


def test_an_assert_is_dropped_with_its_message():
    f = Sketch(F32)
    f("Assert", False, b"too big", f("AsString", f.arguments[0]))
    np.testing.assert_array_equal(run(f.lower(f.arguments, X), X)[0], X)


def test_recursion_is_refused():
    f = Sketch(F32)
    result = f.call(lambda f, x: [f("PartitionedCall", x, f=FunctionRef(f.name), Tout=(F32,))], f.arguments[0])
    assert "fix: write recursion as a loop" in messages(f, [result], X)[0]


def test_a_list_learns_its_shape_from_the_loop_that_fills_it():
    f = Sketch(F32)
    items = f("TensorListReserve", -1, 3, element_dtype=F32)

    def body(f, i, items, x):
        return f("AddV2", i, 1), f("TensorListSetItem", items, i, f("Mul", x, f("Cast", i, DstT=F32))), x

    stacked = f("TensorListStack", f.loop(below(3), body, 0, items, f.arguments[0])[1], -1, element_dtype=F32)
    np.testing.assert_array_equal(run(f.lower([stacked], X), X)[0], np.outer(range(3), X))
    assert "maximum_iterations" in messages(f, [f("EmptyTensorList", -1, -1, element_dtype=F32)], X)[0]


def test_a_stated_shape_is_enforced():
    f = Sketch(F32)
    assert "expected shape [?,2]" in messages(f, [f("EnsureShape", f.arguments[0], shape=Shape((-1, 2)))], X)[0]
