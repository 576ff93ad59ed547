"""What a kernel is, and what its maker is told."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tpusim.devices.hlo.ir import Computation, Instruction
from tpusim.devices.hlo.types import Array, ArrayType, array_types

# Takes the operands' arrays. Returns an array, or a sequence of arrays where the instruction's type is a tuple.
# A value of rank 0 may be a NumPy scalar.
Kernel: TypeAlias = Callable[..., Any]
# A computation on scalars, applied to whole arrays.
Lifted: TypeAlias = Callable[[Sequence[Array]], list[Array]]


class UfuncLike:
    """A kernel that takes `out`, an operand that it may overwrite. Its result is what it returns."""


@dataclass(frozen=True, slots=True)
class Op:
    """An instruction with the types of its operands' arrays."""

    instruction: Instruction
    operands: tuple[ArrayType, ...]
    lift: Callable[[Computation], Lifted]

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.instruction.attrs

    @property
    def results(self) -> tuple[ArrayType, ...]:
        return tuple(array_types(self.instruction.type))

    @property
    def result(self) -> ArrayType:
        """The first result, which is usually the only one."""
        return next(array_types(self.instruction.type))

    def returning(self, kernel: Kernel) -> Kernel:
        """Fits a kernel that returns a list to an instruction whose type may be a lone array."""
        if isinstance(self.instruction.type, ArrayType):
            return lambda *operands: kernel(*operands)[0]
        return kernel


Maker: TypeAlias = Callable[[Op], Kernel]


def other_axes(rank: int, *taken: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if not any(axis in axes for axes in taken))


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))
