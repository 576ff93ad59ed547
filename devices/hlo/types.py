"""The types of HLO values, and the values themselves."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Leaf = TypeVar("Leaf")
# The form of a value, with a leaf for each array. A token is None.
Tree: TypeAlias = Leaf | tuple["Tree[Leaf]", ...] | None
# Arrays are shared between cores and steps, so nobody writes to one that they did not allocate.
Value: TypeAlias = Tree[Array]


@dataclass(frozen=True, slots=True)
class ArrayType:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @staticmethod
    def of(array: Array) -> "ArrayType":
        return ArrayType(array.dtype, array.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{'string' if self.dtype.hasobject else self.dtype.name}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True, slots=True)
class TupleType:
    elements: tuple["Type", ...]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.elements))})"


@dataclass(frozen=True, slots=True)
class TokenType:
    def __str__(self) -> str:
        return "token"


Type: TypeAlias = ArrayType | TupleType | TokenType
TOKEN = TokenType()
MAX_ELEMENTS = 2**48


def array_types(type_: Type) -> Iterator[ArrayType]:
    """The arrays in a type, depth first, without its tokens."""
    if isinstance(type_, ArrayType):
        yield type_
    elif isinstance(type_, TupleType):
        for element in type_.elements:
            yield from array_types(element)


def flatten(tree: Tree[Leaf]) -> list[Leaf]:
    """The leaves, in the order of `array_types`."""
    if isinstance(tree, tuple):
        return [leaf for branch in tree for leaf in flatten(branch)]
    return [] if tree is None else [tree]


def tree_of(type_: Type, make: Callable[[ArrayType], Leaf]) -> Tree[Leaf]:
    if isinstance(type_, TupleType):
        return tuple([tree_of(element, make) for element in type_.elements])
    return make(type_) if isinstance(type_, ArrayType) else None


def unflatten(type_: Type, arrays: Iterator[Array]) -> Value:
    """The inverse of `flatten`. It takes from `arrays` as many as the type holds."""
    return tree_of(type_, lambda _: next(arrays))
