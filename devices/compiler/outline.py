"""Pure operations, gathered into a computation of their own."""

from collections.abc import Sequence
from dataclasses import replace

from tpusim.devices.compiler.flatten import Flattened, Operation
from tpusim.devices.compiler.steps import Slots
from tpusim.devices.hlo.ir import Computation, Instruction
from tpusim.devices.hlo.types import TOKEN, Tree, TupleType


def outline(name: str, flat: Flattened, operations: Sequence[Operation], outputs: Slots) -> tuple[Computation, Slots]:
    """A computation that yields `outputs`, and the slots that it takes as parameters."""
    instructions: list[Instruction] = []
    position_of: dict[int, int] = {}
    inputs: list[int] = []

    def add(instruction: Instruction) -> int:
        # Inlined calls repeat names, and XLA wants them unique.
        instructions.append(replace(instruction, name=f"{instruction.opcode}.{len(instructions)}"))
        return len(instructions) - 1

    def assemble(tree: Tree[int]) -> int:
        if tree is None:
            return add(Instruction("", "after-all", TOKEN))
        if isinstance(tree, tuple):
            elements = tuple(map(assemble, tree))
            return add(Instruction("", "tuple", TupleType(tuple(instructions[e].type for e in elements)), elements))
        if tree not in position_of:
            if tree in flat.constants:
                position_of[tree] = add(flat.constants[tree])
            elif tree in flat.expansions:
                emit(flat.expansions[tree])
            else:
                number = {"parameter_number": len(inputs)}
                position_of[tree] = add(Instruction("", "parameter", flat.types[tree], attrs=number))
                inputs.append(tree)
        return position_of[tree]

    def take_apart(tree: Tree[int], position: int) -> None:
        type_ = instructions[position].type
        if isinstance(tree, int):
            position_of[tree] = position
        elif tree is not None and isinstance(type_, TupleType):
            for index, (branch, element) in enumerate(zip(tree, type_.elements, strict=True)):
                part = Instruction("", "get-tuple-element", element, (position,), {"tuple_index": index})
                take_apart(branch, add(part))

    def emit(operation: Operation) -> None:
        operands = tuple(map(assemble, operation.operands))
        take_apart(operation.result, add(replace(operation.instruction, operands=operands)))

    for operation in operations:
        if operation.result not in flat.expansions:
            emit(operation)
    root = assemble(outputs)
    return Computation(name, tuple(instructions), root), tuple(inputs)
