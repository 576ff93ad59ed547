"""Slices, with bounds known at compile time or only at run time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from tpusim.devices.builder import arrays as hlo
from tpusim.devices.builder.constants import constant_difference, elements_of
from tpusim.devices.builder.ops import Op
from tpusim.tf.lowering.rules import Call, Family, NotBuiltIn, axis_in, require, require_rank

family = Family("Slices")
padding = Family("Padded inputs", on_host=False)
# XLA bounds a slice by what it is cut from, so these inputs may be run-time values though the kernels list them.
BOUNDED_SLICES = {"Slice": (1, 2), "StridedSlice": (1, 2), "StridedSliceGrad": (1, 2)}


def _entries(c: Call, vector: Op) -> list[Op | int]:
    """Each element of an index vector, as an int where that element is a constant."""
    require_rank(vector, 1, 1)
    if (values := c.known(vector)) is not None:
        return list(map(int, values))
    entries = elements_of(vector) or hlo.unstack(vector)
    return [entry if (value := c.known(entry)) is None else int(value) for entry in entries]


def _static(c: Call, entry: Op | int) -> int:
    return c.integer(entry) if isinstance(entry, Op) else entry


@family("Slice", strings=True)
def plain_slice(c: Call, x: Op, begin: Op, size: Op) -> Op:
    starts, sizes = _entries(c, begin), list(c.ints(size))
    require(len(starts) == len(sizes) == x.rank, f"{x.type} needs {x.rank} starts and sizes")
    sizes = [x.shape[axis] - _static(c, starts[axis]) if n == -1 else n for axis, n in enumerate(sizes)]
    if any(isinstance(start, Op) for start in starts):
        return hlo.dynamic_slice(x, starts, sizes)
    return hlo.take_ranges(
        x, [range(start, start + n) for start, n in zip(cast(list[int], starts), sizes, strict=True)]
    )


@dataclass(frozen=True)
class Span:
    """What a strided slice takes along one axis: `count` elements upwards from `start`, then maybe reversed."""

    start: Op | int
    count: int
    step: int = 1
    backwards: bool = False


def _run_time_start(start: Op, size: int) -> Op:
    return (start < 0).where(start + size, start)


def _span(c: Call, size: int, begin: Op | int | None, end: Op | int | None, step: int) -> Span:
    if isinstance(begin, Op) and isinstance(end, Op) and step == 1:
        count = constant_difference(end, begin)  # x[i : i + n] has a static shape wherever it lies.
        if count is not None and 0 <= count <= size:
            return Span(_run_time_start(begin, size), count)
    first, last = (None if bound is None else _static(c, bound) for bound in (begin, end))
    taken = range(size)[first:last:step]
    return Span(min(taken[0], taken[-1]), len(taken), abs(step), step < 0) if taken else Span(0, 0)


def _index(index: Op | int, axis: int, size: int) -> Span:
    if isinstance(index, Op):
        return Span(_run_time_start(index, size), 1)
    require(-size <= index < size, f"the index {index} is out of range for axis {axis}, which has size {size}")
    return Span(index % size, 1)


def _spans(c: Call, shape: Sequence[int], begin: Op, end: Op, strides: Op) -> tuple[list[Span], list[int]]:
    """A span for each axis of the input, and the shape of the result."""
    hlo.require_same_shape(begin, end, strides)
    begins, ends, steps = _entries(c, begin), _entries(c, end), c.ints(strides)
    require(all(steps), "a stride is zero")

    def flagged(mask: str, entry: int) -> bool:
        return bool(c[f"{mask}_mask"] >> entry & 1)

    entries = range(len(steps))
    indexed = sum(not flagged("ellipsis", i) and not flagged("new_axis", i) for i in entries)
    require(sum(flagged("ellipsis", i) for i in entries) <= 1, "a slice may have only one ellipsis")
    require(indexed <= len(shape), f"{indexed} indices are too many for shape {list(shape)}")
    spans: list[Span] = []
    result: list[int] = []

    def take_skipped_axes() -> None:
        sizes = shape[len(spans) : len(spans) + len(shape) - indexed]
        spans.extend(Span(0, size) for size in sizes)
        result.extend(sizes)

    for i in entries:
        if flagged("ellipsis", i):
            take_skipped_axes()
        elif flagged("new_axis", i):
            result.append(1)
        elif flagged("shrink_axis", i):
            spans.append(_index(begins[i], len(spans), shape[len(spans)]))
        else:
            first, last = None if flagged("begin", i) else begins[i], None if flagged("end", i) else ends[i]
            spans.append(_span(c, shape[len(spans)], first, last, steps[i]))
            result.append(spans[-1].count)
    take_skipped_axes()
    return spans, result


def _extent(span: Span) -> int:
    return max((span.count - 1) * span.step + 1, 0)


def _reversed_axes(spans: Sequence[Span]) -> list[int]:
    return [axis for axis, span in enumerate(spans) if span.backwards]


@family("StridedSlice", strings=True)
def strided_slice(c: Call, x: Op, begin: Op, end: Op, strides: Op) -> Op:
    spans, shape = _spans(c, x.shape, begin, end, strides)
    starts = [span.start for span in spans]
    if any(isinstance(start, Op) for start in starts):
        x, starts = hlo.dynamic_slice(x, starts, list(map(_extent, spans))), [0] * x.rank
    ranges = [range(at, at + _extent(span), span.step) for at, span in zip(cast(list[int], starts), spans, strict=True)]
    return hlo.reverse(hlo.take_ranges(x, ranges), _reversed_axes(spans)).reshape(shape)


def assign_slice(c: Call, x: Op, begin: Op, end: Op, strides: Op, value: Op) -> Op:
    spans, shape = _spans(c, x.shape, begin, end, strides)
    block = hlo.reverse(value.broadcast_to(shape).reshape([span.count for span in spans]), _reversed_axes(spans))
    if not block.size or not x.rank:
        return block if block.size else x
    starts, gaps = [span.start for span in spans], [(0, 0, span.step - 1) for span in spans]
    if any(span.step > 1 for span in spans):
        written = hlo.pad(c.builder.constant(True).broadcast_to(block.shape), gaps)
        block = written.where(hlo.pad(block, gaps), hlo.dynamic_slice(x, starts, written.shape))
    return hlo.dynamic_update_slice(x, block, starts)


family("TensorStridedSliceUpdate", strings=True)(assign_slice)


@family("StridedSliceGrad")
def strided_slice_gradient(c: Call, shape: Op, begin: Op, end: Op, strides: Op, gradient: Op) -> Op:
    return assign_slice(c, c.builder.zeros(c.sizes(shape), gradient.dtype), begin, end, strides, gradient)


def _starts(x: Op, vector: Op) -> list[Op]:
    require(vector.shape == (x.rank,), f"{x.type} needs {x.rank} start indices, not {vector.type}")
    return hlo.unstack(vector)


@family("XlaDynamicSlice")
def dynamic_slice(c: Call, x: Op, starts: Op, sizes: Op) -> Op:
    hlo.require_same_shape(starts, sizes)
    return hlo.dynamic_slice(x, _starts(x, starts), c.sizes(sizes))


@family("XlaDynamicUpdateSlice")
def dynamic_update_slice(c: Call, x: Op, update: Op, starts: Op) -> Op:
    return hlo.dynamic_update_slice(x, update, _starts(x, starts))


@padding("XlaSetDynamicDimensionSize")
def true_size(c: Call, padded: Op, dimension: Op, size: Op) -> Op:
    """Each replica is compiled for the true sizes of its inputs, so it simply drops the padding."""
    axis = axis_in(c.integer(dimension), padded.rank)
    if size.run_time_cause:
        raise NotBuiltIn("a size that the program computes")
    require(0 <= c.integer(size) <= padded.shape[axis], f"the size {c.integer(size)} does not fit {padded.type}")
    return hlo.take_range(padded, axis, 0, c.integer(size))
