"""Results that TensorFlow gives, checked without it."""

import numpy as np
import pytest

from support.host_ops import host_node, run_host_op, text
from tpusim.channels.faults import RuntimeFault
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Shape
from tpusim.tf.kernels import find_kernel, infer_shapes
from tpusim.tf.kernels.printing import printed_text

GRID = np.arange(12, dtype=np.int32).reshape(3, 4)
IDS = np.array([2, 0, 2, 1], np.int32)
PAIRS = text([[b"a", b"b"], [b"c", b"d"]])


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "expected"),
    [
        ("AsString", [np.float32([0.5, -np.inf])], {}, [[b"0.500000", b"-inf"]]),
        ("AsString", [np.float32([1.5, np.nan])], {"precision": 1, "width": 5, "fill": "0"}, [[b"001.5", b"  nan"]]),
        ("AsString", [np.array(1234.5)], {"scientific": True, "precision": 2}, [b"1.23e+03"]),
        ("AsString", [np.array([True, False])], {}, [[b"true", b"false"]]),
        ("StringToNumber", [text([b" 1.5 ", b"-2e1"])], {}, [[1.5, -20]]),
        ("StringToNumber", [text(b"-12")], {"out_type": DType.INT64}, [-12]),
        ("StringFormat", [GRID], {"summarize": 1}, [b"[[0 ... 3]\n ...\n [8 ... 11]]"]),
        ("StringFormat", [np.float32([0.1, 1 / 3])], {"template": "x=%s"}, [b"x=[0.1 0.333333343]"]),
        ("Add", [text([b"a", b"b"]), text(b"!")], {}, [[b"a!", b"b!"]]),
        ("StringJoin", [text(b"n"), text([b"1", b"2"])], {"separator": "="}, [[b"n=1", b"n=2"]]),
        ("ReduceJoin", [PAIRS, np.int32([0, 1])], {}, [b"acbd"]),
        ("StringLength", [text("né".encode())], {"unit": "UTF8_CHAR"}, [2]),
        ("Substr", [text(b"hello"), np.array(-3), np.array(2)], {}, [b"ll"]),
        ("StringUpper", [text("né".encode())], {}, ["Né".encode()]),
        ("StringLower", [text("NÉ".encode())], {"encoding": "utf-8"}, ["né".encode()]),
        ("StringStrip", [text(b" a b\n")], {}, [b"a b"]),
        ("Where", [GRID % 7 == 0], {}, [[[0, 0], [1, 3]]]),
        ("UniqueWithCounts", [IDS], {}, [[2, 0, 1], [0, 1, 0, 2], [2, 1, 1]]),
        ("ListDiff", [IDS, IDS[:1]], {}, [[0, 1], [1, 3]]),
        ("DynamicPartition", [GRID[1], IDS], {"num_partitions": 3}, [[5], [7], [4, 6]]),
        ("Bincount", [IDS, np.array(4), GRID[1]], {}, [[5, 7, 10, 0]]),
        ("SegmentSum", [GRID[1], np.int32([0, 0, 2, 2])], {}, [[9, 0, 13]]),
    ],
)
def test_result_type_and_shape(op, inputs, attrs, expected):
    node = host_node(op, inputs, **attrs)
    results = run_host_op(op, *inputs, **attrs)
    assert [result.tolist() for result in results] == expected
    assert [result.dtype for result in results] == [dtype.numpy for dtype in node.dtypes]
    for shapes in ([Shape(array.shape) for array in inputs], [Shape()] * len(inputs)):
        assert all(shape.admits(got.shape) for shape, got in zip(infer_shapes(node, shapes), results, strict=True))


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("Assert", [np.array(False), text(b"big"), GRID], {}, r"assertion failed: \[big\] \[\[0 1 2\.\.\.\]\.\.\.\]"),
        ("StringToNumber", [text(b"1.5")], {"out_type": DType.INT32}, "'1.5' is not a number of type int32"),
        ("Substr", [text(b"ab"), np.array(3), np.array(1)], {}, "position 3 with length 1 is outside 'ab'"),
        ("DynamicPartition", [IDS, IDS], {"num_partitions": 2}, r"partition 2 is not in \[0, 2\)"),
        ("SegmentSum", [IDS, IDS], {}, "must be sorted"),
    ],
)
def test_a_failure_names_the_node_and_its_line(op, inputs, attrs, message):
    with pytest.raises(RuntimeFault, match=f"the_node.*model.py:7.*{message}"):
        run_host_op(op, *inputs, **attrs)


def test_a_true_assertion_gives_nothing():
    assert run_host_op("Assert", np.array(True), GRID) == []


def test_printed_text():
    assert printed_text(host_node("PrintV2", [text(b"hi")]), [text(b"hi")]) == "hi\n"
    assert printed_text(host_node("Print", [IDS, IDS], message="ids "), [IDS, IDS]) == "ids [2 0 2...]\n"


def test_shapes_keep_what_is_known():
    assert infer_shapes(host_node("Where", [GRID]), [Shape((3, 4))]) == [Shape((-1, 2))]
    assert infer_shapes(host_node("Add", [PAIRS, PAIRS]), [Shape((-1, 1)), Shape((5,))]) == [Shape((-1, 5))]
    assert infer_shapes(host_node("ReduceJoin", [PAIRS, IDS]), [Shape((2, 2)), Shape((2,))]) == [Shape(())]


def test_numeric_add_is_not_a_host_kernel():
    node = host_node("Add", [IDS, IDS])
    assert find_kernel("Add", node.dtypes) is None
    assert infer_shapes(node, [Shape((4,))] * 2) is None
