"""The shape rules of opcodes that combine many elements: reductions, windows, sorting, products and linear algebra."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tpusim.devices.hlo.shapes.movement import padded_size
from tpusim.devices.hlo.shapes.rule import (
    PREDICATE,
    S32,
    Given,
    bundle,
    common_shape,
    only_axis,
    other_sizes,
    permuted,
    require,
    require_equal,
    require_kind,
    require_signature,
    scalar,
    sizes,
    stated_arrays,
)
from tpusim.devices.hlo.types import MAX_ELEMENTS, ArrayType, TupleType, Type

_POSITIVE_IN_A_WINDOW = ("size", "stride", "window_dilation", "base_dilation")


def _windowed_length(size: int, window: Mapping[str, int]) -> int:
    return padded_size(size, window["padding_low"], window["padding_high"], window["base_dilation"] - 1)


def window_positions(size: int, window: Mapping[str, int]) -> int:
    """How many places a window takes along one axis."""
    extent = (window["size"] - 1) * window["window_dilation"] + 1
    return max(0, (_windowed_length(size, window) - extent) // window["stride"] + 1)


def _windowed(op: Given, shape: Sequence[int]) -> tuple[int, ...]:
    windows = op.attrs["window"]["dimensions"]
    require_equal("the rank of the window", len(windows), len(shape))
    for size, window in zip(shape, windows, strict=True):
        for name in _POSITIVE_IN_A_WINDOW:
            require(window[name] > 0, "a window's {} must be positive, not {}", name, window[name])
        length = _windowed_length(size, window)
        require(length <= MAX_ELEMENTS, "a padded size must be at most {}, not {}", MAX_ELEMENTS, length)
    return tuple(map(window_positions, shape, windows))


def reduce(op: Given, *operands: ArrayType) -> Type:
    arrays, initials = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    shape = common_shape(arrays)
    require_equal("the initial values", initials, tuple(map(scalar, arrays)))
    require_signature(op.called[0], initials * 2, bundle(initials))
    shape = other_sizes(arrays[0], op.attrs["dimensions"]) if op.opcode == "reduce" else _windowed(op, shape)
    return bundle([ArrayType(each.dtype, shape) for each in arrays])


def select_and_scatter(op: Given, x: ArrayType, source: ArrayType, initial: ArrayType) -> Type:
    shape = _windowed(op, x.shape)
    require(source.shape == shape, "the gradient {} must have the pooled shape {}", source, shape)
    require_equal("the elements of the gradient and initial value", (scalar(source), initial), (scalar(x),) * 2)
    for window in op.attrs["window"]["dimensions"]:
        require_equal("a window's base_dilation", window["base_dilation"], 1)
    require_signature(op.called[0], [initial] * 2, PREDICATE)
    require_signature(op.called[1], [initial] * 2, initial)
    return x


def require_comparator(op: Given, arrays: Sequence[ArrayType]) -> None:
    common_shape(arrays)
    require_signature(op.called[0], [scalar(each) for each in arrays for _ in range(2)], PREDICATE)


def sort(op: Given, *arrays: ArrayType) -> Type:
    require_comparator(op, arrays)
    only_axis(op, arrays[0])
    return bundle(arrays)


def top_k(op: Given, x: ArrayType) -> Type:
    k = op.attrs["k"]
    require(x.rank and 0 <= k <= x.shape[-1], "cannot take the top {} along the last axis of {}", k, x)
    return TupleType(tuple(ArrayType(dtype, (*x.shape[:-1], k)) for dtype in (x.dtype, S32.dtype)))


def _product_shape(numbers: Any, x: ArrayType, y: ArrayType, groups: Sequence[int] = ()) -> tuple[int, ...]:
    for role in ("batch", "contracting"):
        left, right = sizes(x, numbers[f"lhs_{role}_dimensions"]), sizes(y, numbers[f"rhs_{role}_dimensions"])
        require(len(left) == len(right), "{} and {} need as many {} axes, not {} and {}", x, y, role, left, right)
        for a, b in zip(left, right, strict=True):
            require(a == b, "cannot multiply {} by {}: the sizes {} and {} must match", x, y, a, b)
    batch = numbers["lhs_batch_dimensions"]
    return (
        *(x.shape[axis] for axis in batch),
        *other_sizes(x, (*batch, *numbers["lhs_contracting_dimensions"])),
        *other_sizes(y, (*numbers["rhs_batch_dimensions"], *numbers["rhs_contracting_dimensions"], *groups)),
    )


def dot(op: Given, x: ArrayType, y: ArrayType) -> Type:
    return ArrayType(op.array.dtype, _product_shape(op.attrs["dot_dimension_numbers"], x, y))


def ragged_dot(op: Given, x: ArrayType, y: ArrayType, counts: ArrayType) -> Type:
    numbers, ragged, groups = op.attrs["ragged_dot_dimension_numbers"].values()
    shape = _product_shape(numbers, x, y, groups)
    require_equal("the number of ragged axes", len(sizes(x, ragged)), 1)
    require_kind(counts, "iu")
    require(counts.rank, "the sizes of the groups must have an axis, which {} lacks", counts)
    is_summed = ragged[0] in numbers["lhs_contracting_dimensions"]
    is_free = not is_summed and ragged[0] not in numbers["lhs_batch_dimensions"]
    require_equal("the sizes of the group axes", sizes(y, groups), counts.shape[-1:] * is_free)
    return ArrayType(op.array.dtype, (counts.shape[-1], *shape) if is_summed else shape)


def convolution(op: Given, x: ArrayType, kernel: ArrayType) -> Type:
    numbers = op.attrs["convolution_dimension_numbers"]

    def axes(side: str, *named: str) -> tuple[int, ...]:
        return (*(numbers[f"{side}_{name}_dimension"] for name in named), *numbers[f"{side}_spatial_dimensions"])

    batch, features, *places = permuted(x, axes("input", "batch", "feature"))
    inputs, outputs, *window = permuted(kernel, axes("kernel", "input_feature", "output_feature"))
    permuted(x, result_axes := axes("output", "batch", "feature"))
    groups = feature_groups, batch_groups = op.attrs["feature_group_count"], op.attrs["batch_group_count"]
    require(min(groups) == 1, "of its feature and batch groups, the fewer must number 1, but they number {}", groups)
    suits = features == inputs * feature_groups and outputs % max(groups) == 0
    require(suits, "the channels of the input {} do not suit the filter {}", x, kernel)
    require(batch % batch_groups == 0, "the batch of {} must divide into {} groups", x, batch_groups)
    require_equal("the window", [each["size"] for each in op.attrs["window"]["dimensions"]], window)
    placed = dict(zip(result_axes, (batch // batch_groups, outputs, *_windowed(op, places)), strict=True))
    return ArrayType(op.array.dtype, tuple(placed[axis] for axis in range(x.rank)))


def batch_norm(op: Given, x: ArrayType, *others: ArrayType) -> Type:
    require_kind(x, "f")
    features = sizes(x, [op.attrs["feature_index"]])
    shapes = [features] * len(others) if op.opcode != "batch-norm-grad" else [features, features, features, x.shape]
    require_equal("the shapes of its other operands", [each.shape for each in others], shapes)
    if op.opcode == "batch-norm-inference":
        return x
    return TupleType((x, *(ArrayType(each.dtype, features) for each in stated_arrays(op, 3)[1:])))


def fft(op: Given, x: ArrayType) -> Type:
    lengths, form = op.attrs["fft_length"], op.attrs["fft_type"]
    require(1 <= len(lengths) <= x.rank, "it needs 1 to {} lengths for {}, not {}", x.rank, x, lengths)
    outer = x.shape[: -len(lengths)]
    full, half = (*outer, *lengths), (*outer, *lengths[:-1], lengths[-1] and lengths[-1] // 2 + 1)
    require_equal("the shape of its operand", x.shape, half if form == "IRFFT" else full)
    require_kind(x, "f" if form == "RFFT" else "c")
    if form == "RFFT":
        return ArrayType(np.result_type(x.dtype, np.complex64), half)
    return ArrayType(np.finfo(x.dtype).dtype if form == "IRFFT" else x.dtype, full)


def matrices(x: ArrayType) -> tuple[tuple[int, ...], int, int]:
    """The shape of the batch, then the rows and columns."""
    require_kind(x, "fc")
    require(x.rank >= 2, "expected matrices, not {}", x)
    return x.shape[:-2], x.shape[-2], x.shape[-1]


def square(_: Given, x: ArrayType) -> Type:
    _batch, rows, columns = matrices(x)
    require(rows == columns, "expected square matrices, not {}", x)
    return x


def triangular_solve(op: Given, a: ArrayType, b: ArrayType) -> Type:
    batch, rows, columns = matrices(b)
    size = rows if op.attrs["triangular_solve_options"]["left_side"] else columns
    require_equal("the triangular operand", a, ArrayType(b.dtype, (*batch, size, size)))
    return b
