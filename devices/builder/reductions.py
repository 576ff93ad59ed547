"""Builder operations that combine many elements: reductions, windows, products and sorting."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tpusim.devices.builder.arrays import without
from tpusim.devices.builder.ops import BuildError, Op
from tpusim.devices.hlo.types import ArrayType, TupleType


def is_integer(dtype: np.dtype[Any]) -> bool:
    return "int" in dtype.name


def limits(dtype: np.dtype[Any]) -> Any:
    """NumPy's iinfo or finfo, for the narrow types too."""
    describe: Callable[[np.dtype[Any]], Any] = ml_dtypes.iinfo if is_integer(dtype) else ml_dtypes.finfo
    return describe(dtype)


def neutral(x: Op, opcode: str) -> Op:
    """The scalar that leaves any other unchanged under `opcode`."""
    if opcode not in ("maximum", "minimum"):
        return x.like(opcode in ("and", "multiply"))
    if is_integer(x.dtype):
        return x.like(limits(x.dtype).min if opcode == "maximum" else limits(x.dtype).max)
    if x.dtype.kind == "b":
        return x.like(opcode == "minimum")
    return x.like(-np.inf if opcode == "maximum" else np.inf)


def reduce(x: Op, opcode: str, axes: Sequence[int], keep_dims: bool = False) -> Op:
    if not axes:
        return x
    builder, type_ = x.builder, ArrayType(x.dtype, without(x.shape, axes))
    attrs = {"dimensions": tuple(sorted(axes))}
    result = builder.emit("reduce", type_, (x, neutral(x, opcode)), attrs, [builder.combiner(opcode, x.dtype)])
    return result.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)]) if keep_dims else result


@dataclass(frozen=True)
class Window:
    """One axis of a sliding window, with XLA's field names."""

    size: int = 1
    stride: int = 1
    padding_low: int = 0
    padding_high: int = 0
    window_dilation: int = 1
    base_dilation: int = 1
    window_reversal: bool = False

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.window_dilation + 1

    def positions(self, size: int) -> int:
        padded = max((size - 1) * self.base_dilation + 1, 0) + self.padding_low + self.padding_high
        return max((padded - self.extent) // self.stride + 1, 0)


def _window_attr(windows: Sequence[Window]) -> dict[str, Any]:
    return {"window": {"dimensions": tuple(map(asdict, windows))}}


def _windowed_shape(x: Op, windows: Sequence[Window]) -> tuple[int, ...]:
    return tuple(window.positions(size) for window, size in zip(windows, x.shape, strict=True))


def reduce_window(x: Op, opcode: str, windows: Sequence[Window]) -> Op:
    type_, called = ArrayType(x.dtype, _windowed_shape(x, windows)), [x.builder.combiner(opcode, x.dtype)]
    return x.builder.emit("reduce-window", type_, (x, neutral(x, opcode)), _window_attr(windows), called)


def scatter_to_maxima(x: Op, source: Op, windows: Sequence[Window]) -> Op:
    """Adds each element of `source` at the place of the first maximum of its window of `x`."""
    if source.shape != (shape := _windowed_shape(x, windows)):
        raise BuildError(f"the gradient {source.type} must have the pooled shape {list(shape)}")
    builder = x.builder
    called = [builder.scalar_function("ge", [x.dtype] * 2, lambda a, b: a >= b), builder.combiner("add", x.dtype)]
    return builder.emit("select-and-scatter", x.type, (x, source, x.like(0)), _window_attr(windows), called)


def _default_precision() -> dict[str, Any]:
    return {"precision_config": {"operand_precision": ("DEFAULT", "DEFAULT"), "algorithm": "ALG_UNSET"}}


def dot(x: Op, y: Op, contracting: Sequence[tuple[int, int]], batch: Sequence[tuple[int, int]] = ()) -> Op:
    """Each pair is an axis of `x` and one of `y`. The result has the batch axes, then the rest of `x`, then of `y`."""
    pairs = (*batch, *contracting)
    for i, j in pairs:
        if x.shape[i] != y.shape[j]:
            raise BuildError(
                f"cannot multiply {x.type} by {y.type}: the sizes {x.shape[i]} and {y.shape[j]} must match"
            )
    shape = (
        *(x.shape[i] for i, _ in batch),
        *without(x.shape, (i for i, _ in pairs)),
        *without(y.shape, (j for _, j in pairs)),
    )
    numbers = {
        "lhs_contracting_dimensions": tuple(i for i, _ in contracting),
        "rhs_contracting_dimensions": tuple(j for _, j in contracting),
        "lhs_batch_dimensions": tuple(i for i, _ in batch),
        "rhs_batch_dimensions": tuple(j for _, j in batch),
    }
    return x.derive("dot", shape, y, dot_dimension_numbers=numbers, **_default_precision())


def convolve(
    x: Op,
    kernel: Op,
    windows: Sequence[Window],
    axes: tuple[Sequence[int], Sequence[int], Sequence[int]],
    feature_groups: int = 1,
    batch_groups: int = 1,
) -> Op:
    """`axes` has (batch, feature, *spatial) for the input, (input feature, output feature, *spatial) for the kernel,
    and (batch, feature, *spatial) for the result."""
    inputs, kernels, outputs = axes
    features = kernel.shape[kernels[1]]
    if x.shape[inputs[1]] != kernel.shape[kernels[0]] * feature_groups or features % (feature_groups * batch_groups):
        raise BuildError(f"the channels of the input {x.type} do not suit the filter {kernel.type}")
    spatial = [window.positions(x.shape[axis]) for window, axis in zip(windows, inputs[2:], strict=True)]
    sizes = dict(zip(outputs, (x.shape[inputs[0]] // batch_groups, features, *spatial), strict=True))
    numbers = {
        "input_batch_dimension": inputs[0],
        "input_feature_dimension": inputs[1],
        "input_spatial_dimensions": tuple(inputs[2:]),
        "kernel_input_feature_dimension": kernels[0],
        "kernel_output_feature_dimension": kernels[1],
        "kernel_spatial_dimensions": tuple(kernels[2:]),
        "output_batch_dimension": outputs[0],
        "output_feature_dimension": outputs[1],
        "output_spatial_dimensions": tuple(outputs[2:]),
    }
    return x.derive(
        "convolution",
        [sizes[axis] for axis in range(x.rank)],
        kernel,
        convolution_dimension_numbers=numbers,
        feature_group_count=feature_groups,
        batch_group_count=batch_groups,
        **_window_attr(windows),
        **_default_precision(),
    )


def sort_by_key(keys: Op, values: Op, axis: int, precedes: Callable[[Op, Op], Op]) -> tuple[Op, Op]:
    """A stable sort."""
    builder, dtypes = keys.builder, [keys.dtype] * 2 + [values.dtype] * 2
    comparator = builder.scalar_function("precedes", dtypes, lambda a, b, *_: precedes(a, b))
    attrs = {"dimensions": (axis,), "is_stable": True}
    result = builder.emit("sort", TupleType((keys.type, values.type)), (keys, values), attrs, [comparator])
    return result.element(0), result.element(1)


def top_k(x: Op, k: int) -> tuple[Op, Op]:
    """The largest values along the last axis, and their positions."""
    if not x.rank or not 0 <= k <= x.shape[-1]:
        raise BuildError(f"cannot take the top {k} along the last axis of {x.type}")
    shape = (*x.shape[:-1], k)
    type_ = TupleType((ArrayType(x.dtype, shape), ArrayType(np.dtype(np.int32), shape)))
    result = x.builder.emit("topk", type_, (x,), {"k": k, "largest": True})
    return result.element(0), result.element(1)
