"""A computation as a list of operations on array slots, with tuples, tokens and calls resolved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tpusim.devices.compiler.steps import Slots
from tpusim.devices.hlo.ir import COLLECTIVES, CORE_STATE, TRANSFERS, Computation, Instruction
from tpusim.devices.hlo.loops import trip_count
from tpusim.devices.hlo.types import ArrayType, TupleType, Type

Tree: TypeAlias = "int | tuple[Tree, ...] | None"  # A value's shape in slots. A token is None.
EFFECTS = COLLECTIVES | TRANSFERS | CORE_STATE
_PASS_THROUGH = ("add-dependency", "copy", "opt-barrier")


def leaves(tree: Tree) -> Slots:
    if isinstance(tree, tuple):
        return tuple(slot for branch in tree for slot in leaves(branch))
    return () if tree is None else (tree,)


@dataclass(frozen=True, eq=False)
class Operation:
    instruction: Instruction
    operands: tuple[Tree, ...]
    result: Tree
    inputs: Slots
    outputs: Slots
    is_pure: bool  # An executor can run it, and its cost does not depend on any value.
    trips: int | None


class Purity:
    """Which control flow can stay inside a stretch."""

    def __init__(self) -> None:
        self._known: dict[Computation, bool] = {}

    def of_instruction(self, instruction: Instruction, trips: int | None) -> bool:
        if instruction.opcode == "while":
            return trips is not None and all(map(self._of_computation, instruction.called))
        if instruction.opcode == "call":
            return self._of_computation(instruction.called[0])
        return instruction.opcode != "conditional" and instruction.opcode not in EFFECTS

    def _of_computation(self, computation: Computation) -> bool:
        if computation not in self._known:
            self._known[computation] = all(self.of_instruction(*each) for each in _with_trips(computation))
        return self._known[computation]


def _with_trips(computation: Computation) -> Iterator[tuple[Instruction, int | None]]:
    for position, instruction in enumerate(computation.instructions):
        yield instruction, trip_count(computation, position) if instruction.opcode == "while" else None


class Flattened:
    """The live operations of one computation, in program order."""

    def __init__(self, computation: Computation, purity: Purity) -> None:
        self.types: list[ArrayType] = []
        self.constants: dict[int, Instruction] = {}
        # Arrays that repeat a smaller one, or count. A stretch makes its own, which is cheaper than being passed one.
        self.expansions: dict[int, Operation] = {}
        self._purity = purity
        self._operations: list[Operation] = []
        arguments = [self._allocate(type_) for type_ in computation.parameter_types]
        self.argument_count = len(self.types)
        self.results = leaves(self._inline(computation, arguments))
        self.operations = self._live_operations()

    def _allocate(self, type_: Type) -> Tree:
        if isinstance(type_, TupleType):
            return tuple(self._allocate(element) for element in type_.elements)
        if isinstance(type_, ArrayType):
            self.types.append(type_)
            return len(self.types) - 1
        return None

    def _inline(self, computation: Computation, arguments: Sequence[Tree]) -> Tree:
        trees: list[Tree] = []
        for instruction, trips in _with_trips(computation):
            operands = tuple(trees[operand] for operand in instruction.operands)
            match instruction.opcode, operands:
                case "parameter", _:
                    trees.append(arguments[instruction.attrs["parameter_number"]])
                case "tuple", _:
                    trees.append(operands)
                case "get-tuple-element", (tuple(elements),):
                    trees.append(elements[instruction.attrs["tuple_index"]])
                case "after-all" | "send-done", _:
                    trees.append(None)
                case "recv", _:  # It only announces the transfer; the core blocks at recv-done.
                    trees.append((None, None, None))
                case "call", _:
                    trees.append(self._inline(instruction.called[0], operands))
                case opcode, (first, *_) if opcode in _PASS_THROUGH:
                    trees.append(first)
                case _:
                    trees.append(self._add(instruction, operands, trips))
        return trees[computation.root]

    def _add(self, instruction: Instruction, operands: tuple[Tree, ...], trips: int | None) -> Tree:
        result = (operands[0], None, None) if instruction.opcode == "send" else self._allocate(instruction.type)
        if instruction.opcode == "constant" and isinstance(result, int):
            self.constants[result] = instruction
        else:
            outputs = () if instruction.opcode == "send" else leaves(result)
            is_pure = self._purity.of_instruction(instruction, trips)
            self._operations.append(Operation(instruction, operands, result, leaves(operands), outputs, is_pure, trips))
            if instruction.opcode in ("broadcast", "iota") and self._size(outputs) > self._size(leaves(operands)):
                self.expansions[outputs[0]] = self._operations[-1]
        return result

    def _size(self, slots: Slots) -> int:
        return sum(self.types[slot].size for slot in slots)

    def _live_operations(self) -> list[Operation]:
        live = set(self.results)
        kept = []
        for operation in reversed(self._operations):
            if not operation.is_pure or not live.isdisjoint(operation.outputs):
                live.update(operation.inputs)
                kept.append(operation)
        return kept[::-1]
