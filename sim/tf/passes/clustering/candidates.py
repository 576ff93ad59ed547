"""Which nodes may join a cluster. Only the table of ops decides, so no installed extra changes the answer."""

from tpusim.tf.graph.calls import called_functions
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Body, Function, Graph, Node
from tpusim.tf.graph.ops import is_stateful, signature
from tpusim.tf.graph.vocabulary import first_argument
from tpusim.tf.passes.clustering.vocabulary import COMPILE, flag, must_be_constant

READS = frozenset({"ReadVariableOp", "ResourceGather", "VarIsInitializedOp", "VariableShape"})
_UPDATES = (
    *("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"),
    *("ResourceApply", "ResourceScatter", "ResourceStridedSliceAssign"),
)
_SLOW_OR_INACCURATE = ("MatrixInverse", "MatrixSolve", "Qr", "ResizeBilinearGrad", "SelfAdjointEigV2", "Svd")
_SIZED_BY_VALUES = ("DynamicPartition", "ListDiff", "NonMaxSuppressionV3", "Unique", "UniqueV2", "Where")
_NEVER = frozenset(
    {"_Arg", "_Retval", "ControlTrigger", "PlaceholderWithDefault", *_SLOW_OR_INACCURATE, *_SIZED_BY_VALUES}
)
_HOST_TYPES = frozenset({DType.STRING, DType.VARIANT})


class Candidates:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._functions: dict[Function, bool] = {}

    def find(self, body: Body) -> list[Node]:
        graph = self._graph
        constants = must_be_constant(body, graph, lambda source, user: True)
        return [
            node
            for node in body.nodes
            if flag(node, graph, COMPILE) is not False
            and not (node.name in constants and is_stateful(node.op))
            and self._compiles(node, body)
        ]

    def _compiles(self, node: Node, body: Body) -> bool:
        inputs = set(map(body.dtype, node.inputs))
        if node.op in _NEVER or "_scoped_allocator" in node.attrs or "_forward_from" in node.attrs:
            return False
        if not _HOST_TYPES.isdisjoint(inputs.union(node.dtypes)) or DType.RESOURCE in node.dtypes:
            return False
        if node.op not in self._graph.functions and not _has_kernel(node):
            return False
        if DType.RESOURCE in inputs:
            return node.op in READS or node.op.startswith(_UPDATES)
        if is_stateful(node.op) and node.op != "Empty" and first_argument(node, self._graph) is None:
            return False
        return all(map(self._function_compiles, called_functions(node, self._graph)))

    def _function_compiles(self, function: Function) -> bool:
        if function not in self._functions:
            self._functions[function] = all(self._compiles(n, function) for n in function.nodes if n.op != "_Arg")
        return self._functions[function]


def _has_kernel(node: Node) -> bool:
    declared = signature(node.op)
    if declared is None or declared.tpu_types is None:
        return False
    chosen = ((node.attrs.get(name, ()), allowed) for name, allowed in declared.tpu_types.items())
    return all(allowed.issuperset(types if isinstance(types, tuple) else (types,)) for types, allowed in chosen)
