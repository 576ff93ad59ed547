"""HLO to HLO, an instruction at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tpusim.devices.hlo.ir import Computation, Instruction
from tpusim.devices.hlo.types import Type


class Emitter:
    """The instructions of a computation that is being rewritten."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []

    def type_of(self, position: int) -> Any:
        return self.instructions[position].type

    def add(self, instruction: Instruction) -> int:
        self.instructions.append(instruction)
        return len(self.instructions) - 1

    def derive(
        self,
        source: Instruction,
        opcode: str,
        type_: Type,
        *operands: int,
        called: tuple[Computation, ...] = (),
        **attrs: Any,
    ) -> int:
        """Adds an instruction that does part of `source`'s work, and so has its origin."""
        name = f"{source.name}.{opcode}.{len(self.instructions)}"
        return self.add(
            replace(source, name=name, opcode=opcode, type=type_, operands=operands, attrs=attrs, called=called)
        )


def rewrite(computation: Computation, rule: Callable[[Emitter, Instruction], int]) -> Computation:
    """Applies a rule here and in every callee. It adds an instruction's replacement, and returns its position."""
    rewritten: dict[Computation, Computation] = {}
    for each in computation.reachable():
        emitter = Emitter()
        positions: list[int] = []
        for instruction in each.instructions:
            operands = tuple(positions[operand] for operand in instruction.operands)
            called = tuple(rewritten[callee] for callee in instruction.called)
            is_same = (operands, called) == (instruction.operands, instruction.called)
            positions.append(
                rule(emitter, instruction if is_same else replace(instruction, operands=operands, called=called))
            )
        instructions = tuple(emitter.instructions)
        is_same = instructions == each.instructions
        rewritten[each] = each if is_same else Computation(each.name, instructions, positions[each.root])
    return rewritten[computation]
