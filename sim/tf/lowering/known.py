"""What is known of a tensor before it runs, and how two pieces of such knowledge combine."""

from dataclasses import dataclass, replace

import numpy as np

from tpusim.devices.hlo.types import Array
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Shape

MAX_PARTIAL_ELEMENTS = 16
_ANY_SHAPE = Shape()


@dataclass(frozen=True)
class Items:
    """A tensor list. `length` is -1 if unknown, and `written` is None while the list holds nothing."""

    length: int = -1
    declared: Shape = _ANY_SHAPE
    written: Shape | None = _ANY_SHAPE


@dataclass(frozen=True)
class Known:
    """For a resource, `shape` and `dtype` are the variable's. `partial` is a vector of sizes, None where unknown."""

    shape: Shape
    value: Array | None = None
    dtype: DType | None = None
    partial: tuple[int | None, ...] | None = None
    items: Items | None = None

    @property
    def integers(self) -> tuple[int | None, ...] | None:
        """The elements of a short vector of integers, if any is known."""
        value = self.value
        if value is None or value.ndim != 1 or value.size > MAX_PARTIAL_ELEMENTS or value.dtype.kind != "i":
            return self.partial
        return tuple(value.tolist())

    def as_shape(self) -> Shape:
        """The shape that this tensor spells."""
        if (sizes := self.integers) is not None:
            return Shape(tuple(-1 if size is None else max(size, -1) for size in sizes))
        dims = self.shape.dims
        return Shape((-1,) * dims[0]) if dims and len(dims) == 1 and 0 <= dims[0] <= MAX_PARTIAL_ELEMENTS else Shape()

    def without_value(self) -> "Known":
        return replace(self, value=None, partial=None)


UNKNOWN = Known(Shape())


def refined(shape: Shape, hint: Shape) -> Shape:
    """`shape`, with its gaps filled from `hint`."""
    if shape.dims is None:
        return hint
    if hint.dims is None or len(hint.dims) != len(shape.dims):
        return shape
    return Shape(tuple(other if size < 0 else size for size, other in zip(shape.dims, hint.dims, strict=True)))


def common_shape(first: Shape, second: Shape) -> Shape:
    if first.dims is None or second.dims is None or len(first.dims) != len(second.dims):
        return Shape()
    return Shape(tuple(size if size == other else -1 for size, other in zip(first.dims, second.dims, strict=True)))


def common(first: Known, *others: Known) -> Known:
    """What holds for all of them: `first` itself if the others take nothing away."""
    found = first
    for other in others:
        shape, items = common_shape(found.shape, other.shape), _common_items(found.items, other.items)
        value, partial = found.value, None
        if value is None or other.value is None or not (value is other.value or np.array_equal(value, other.value)):
            value, partial = None, _common_integers(found, other)
        if value is not found.value or (shape, partial, items) != (found.shape, found.partial, found.items):
            found = Known(shape, value, first.dtype, partial, items)
    return found


def _common_integers(first: Known, second: Known) -> tuple[int | None, ...] | None:
    ours, theirs = first.integers, second.integers
    if ours is None or theirs is None or len(ours) != len(theirs):
        return None
    return tuple(size if size == other else None for size, other in zip(ours, theirs, strict=True))


def _common_items(first: Items | None, second: Items | None) -> Items | None:
    if first is None or second is None:
        return None
    written = [each.written for each in (first, second) if each.written]
    return Items(
        first.length if first.length == second.length else -1,
        common_shape(first.declared, second.declared),
        common_shape(written[0], written[-1]) if written else None,
    )
