"""What an edge of a graph holds while the graph is lowered."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from tpusim.channels.findings import Code
from tpusim.devices.builder.ops import BuildError, Op
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Node, Shape


class Failed:
    """Takes the place of a value whose op has been reported, so that its users are not."""


class AlreadyReported(Exception):
    """An op cannot be lowered because of an error that has its own finding."""


@dataclass(eq=False)
class Variable:
    """A resource. A write replaces `value`, so comparing that with an earlier one tells whether there was a write."""

    name: str
    value: Op | Failed | None

    def read(self) -> Op:
        if isinstance(self.value, Failed):
            raise AlreadyReported
        if self.value is None:
            raise BuildError(
                f"the variable '{self.name}' is uninitialised", "run its initializer first", Code.UNINITIALISED
            )
        return self.value


@dataclass(frozen=True, eq=False)
class TensorList:
    """A list of fixed capacity, as one array. It has no `buffer` until the shape of its elements is known.

    The gradient of nested loops keeps a list of lists. That has `inner`: one list whose arrays each have a further,
    leading axis for the position in this one.
    """

    capacity: int
    dtype: np.dtype[Any]
    element_shape: Shape
    length: Op
    buffer: Op | None = None
    inner: "TensorList | None" = None

    def allocated(self, element_shape: tuple[int, ...]) -> "TensorList":
        if self.buffer:
            return self
        buffer = self.length.builder.zeros((*self.length.shape, self.capacity, *element_shape), self.dtype)
        return replace(self, element_shape=Shape(element_shape), buffer=buffer)

    def allocated_like(self, other: "TensorList") -> "TensorList":
        """Itself, if the other list knows no more about the elements."""
        if other.buffer:
            return self.allocated(other.element_shape.dims or ())
        if not other.inner:
            return self
        zeros = self.length.builder.zeros
        inner = (self.inner or other.inner.mapped(lambda x: zeros(x.shape, x.dtype))).allocated_like(other.inner)
        return self if inner is self.inner else replace(self, inner=inner)

    def mapped(self, change: Callable[[Op], Op]) -> "TensorList":
        """With each of its arrays changed, in the order of `arrays_of`."""
        length, buffer = change(self.length), self.buffer and change(self.buffer)
        return replace(self, length=length, buffer=buffer, inner=self.inner and self.inner.mapped(change))


@dataclass(frozen=True, eq=False)
class Deferred:
    """An output whose size, or whose value as a size, depends on values. Only TensorFlow's rules see one."""

    node: Node
    inputs: tuple["Symbol", ...]
    slot: int
    shape: Shape


Symbol: TypeAlias = Op | Variable | TensorList | Deferred | Failed


def arrays_of(symbol: Symbol | None) -> list[Op]:
    """The arrays that a loop or branch must carry for this value."""
    if isinstance(symbol, TensorList):
        return [symbol.length, *arrays_of(symbol.buffer), *arrays_of(symbol.inner)]
    return [symbol] if isinstance(symbol, Op) else []


def with_arrays(symbol: Symbol, arrays: Iterator[Op]) -> Symbol:
    """The inverse of `arrays_of`."""
    if isinstance(symbol, TensorList):
        return symbol.mapped(lambda _: next(arrays))
    return next(arrays) if isinstance(symbol, Op) else symbol


def pads_strings(node: Node) -> bool:
    return node.op == "XlaSetDynamicDimensionSize" and DType.STRING in node.dtypes


def strings_code(node: Node) -> Code:
    """For a node that would have strings on a core."""
    return Code.PADDED_STRINGS if pads_strings(node) else Code.STRINGS_ON_CORE


def describe(symbol: Symbol | None) -> str:
    """Equal for two values exactly when one loop or branch result can hold either."""
    if isinstance(symbol, TensorList) and symbol.inner:
        return f"{symbol.capacity} times {describe(symbol.inner)}"
    if isinstance(symbol, TensorList):
        return f"a list of {symbol.capacity} {symbol.dtype}{symbol.element_shape if symbol.buffer else ''}"
    if isinstance(symbol, Variable):
        return f"the variable '{symbol.name}'"
    return str(symbol.type) if isinstance(symbol, Op) else "uninitialised"
