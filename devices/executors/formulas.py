"""Writing the instructions that stand in for one which XLA:CPU gets wrong, or runs slowly."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpusim.devices.hlo.elements import DType
from tpusim.devices.hlo.ir import Computation, Instruction
from tpusim.devices.hlo.rewrite import Emitter
from tpusim.devices.hlo.types import ArrayType

_BOOL = np.dtype(np.bool_)


def maker_of(emitter: Emitter, x: int) -> Instruction:
    """The instruction behind any broadcasts."""
    maker = emitter.instructions[x]
    return maker_of(emitter, maker.operands[0]) if maker.opcode == "broadcast" else maker


def call_apart(emitter: Emitter, source: Instruction, operands: Sequence[int], write: Callable[..., int]) -> int:
    """Calls what `write` adds, given an emitter and its parameters. XLA fuses none of that with anything outside."""
    inner = Emitter()
    parameters = [
        inner.derive(source, "parameter", emitter.type_of(operand), parameter_number=number)
        for number, operand in enumerate(operands)
    ]
    root = write(inner, *parameters)
    called = (Computation(f"{source.name}.apart", tuple(inner.instructions), root),)
    attrs = {"frontend_attributes": {"inlineable": "false"}}
    return emitter.derive(source, "call", inner.type_of(root), *operands, called=called, **attrs)


class Formulas:
    """Each method adds instructions with the origin of `source`, and returns the position of the last."""

    def __init__(self, emitter: Emitter, source: Instruction) -> None:
        self._emitter, self._source = emitter, source

    def apply(self, opcode: str, *operands: int, dtype: DType | None = None, **attrs: Any) -> int:
        """The result has the type of the last operand, or that shape and `dtype`."""
        like = self._emitter.type_of(operands[-1])
        type_ = like if dtype is None else ArrayType(dtype, like.shape)
        return self._emitter.derive(self._source, opcode, type_, *operands, **attrs)

    def convert(self, x: int, dtype: DType) -> int:
        return x if self._emitter.type_of(x).dtype == dtype else self.apply("convert", x, dtype=dtype)

    def compare(self, direction: str, x: int, y: int) -> int:
        return self.apply("compare", x, y, dtype=_BOOL, comparison_direction=direction, comparison_type="")

    def full(self, like: int, value: Any, dtype: DType | None = None) -> int:
        """`value` is a scalar, or has the shape of `like`."""
        type_ = self._emitter.type_of(like)
        literal = np.asarray(value, type_.dtype if dtype is None else dtype)
        constant = self._emitter.derive(self._source, "constant", ArrayType.of(literal), literal=literal)
        if literal.shape == type_.shape:
            return constant
        whole = ArrayType(literal.dtype, type_.shape)
        return self._emitter.derive(self._source, "broadcast", whole, constant, dimensions=())

    def zero_or_nan(self, x: int) -> int:
        """NaN where the operand is, and else +0, in arithmetic that the compiler cannot see through."""
        return self.apply("divide", self.full(x, 0), self.apply("add", self.apply("abs", x), self.full(x, 1)))
