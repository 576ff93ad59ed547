"""Builder operations that combine many elements: reductions, windows, products and sorting."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tpusim.devices.builder.ops import Op
from tpusim.devices.hlo.elements import is_integer, limits
from tpusim.devices.hlo.shapes.reductions import window_positions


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
    attrs = {"dimensions": tuple(sorted(axes))}
    result = x.builder.emit("reduce", (x, neutral(x, opcode)), attrs, [x.builder.combiner(opcode, x.dtype)])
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
        return window_positions(size, vars(self))


def _window_attr(windows: Sequence[Window]) -> dict[str, Any]:
    return {"window": {"dimensions": tuple(map(asdict, windows))}}


def reduce_window(x: Op, opcode: str, windows: Sequence[Window]) -> Op:
    called = [x.builder.combiner(opcode, x.dtype)]
    return x.builder.emit("reduce-window", (x, neutral(x, opcode)), _window_attr(windows), called)


def scatter_to_maxima(x: Op, source: Op, windows: Sequence[Window]) -> Op:
    """Adds each element of `source` at the place of the first maximum of its window of `x`."""
    builder = x.builder
    called = [builder.scalar_function("ge", [x.dtype] * 2, lambda a, b: a >= b), builder.combiner("add", x.dtype)]
    return builder.emit("select-and-scatter", (x, source, x.like(0)), _window_attr(windows), called)


def _default_precision() -> dict[str, Any]:
    return {"precision_config": {"operand_precision": ("DEFAULT", "DEFAULT"), "algorithm": "ALG_UNSET"}}


def dot(x: Op, y: Op, contracting: Sequence[tuple[int, int]], batch: Sequence[tuple[int, int]] = ()) -> Op:
    """Each pair is an axis of `x` and one of `y`. The result has the batch axes, then the rest of `x`, then of `y`."""
    numbers = {
        "lhs_contracting_dimensions": tuple(i for i, _ in contracting),
        "rhs_contracting_dimensions": tuple(j for _, j in contracting),
        "lhs_batch_dimensions": tuple(i for i, _ in batch),
        "rhs_batch_dimensions": tuple(j for _, j in batch),
    }
    return x.derive("dot", y, dot_dimension_numbers=numbers, **_default_precision())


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
    attrs = {"feature_group_count": feature_groups, "batch_group_count": batch_groups, **_window_attr(windows)}
    return x.derive("convolution", kernel, convolution_dimension_numbers=numbers, **attrs, **_default_precision())


def sort_by_key(keys: Op, values: Op, axis: int, precedes: Callable[[Op, Op], Op]) -> tuple[Op, Op]:
    """A stable sort."""
    builder, dtypes = keys.builder, [keys.dtype] * 2 + [values.dtype] * 2
    comparator = builder.scalar_function("precedes", dtypes, lambda a, b, *_: precedes(a, b))
    attrs = {"dimensions": (axis,), "is_stable": True}
    result = builder.emit("sort", (keys, values), attrs, [comparator])
    return result.element(0), result.element(1)


def top_k(x: Op, k: int) -> tuple[Op, Op]:
    """The largest values along the last axis, and their positions."""
    result = x.derive("topk", k=k, largest=True)
    return result.element(0), result.element(1)
