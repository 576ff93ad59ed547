"""The NumPy executor against values worked out from XLA's semantics, with no framework installed."""

import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.instructions import Listing, array, binary, matrix_product, run, single, window
from tpusim.channels.faults import CompileError
from tpusim.devices.executors.numpy import compile_computation
from tpusim.devices.hlo.types import ArrayType, TupleType

pytestmark = pytest.mark.filterwarnings("error")
ROWS = {
    "offset_dims": (1,),
    "collapsed_slice_dims": (0,),
    "start_index_map": (0,),
    "index_vector_dim": 1,
    "operand_batching_dims": (),
    "start_indices_batching_dims": (),
}
ELEMENTS = {
    "update_window_dims": (),
    "inserted_window_dims": (0,),
    "scatter_dims_to_operand_dims": (0,),
    "index_vector_dim": 1,
    "input_batching_dims": (),
    "scatter_indices_batching_dims": (),
}


@pytest.mark.parametrize(
    ("opcode", "dtype", "operands", "expected"),
    [
        ("divide", "int8", ([-7, 7, -128, 5], [2, -2, -1, 0]), [-3, -3, -128, -1]),
        ("divide", "uint8", ([7], [0]), [255]),
        ("remainder", "int8", ([-7, -128, 5], [2, -1, 0]), [-1, 0, 5]),
        ("power", "int32", ([2, 2, -1, 1], [3, -1, -3, -2]), [8, 0, -1, 1]),
        ("shift-left", "int8", ([1, 1, 1], [7, 8, -1]), [-128, 0, 0]),
        ("shift-right-logical", "int8", ([-1, -1], [1, 8]), [127, 0]),
        ("shift-right-arithmetic", "uint8", ([128, 128, 64], [1, 9, 9]), [192, 255, 0]),
        ("shift-right-logical", ml_dtypes.int4, ([-1], [1]), [7]),
        ("add", ml_dtypes.int4, ([7], [1]), [-8]),
        ("add", ml_dtypes.bfloat16, ([256], [1]), [256]),
        ("count-leading-zeros", "int16", ([0, 1, -1],), [16, 15, 0]),
        ("popcnt", "int8", ([-1, 5],), [8, 2]),
        ("mulhi", "int64", ([-(2**62), 2**62], [8, 12]), [-2, 3]),
        ("round-nearest-afz", "float32", ([0.5, -2.5, 0.49999997, np.inf],), [1, -3, 0, np.inf]),
        ("maximum", "float32", ([np.nan, 1], [1, 2]), [np.nan, 2]),
        ("logistic", "float32", ([-1000, 0, 1000],), [0, 0.5, 1]),
    ],
)
def test_elementwise_edges(opcode, dtype, operands, expected):
    result = run(opcode, array(dtype, len(expected)), *(np.array(each, dtype) for each in operands))
    assert result.dtype == dtype
    assert_array_equal(result.astype(np.float64), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-7), ("float64", 1e-15)])
def test_erf_is_as_accurate_as_its_type(dtype, tolerance):
    x = np.append(np.linspace(-7, 7, 5001), [1e-20, np.inf, np.nan]).astype(dtype)
    assert_allclose(run("erf", ArrayType.of(x), x), [math.erf(each) for each in x], rtol=tolerance)


def test_convert_saturates():
    x = np.array([np.nan, np.inf, -np.inf, -1.9, 2**31], np.float32)
    assert run("convert", array("int32", 5), x).tolist() == [0, 2**31 - 1, -(2**31), -1, 2**31 - 1]


def test_bitcast_packs_narrow_elements():
    assert run("bitcast-convert", array("uint8"), np.array([1, -1], ml_dtypes.int4)) == 0xF1


def test_stochastic_convert_rounds_away_for_small_draws():
    x, draws = np.float32([1.25, 1.25, -1.25]), np.uint32([2**30 - 1, 2**30, 0])
    assert run("stochastic-convert", array("int8", 3), x, draws).tolist() == [2, 1, -2]


def test_strings_can_be_moved_and_compared():
    words = np.array([[b"a", b"bb"], [b"c", b"dd"]], object)
    rows = run(
        "gather", array(object, 1, 2), words, np.int32([9]), gather_dimension_numbers=ROWS, gather_slice_sizes=(1, 2)
    )
    assert rows.tolist() == [[b"c", b"dd"]]
    word = run("reshape", array(object), words[:1, :1])
    spread = run("broadcast", array(object, 2, 2), word, dimensions=())
    assert run("compare", array(bool, 2, 2), words, spread, comparison_direction="EQ").tolist() == [[1, 0], [0, 0]]


def test_scatter_applies_duplicates_in_order_and_drops_what_is_outside():
    digits = Listing(array("int32"), array("int32"))
    digits("add", array("int32"), digits("multiply", array("int32"), 0, digits.constant(np.int32(10))), 1)
    operands = np.int32([0, 0]), np.int32([1, -1, 1, 0, 2, 1]), np.int32([1, 2, 3, 4, 5, 6])
    for combiner, expected in ((digits.done(), [4, 136]), (binary("add", "int32"), [4, 10])):
        result = run("scatter", array("int32", 2), *operands, called=[combiner], scatter_dimension_numbers=ELEMENTS)
        assert result.tolist() == expected
    assert operands[0].tolist() == [0, 0]


@pytest.mark.parametrize("size", [1, 3, 5, 12, 23])
def test_windows_match_a_loop(size):
    x = np.random.default_rng(size).integers(100, size=60, dtype=np.int32)
    padded = np.pad(x, (2, 1))
    expected = [7 + padded[start : start + 2 * size : 2].sum() for start in range(0, 63 - 2 * (size - 1), 3)]
    attrs = {"called": [binary("add", "int32")], "window": window(size, 3, 2, 1, 2)}
    assert run("reduce-window", array("int32", len(expected)), x, np.int32(7), **attrs).tolist() == expected


@pytest.mark.parametrize("length", [1, 2, 7, 64, 100])
def test_a_comparator_with_no_key_sorts_stably(length):
    comparator = Listing(*[array("int32")] * 4)
    difference = comparator("subtract", array("int32"), 0, 1)
    comparator("compare", array(bool), difference, comparator.constant(np.int32(0)), comparison_direction="LT")
    keys = np.random.default_rng(length).integers(9, size=(length, 3), dtype=np.int32)
    places = np.indices(keys.shape, np.int32)[0]
    type_ = TupleType((ArrayType.of(keys),) * 2)
    _, order = run("sort", type_, keys, places, called=[comparator.done()], dimensions=(0,))
    assert_array_equal(order, np.argsort(keys, 0, kind="stable"))


def test_select_and_scatter_picks_the_first_of_equals_and_never_the_padding():
    scalar = array("int32")
    called = [single("compare", array(bool), scalar, scalar, comparison_direction="GE"), binary("add", "int32")]
    operands = np.int32([[-5, -1], [-1, -5]]), np.int32([[1, 10], [100, 1000]]), np.int32(0)
    attrs = {"called": called, "window": {"dimensions": window(2, low=1)["dimensions"] * 2}}
    assert run("select-and-scatter", array("int32", 2, 2), *operands, **attrs).tolist() == [[1, 1010], [100, 0]]


def test_a_reducer_may_branch():
    pair = TupleType((array("int32"),) * 2)
    branches = [single("get-tuple-element", array("int32"), pair, tuple_index=index) for index in (0, 1)]
    larger = Listing(*pair.elements)
    both, is_greater = larger.tuple(0, 1), larger("compare", array(bool), 0, 1, comparison_direction="GT")
    larger("conditional", array("int32"), is_greater, both, both, called=branches)
    x = np.int32([[1, 9, 3], [4, 2, 8]])
    assert run("reduce", array("int32", 2), x, np.int32(0), called=[larger.done()], dimensions=(1,)).tolist() == [9, 8]


@pytest.mark.parametrize(
    ("algorithm", "state", "expected"),
    [  # The known answers of the Random123 library for a zero key and counter.
        ("RNG_THREE_FRY", 2, [0x6B200159, 0x99BA4EFE]),
        ("RNG_PHILOX", 3, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ],
)
def test_random_bits(algorithm, state, expected):
    type_ = TupleType((array("uint64", state), array("uint32", len(expected))))
    after, bits = run("rng-bit-generator", type_, np.zeros(state, np.uint64), rng_algorithm=algorithm)
    assert (after[1], bits.tolist()) == (1, expected)


def test_only_the_bad_matrix_of_a_batch_fails_to_factor():
    a = np.float32([[[4, 0], [2, 5]], [[-1, 0], [0, 1]]])
    good, bad = run("cholesky", ArrayType.of(a), a, cholesky_options={"lower": True})
    assert good.tolist() == [[2, 0], [1, 2]]
    assert np.isnan(bad).all()


@pytest.mark.parametrize("seed", range(30))
def test_reusing_buffers_never_changes_a_result(seed):
    """Views and in-place steps are mixed at random, and compared with fresh arrays throughout."""
    random, type_ = np.random.default_rng(seed), array("int32", 20, 20)
    values = list(random.integers(9, size=(2, 20, 20), dtype=np.int32))
    listing = Listing(type_, type_)
    for _ in range(25):
        a, b = (int(random.integers(max(0, len(values) - 4), len(values))) for _ in range(2))
        opcode, operands, attrs, value = [
            ("add", (a, b), {}, values[a] + values[b]),
            ("maximum", (a, b), {}, np.maximum(values[a], values[b])),
            ("negate", (a,), {}, -values[a]),
            ("transpose", (a,), {"dimensions": (1, 0)}, values[a].T),
            ("reverse", (a,), {"dimensions": (0,)}, values[a][::-1]),
            ("broadcast", (a,), {"dimensions": (1, 0)}, values[a].T),
        ][random.integers(6)]
        listing(opcode, type_, *operands, **attrs)
        values.append(value)
    kept = [len(values) - 1, *random.integers(len(values), size=2).tolist()]
    listing.tuple(*kept)
    for argument in values[:2]:
        argument.flags.writeable = False
    assert_array_equal(compile_computation(listing.done())(values[:2]), [values[each] for each in kept])


def test_a_loop_updates_its_array_without_touching_the_argument_or_older_values():
    count, vector = array("int32"), array("int32", 300)
    state = TupleType((count, vector, vector))
    body = Listing(state)
    index, current = body.element(0, 0), body.element(0, 1)
    updated = body("dynamic-update-slice", vector, current, body.constant(np.int32([1])), index)
    body.tuple(body("add", count, index, body.constant(np.int32(1))), updated, current)
    condition = Listing(state)
    limit = condition.constant(np.int32(3))
    condition("compare", array(bool), condition.element(0, 0), limit, comparison_direction="LT")
    zeros = np.zeros(300, np.int32)
    _, last, previous = run("while", state, (np.int32(0), zeros, zeros), called=[body.done(), condition.done()])
    assert (last.sum(), previous.sum(), zeros.sum()) == (3, 2, 0)


def test_a_long_chain_needs_one_temporary():
    x = np.ones(2**18, np.float32)
    listing = Listing(ArrayType.of(x))
    for position in range(20):
        listing("tanh", ArrayType.of(x), position)
    function = compile_computation(listing.done())
    tracemalloc.start()
    function([x])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * x.nbytes


def test_bits_do_not_depend_on_strides_alignment_or_sharing():
    x = np.random.default_rng(0).normal(size=(301, 301)).astype(np.float32)
    type_ = ArrayType.of(x)
    listing = Listing(type_, type_)
    turned = listing("transpose", type_, 1, dimensions=(1, 0))
    product = listing("call", type_, 0, turned, called=[matrix_product(type_, type_)])
    zero, add = listing.constant(np.float32(0)), binary("add", "float32")
    listing.tuple(product, listing("reduce", array("float32", 301), 0, zero, called=[add], dimensions=(1,)))
    function = compile_computation(listing.done())
    shifted = [np.frombuffer(bytes(skip) + x.tobytes(), np.float32, offset=skip).reshape(x.shape) for skip in (1, 4)]
    assert len({b"".join(map(bytes, function([each, x]))) for each in (x, np.asfortranarray(x), *shifted)}) == 1


def test_watch_reports_where_trouble_starts():
    table = array("float32", 2, 2)
    listing = Listing(table, array("int32", 2))
    rows = listing("gather", table, 0, 1, gather_dimension_numbers=ROWS, gather_slice_sizes=(1, 2))
    listing("negate", table, listing("log", table, rows))
    seen = []
    function = compile_computation(listing.done(), lambda kind, at, detail: seen.append((kind, at.opcode, detail)))
    function([np.float32([[1, 2], [3, 4]]), np.int32([0, 1])])
    assert seen == []
    function([np.float32([[1, 2], [3, 0]]), np.int32([0, 5])])
    assert seen == [
        ("out_of_range", "gather", "index 5 is outside 0..1 on axis 0 of float32[2,2], so it is clamped"),
        ("non_finite", "log", "-inf at [1, 1] from finite operands"),
    ]


def test_communication_is_refused():
    with pytest.raises(CompileError, match="replica-id"):
        run("replica-id", array("uint32"))


@pytest.mark.parametrize("dtype", [bool, "int8", "float16", "float32", "complex64", "complex128"])
def test_a_large_select_keeps_every_bit(dtype):
    random = np.random.default_rng(0)
    mask = random.random((80, 80)) < 0.5
    with np.errstate(invalid="ignore"):
        x, y = random.choice([0.0, -0.0, 3.0, np.nan, -np.inf], (2, 80, 80)).astype(dtype)
    found = run("select", array(dtype, 80, 80), mask, x.T, y)
    assert found.tobytes() == np.where(mask, x.T, y).tobytes()
