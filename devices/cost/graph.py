"""A computation as a graph of arrays, with tuples, calls and dead code gone."""

from collections.abc import Iterator, Sequence

from tpusim.devices.cost.layout import padded_bytes
from tpusim.devices.cost.node import Node
from tpusim.devices.cost.relayout import mark_relayouts, pin_layouts
from tpusim.devices.cost.rewrites import rewrite
from tpusim.devices.hardware.chips import Chip
from tpusim.devices.hlo.inlining import STRUCTURE, inline
from tpusim.devices.hlo.ir import COLLECTIVES, TRANSFERS, Computation, Instruction
from tpusim.devices.hlo.loops import trip_count
from tpusim.devices.hlo.types import ArrayType, Tree, Type, flatten, tree_of

_EFFECTS = COLLECTIVES | TRANSFERS


class Graph:
    """`nodes` are in program order. `known` shares the graphs of computations that are called more than once."""

    def __init__(self, computation: Computation, chip: Chip, known: dict[Computation, "Graph"] | None = None) -> None:
        self.chip = chip
        self._known = {} if known is None else known
        self._sizes: dict[ArrayType, tuple[int, int]] = {}
        self.effects: list[Node] = []
        self.nodes: list[Node] = []
        parameters = (computation.instructions[position] for position in computation.parameters)
        arguments = [self._add_arrays(each, "parameter", each.type, ()) for each in parameters]
        self.parameters = list(self.nodes)
        self.results: list[Node] = flatten(
            inline(computation, arguments, self._add_operation, STRUCTURE - {"opt-barrier"})
        )
        self._link_live_nodes()
        if rewrite(self.nodes, set(self.results)):
            self._link_live_nodes()
        pin_layouts(self.nodes, set(self.results), chip)
        if known is None:  # Only the entry computation's parameters come in layouts that are already chosen.
            mark_relayouts(self.nodes, chip)

    def _add(self, instruction: Instruction, opcode: str, type_: Type | None, inputs: Sequence[Node]) -> Node:
        node = Node(instruction, opcode, inputs)
        if isinstance(type_, ArrayType):
            if (sizes := self._sizes.get(type_)) is None:
                sizes = self._sizes[type_] = type_.size, padded_bytes(type_, self.chip)
            node.type, (node.size, node.nbytes) = type_, sizes
        self.nodes.append(node)
        return node

    def _add_arrays(self, instruction: Instruction, opcode: str, type_: Type, inputs: Sequence[Node]) -> Tree[Node]:
        return tree_of(type_, lambda each: self._add(instruction, opcode, each, inputs))

    def _add_operation(self, instruction: Instruction, operands: list[Tree[Node]], owner: Computation) -> Tree[Node]:
        opcode, type_ = instruction.opcode, instruction.type
        if opcode == "opt-barrier":  # Nothing may read any of its arrays before all are ready.
            barrier = self._add(instruction, opcode, None, flatten(operands[0]))
            copies = (self._add(instruction, "copy", each.type, (each, barrier)) for each in barrier.inputs)
            return _refill(operands[0], copies)
        if opcode == "while":
            return self._add_loop(instruction, operands[0], trip_count(owner, instruction))
        inputs = [each for each in operands if isinstance(each, Node)]
        if len(inputs) != len(operands):
            inputs = flatten(tuple(operands))
        node = self._add(instruction, opcode, type_, inputs)
        if instruction.called or opcode in _EFFECTS:
            self._link_control(node)
        if node.type is not None:
            if opcode in ("reduce", "broadcast") and node.size == inputs[0].size:
                node.opcode = "reshape"
            return node
        if opcode == "send":
            return None
        tree = self._add_arrays(instruction, "part", type_, (node,))
        node.parts = flatten(tree)
        return tree

    def _link_control(self, node: Node) -> None:
        called = node.instruction.called
        if node.opcode in ("while", "conditional"):
            for each in called:
                if each not in self._known:
                    self._known[each] = Graph(each, self.chip, self._known)
            node.called = [self._known[each] for each in called]
        if node.opcode in _EFFECTS or any(each.effects for each in node.called):
            self.effects.append(node)

    def _add_loop(self, instruction: Instruction, state: Tree[Node], trips: int | None) -> Tree[Node]:
        """The loop gets a part for each array that it changes. The others come out as they went in."""
        loop = self._add(instruction, "while", None, flatten(state))
        loop.trips = trips
        self._link_control(loop)
        body, condition = loop.called
        changed = [before is not after for before, after in zip(body.parameters, body.results, strict=True)]
        arrays = [
            self._add(_maker(result), "part", each.type, (loop,)) if changes else each
            for each, result, changes in zip(loop.inputs, body.results, changed, strict=True)
        ]
        loop.parts = [each for each, changes in zip(arrays, changed, strict=True) if changes]
        # What it changes comes first, in the order of the parts.
        passed = list(zip(loop.inputs, changed, body.parameters, condition.parameters, strict=True))
        inputs = loop.inputs = [each for each, changes, _, _ in passed if changes]
        for array, changes, *inside in passed:
            if not changes and any(parameter.users for parameter in inside):
                # The compiler moves a broadcast into the loop that reads it, where it is fused.
                inputs.append(source := _before_broadcast(array))
                for parameter in inside:
                    parameter.nbytes = min(parameter.nbytes, source.nbytes)
        return _refill(state, iter(arrays))

    def _link_live_nodes(self) -> None:
        live = {*self.parameters, *self.results, *self.effects}
        for node in self.nodes:
            node.users.clear()
        for node in reversed(self.nodes):
            if node in live:
                for source in node.inputs:
                    if not source.users or source.users[-1] is not node:
                        source.users.append(node)
                        live.add(source)
        self.nodes = [node for node in self.nodes if node in live]


def _maker(result: Node) -> Instruction:
    """What a user would say made a loop's result. For a stack of values, that is what made each value."""
    node = result.inputs[1] if result.opcode == "dynamic-update-slice" else result
    while node.opcode == "reshape":
        node = node.inputs[0]
    return (result if node.opcode == "parameter" else node).instruction


def _before_broadcast(node: Node) -> Node:
    while node.opcode == "broadcast":
        node = node.inputs[0]
    return node


def _refill(tree: Tree[Node], nodes: Iterator[Node]) -> Tree[Node]:
    if isinstance(tree, tuple):
        return tuple(_refill(branch, nodes) for branch in tree)
    return tree and next(nodes)
