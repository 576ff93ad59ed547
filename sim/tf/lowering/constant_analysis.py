"""Which arguments of a function must be known at compile time, found backwards from the ops that need them."""

from tpusim.tf.graph.calls import CASE_OPS, IF_OPS, WHILE_OPS, called_functions, callee
from tpusim.tf.graph.ir import Function, Graph, Node, Ref
from tpusim.tf.graph.ops import constant_inputs

_READ_ONLY_SHAPES = ("OnesLike", "Rank", "Shape", "ShapeN", "Size", "VariableShape", "ZerosLike")


def forwarded_argument(graph: Graph, function: Function, result: int, callers: tuple[Function, ...] = ()) -> int | None:
    """The argument that a result merely passes on, if there is one."""
    if function in callers or result >= len(function.results):
        return None
    ref = function.results[result]
    while (node := function.by_name[ref.node]).op != "_Arg":
        slot = ref.slot if node.op in ("Identity", "IdentityN", "Snapshot", "StopGradient") else None
        if node.op in WHILE_OPS:
            if forwarded_argument(graph, called_functions(node, graph)[1], ref.slot, (*callers, function)) == ref.slot:
                slot = ref.slot
        elif called := callee(node, graph):
            slot = forwarded_argument(graph, called, ref.slot, (*callers, function))
        if slot is None:
            return None
        ref = node.inputs[slot]
    return function.arguments.index(node)


def constant_arguments(graph: Graph, function: Function) -> frozenset[int]:
    """The arguments whose values, not just types, `lower_function` needs."""
    return ConstantAnalysis(graph).arguments_needed(function, frozenset())


class ConstantAnalysis:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._found: dict[tuple[Function, frozenset[int]], frozenset[int]] = {}

    def arguments_needed(self, function: Function, results: frozenset[int]) -> frozenset[int]:
        found = self._found
        if (function, results) not in found:
            found[function, results] = frozenset()  # What a recursive call sees.
            needed = {function.results[index] for index in results}
            for node in reversed(function.nodes):
                slots = frozenset(slot for slot in range(len(node.dtypes)) if Ref(node.name, slot) in needed)
                needed.update(node.inputs[index] for index in self.inputs_needed(node, slots))
            found[function, results] = frozenset(i for i, n in enumerate(function.arguments) if Ref(n.name) in needed)
        return found[function, results]

    def inputs_needed(self, node: Node, slots: frozenset[int]) -> frozenset[int]:
        """The inputs that are needed at compile time, if the outputs in `slots` are."""
        graph = self._graph
        if called := callee(node, graph):
            return self.arguments_needed(called, slots)
        if node.op in IF_OPS | CASE_OPS:
            inner = {1 + i for branch in called_functions(node, graph) for i in self.arguments_needed(branch, slots)}
            return frozenset(inner | {0} if slots else inner)
        if node.op in WHILE_OPS:
            condition, body = called_functions(node, graph)
            wanted = slots | self.arguments_needed(condition, frozenset()) | self.arguments_needed(body, frozenset())
            return frozenset(index for index in wanted if forwarded_argument(graph, body, index) == index)
        if node.op in ("IdentityN", "_Arg"):
            return slots if node.inputs else frozenset()
        if slots and node.op not in _READ_ONLY_SHAPES:
            return frozenset(range(len(node.inputs)))
        return frozenset(constant_inputs(node))
