"""Every host kernel gives TensorFlow's result, or fails where TensorFlow fails."""

import inspect
import itertools

import ml_dtypes
import numpy as np
import pytest

from support.host_ops import host_node, run_host_op, text
from tpusim.channels.faults import RuntimeFault
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Shape
from tpusim.tf.kernels import infer_shapes
from tpusim.tf.kernels.printing import printed_text

tf = pytest.importorskip("tensorflow")

REALS = np.array([0, -0.0, 1, -2.5, 0.1, 1 / 3, 1e-7, 60000, 123.456, np.inf, -np.inf, np.nan, -np.nan])
WORDS = text([b"", b" Ab\tc\n", "Straße É".encode(), b"q\"u'o\\te\x01\x7f"])
SAMPLES = [
    *(REALS.astype(dtype) for dtype in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)),
    np.array([1e20, 3.4028235e38, 16777216, 1e-10], np.float32),
    *(np.array([0, 7, -100]).astype(dtype) for dtype in (np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64)),
    *(np.array([1 + 2j, -0.1j, 1 / 3], dtype) for dtype in (np.complex64, np.complex128)),
    np.array([True, False]),
    WORDS,
]


def int32(values):
    return np.array(values, np.int32)


def run_tensorflow(op, inputs, attrs):
    arguments = {"StringFormat": [inputs], "StringJoin": [inputs], "Assert": [inputs[0], inputs[1:]]}.get(op, inputs)
    function = getattr(tf.raw_ops, op)
    names = inspect.signature(function).parameters
    attrs = {name: tf.as_dtype(value.value) if isinstance(value, DType) else value for name, value in attrs.items()}
    tensors = tf.nest.map_structure(tf.constant, list(arguments))
    results = function(**dict(zip(names, tensors, strict=False)), **attrs)
    return [np.array(each.numpy(), each.dtype.as_numpy_dtype) for each in tf.nest.flatten(results)]


def check(op, *inputs, **attrs):
    try:
        expected = run_tensorflow(op, inputs, attrs)
    except tf.errors.OpError:
        with pytest.raises(RuntimeFault, match="the_node"):
            run_host_op(op, *inputs, **attrs)
        return
    results = run_host_op(op, *inputs, **attrs)
    shapes = infer_shapes(host_node(op, inputs, **attrs), [Shape(array.shape) for array in inputs])
    for got, want, shape in zip(results, expected, shapes, strict=True):
        np.testing.assert_array_equal(got, want, f"{op} {attrs} of {inputs}", strict=True)
        assert shape.admits(want.shape)


@pytest.mark.parametrize("values", SAMPLES, ids=lambda values: values.dtype.name)
def test_as_string(values):
    notations = [{}, {"scientific": True}, {"shortest": True}, {"scientific": True, "shortest": True}]
    fills = ["", " ", "+", "-", "0", "#", "x", "00"]
    for notation, precision, width, fill in itertools.product(notations, (-1, 0, 3), (-1, 0, 12), fills):
        check("AsString", values, precision=precision, width=width, fill=fill, **notation)


@pytest.mark.parametrize("dtype", [DType.FLOAT, DType.DOUBLE, DType.INT32, DType.INT64, DType.UINT32, DType.UINT64])
def test_string_to_number(dtype):
    words = "0|-0|12|-12|+12| 7 |\t7\n|007|1.5|.5|5.|.|1e3|1E-3|1e|1e60|1e999|-1e999|1e-60|inf|-Inf|infinity|nan|NaN||"
    words += " |x|1x|1 2|1_0|--1|+-1|- 1|0x10|-0x1F|0x1.8p1|0x|2147483647|2147483648|-2147483648|4294967296|1,5|1f|"
    words += f"9223372036854775808|18446744073709551616|0.1234567890123456789|{'0' * 40}1|0.{'3' * 60}"
    for word in words.split("|"):
        check("StringToNumber", text(word.encode()), out_type=dtype)
    check("StringToNumber", text([[b"1"], [b"2"]]), out_type=dtype)


SHAPED = [
    np.arange(np.prod(shape), dtype=np.int32).reshape(shape) for shape in [(), (0,), (2, 0), (7,), (3, 4), (5, 2, 7)]
]


@pytest.mark.parametrize("summarize", [-1, 0, 1, 3, 9])
def test_string_format(summarize):
    for values in [*SAMPLES, *SHAPED, text(b"a\nb")]:
        check("StringFormat", values, template="<{}>", placeholder="{}", summarize=summarize)
    check("StringFormat", *SHAPED[:2], template="%s and %s.", summarize=summarize)
    check("StringFormat", *SHAPED[:2], template="%s", summarize=summarize)


@pytest.mark.parametrize("summarize", [-1, 0, 1, 4, 16])
def test_assert_shows_its_data(summarize):
    for values in [*SAMPLES, *SHAPED]:
        inputs = (np.array(False), text(b"why"), values)
        with pytest.raises(tf.errors.InvalidArgumentError) as theirs:
            run_tensorflow("Assert", inputs, {"summarize": summarize})
        with pytest.raises(RuntimeFault) as ours:
            run_host_op("Assert", *inputs, summarize=summarize)
        assert f"{str(ours.value).partition('assertion failed: ')[2]} [Op:Assert]" in theirs.value.message


def test_prints(capfd):
    tf.raw_ops.PrintV2(input="é\n", end="!")
    tf.raw_ops.Print(input=0, data=[SHAPED[4], WORDS], message="note ", summarize=5)
    line, data = [text("é\n".encode())], [int32(0), SHAPED[4], WORDS]
    ours = printed_text(host_node("PrintV2", line, end="!"), line)
    ours += printed_text(host_node("Print", data, message="note ", summarize=5), data)
    assert capfd.readouterr().err == ours


def test_strings():
    grid = text([[[b"a", b"b"], [b"c", b"d"], [b"e", b""]]] * 2)
    for other in (text(b"-"), grid, text([b"x", b"y"]), WORDS):
        check("Add", grid, other)
        check("StringJoin", grid, other, grid, separator=", ")
    for axes, keep_dims in itertools.product([0, -1, [], [0, 1], [1, 0], [2, 0, 1], [0, -3], [3]], (False, True)):
        check("ReduceJoin", grid, int32(axes), keep_dims=keep_dims, separator="/")
    check("ReduceJoin", np.empty((2, 0), object), int32(1))
    check("StringStrip", text([*WORDS, b"\v\f a \r"]))
    for op, encoding in itertools.product(("StringLower", "StringUpper"), ("", "utf-8", "latin-1")):
        check(op, WORDS, encoding=encoding)


@pytest.mark.parametrize("unit", ["BYTE", "UTF8_CHAR"])
def test_lengths_and_substrings(unit):
    check("StringLength", WORDS, unit=unit)
    for word, start, count in itertools.product(WORDS[::2], range(-11, 12), (-1, 0, 2, 50)):
        check("Substr", text(word), int32(start), int32(count), unit=unit)
    check("Substr", WORDS[1:], int32([[0], [2]]), int32([[3], [1]]), unit=unit)
    check("Substr", WORDS[1:], int32([0, 1, 2]), int32(1), unit=unit)


@pytest.mark.parametrize("seed", range(8))
def test_data_dependent_shapes(seed):
    random = np.random.default_rng(seed)
    ids = random.integers(0, 5, seed * 2, np.int32)
    rows = random.integers(-3, 3, (len(ids), 3)).astype(np.float32)
    for values in (ids, rows, rows > 0, np.array(seed % 2 == 0), ids.astype(bytes).astype(object), np.tile(REALS, 2)):
        if values.dtype != object:
            check("Where", values)
        check("Unique", values)
        check("UniqueWithCounts", values, out_idx=DType.INT64)
        if values.dtype != bool:
            check("ListDiff", values, values[:2])
        for count in (3, 5):
            check("DynamicPartition", values, ids, num_partitions=count)
    check("DynamicPartition", rows, int32(1), num_partitions=2)
    for values, size in itertools.product((ids, ids - 1), (-1, 0, 3, 9)):
        check("Bincount", values, int32(size), rows[:, 0])
        check("Bincount", values, int32(size), int32([]))
    for segments in (np.sort(ids), np.sort(ids) - 1, ids, ids[1:]):
        check("SegmentSum", rows, segments)
