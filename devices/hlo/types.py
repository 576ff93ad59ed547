"""The types of HLO values, and the values themselves."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# A token is None. Arrays are shared between cores and steps, so nobody writes to one that they did not allocate.
Value: TypeAlias = "Array | tuple[Value, ...] | None"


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


def flatten(value: Value) -> list[Array]:
    """The arrays in a value, in the order of `array_types`."""
    if isinstance(value, tuple):
        return [array for element in value for array in flatten(element)]
    return [] if value is None else [value]


def unflatten(type_: Type, arrays: Iterator[Array]) -> Value:
    """The inverse of `flatten`. It takes from `arrays` as many as the type holds."""
    if isinstance(type_, TupleType):
        return tuple(unflatten(element, arrays) for element in type_.elements)
    return next(arrays) if isinstance(type_, ArrayType) else None
