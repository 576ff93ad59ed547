"""A traced function gives what the same function gives on NumPy arrays."""

import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from support.paths import ROOT
from support.steps import run_traced
from tpusim.frontends.scenario.numpy_ops import IMPLEMENTATIONS

UFUNCS = [each for each in IMPLEMENTATIONS if isinstance(each, np.ufunc) and each is not np.matmul]
SHAPES = hnp.array_shapes(min_dims=1, max_dims=4, max_side=4)


def sample(shape, dtype=np.float32, seed=0):
    values = np.random.default_rng(seed).normal(size=shape) * 2
    return np.asarray(values > 0 if dtype is bool else values, dtype)


def check(function, *arrays):
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    got = run_traced(function, *arrays)
    pairs = zip(got, expected, strict=True) if isinstance(expected, list | tuple) else [(got, expected)]
    for ours, theirs in pairs:
        assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind)
        np.testing.assert_allclose(ours, theirs, rtol=2e-3 if theirs.dtype == np.float16 else 2e-5, atol=1e-5)


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_ufuncs(ufunc, dtype):
    left, right = sample((3, 4), dtype), sample(4, dtype, seed=1)
    if ufunc is np.reciprocal:
        left = left.astype(np.float32)  # NumPy rounds an integer's reciprocal to an integer.
    elif dtype is np.int32:
        right = abs(right) + 1
    elif not any(types.startswith("f") for types in ufunc.types):
        left, right = left > 0, right > 0
    check(ufunc, *(left, right)[: ufunc.nin])


@pytest.mark.parametrize("ufunc", [np.add, np.multiply, np.maximum, np.less, np.equal, np.bitwise_xor, np.logical_or])
def test_ufuncs_of_booleans(ufunc):
    check(ufunc, np.array([[False], [True]]), np.array([False, True]))


@given(st.data(), SHAPES, st.sampled_from([np.float32, np.int32, bool]), st.booleans())
def test_reductions(data, shape, dtype, keepdims):
    axis = data.draw(st.none() | st.integers(-len(shape), len(shape) - 1))
    axes = data.draw(st.just(axis) | hnp.valid_tuple_axes(len(shape)))

    def reduce(x):
        over_axes = (np.sum, np.mean, np.max, np.min, np.any, np.all, np.var, np.std)
        return [
            *(function(x, axis=axes, keepdims=keepdims) for function in over_axes),
            *(function(x, axis, keepdims=keepdims) for function in (np.argmax, np.argmin)),
            np.linalg.norm(x, axis=axis, keepdims=keepdims),
            x.clip(-1, 1).prod(axes),
            x.clip(-1, 1).cumprod(axis),
            x.cumsum(axis),
        ]

    check(reduce, sample(shape, dtype))


@given(st.data(), hnp.array_shapes(min_dims=0, min_side=0, max_side=5))
def test_basic_indexing(data, shape):
    indices = data.draw(st.lists(hnp.basic_indices(shape, allow_newaxis=True), min_size=4, max_size=4))
    check(lambda x: [x[index] for index in indices], sample(shape))


@given(st.data(), SHAPES)
def test_indexing_with_traced_arrays(data, shape):
    arrays = data.draw(hnp.integer_array_indices(shape, result_shape=hnp.array_shapes(min_dims=0, max_dims=2)))
    kinds = [data.draw(st.sampled_from(["traced", "constant", "slice", "int", "new"])) for _ in shape]

    def pick(x, *traced):
        index = []
        for kind, tensor, array in zip(kinds, traced, arrays, strict=True):
            index += {"traced": [tensor], "constant": [array], "slice": [slice(None, None, -2)], "int": [-1]}.get(
                kind, [None, tensor]
            )
        return x[tuple(index)]

    check(pick, sample(shape), *arrays)


@given(hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=3))
def test_matmul(shapes):
    check(np.matmul, *(sample(shape, seed=seed) for seed, shape in enumerate(shapes.input_shapes)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [x.reshape(-1, 2), x.reshape((4, 6)), x.flatten(), np.reshape(x, 24), x[:1].squeeze()],
        lambda x: [x.T, x.transpose(1, 0, 2), x.swapaxes(0, -1), np.moveaxis(x, 0, -1), np.expand_dims(x, (0, 2))],
        lambda x: [np.concatenate([x, x[:, :1], np.ones((2, 2, 4))], -2), np.concatenate([x, x], None)],
        lambda x: [np.stack([x, -x], -1), np.stack(list(x)), np.stack([x.sum(), 1.5])],
        lambda x: [*np.split(x, 2, -1), *np.split(x, [1, 1], axis=1), *np.array_split(x, 3, 2)],
        lambda x: [np.tile(x, 2), np.tile(x[0], (2, 1, 3)), np.broadcast_to(x[0, 0], (5, 4))],
        lambda x: [np.pad(x, 1), np.pad(x[0], ((0, 1), (2, 0)), constant_values=7)],
        lambda x: [np.roll(x, 5), np.roll(x, (1, -1), (1, 2)), np.roll(x, 0, 0), np.flip(x), np.flip(x, 1)],
        lambda x: [np.zeros_like(x), np.ones_like(x, int), np.full_like(x, 2.5, shape=3), np.full_like(x, x[0, 0])],
        lambda x: [np.where(x > 0, x, 0), np.where(x > 0, 1, 2), np.clip(x, None, 1), x.round(), np.round(x, 1)],
        lambda x: [np.take(x, [5, -1]), np.take(x, x.argmax(), None), np.take(x, [[0], [2]], axis=1), x[..., [0, 2]]],
        lambda x: [np.take_along_axis(x, x.argmax(1, keepdims=True), 1), np.asarray(np.eye(4), like=x)[x.argmin(2)]],
        lambda x: [x.dot(x[0].T), np.dot(x[0, 0], x[0, 1]), np.dot(x, 2), np.outer(x[0], x[1, 0])],
        lambda x: [np.einsum("abc,adc->abd", x, x), np.einsum("cb, ab", x[0], x[1]), np.einsum("...i->...", x)],
        lambda x: [2 - x, 1 / x, 2**x, x**2, x**3, x % 2, x // 2, ~(x > 0) & (x < -1), np.ones(4) * x, np.eye(3) @ x],
        lambda x: [x * np.size(x) + np.ndim(x) + np.shape(x)[0] + len(x), x.astype(int), np.astype(x, bool)],
        lambda x: [abs(x + 1j), (x * 1j).sum(), np.logaddexp(x - np.inf, -np.inf), x.var(ddof=1)],
        lambda x: [np.round(x * (3 + 7j)), np.round(x * (3 + 7j), 1)],
    ],
)
def test_functions(function):
    check(function, sample((2, 3, 4)))


def test_an_augmented_assignment_leaves_the_old_tensor_alone():
    def twice(x):
        y = x
        y += x
        return x, y

    assert run_traced(twice, 3) == [3, 6]


@pytest.mark.parametrize(
    ("function", "given_type", "result_type"),
    [
        (lambda x: x, np.float64, np.float32),
        (lambda x: x, np.int64, np.int32),
        (lambda x: x, ">f8", np.float32),
        (lambda x: x * 0.5, ml_dtypes.bfloat16, ml_dtypes.bfloat16),
        (lambda x: x + 1, np.uint8, np.uint8),
        (lambda x: x * 0.5, np.int32, np.float32),
        (lambda x: x / x, np.int32, np.float32),
        (lambda x: x + np.arange(2), np.float16, np.float16),
        (lambda x: x + np.ones(2), np.float16, np.float32),
        (lambda x: x + np.ones(2, np.float16), ml_dtypes.bfloat16, np.float32),
        (lambda x: x.sum(), np.int8, np.int32),
        (lambda x: x.astype(float), np.int32, np.float32),
        (lambda x: x.astype(np.float64) + x, np.float32, np.float64),
    ],
)
def test_types(function, given_type, result_type):
    assert run_traced(function, np.ones(2, given_type)).dtype == result_type


def test_the_manual_lists_exactly_the_functions_that_can_be_traced():
    manual = (ROOT / "docs/scenarios.md").read_text(encoding="utf-8")
    table = manual.partition("| Kind | Functions |")[2].partition("\n\n")[0]
    listed = {name.removeprefix("linalg.") for name in re.findall(r"`([\w.]+)`", table)} - {"ord"}
    assert listed == {function.__name__ for function in IMPLEMENTATIONS}


def test_a_mask_s_large_number_is_infinite_in_float16():
    check(lambda x: np.where(x > 0, x, -1e9), sample(8, np.float16))
