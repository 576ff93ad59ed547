"""Which variable a handle stands for, and whether a function may change it."""

from tpusim.tf.graph.calls import WHILE_OPS, called_functions
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Body, Graph, Node, Ref, Shape
from tpusim.tf.graph.ops import make_node
from tpusim.tf.graph.vocabulary import ANONYMOUS, first_argument
from tpusim.tf.passes.clusters import Cluster, Site

_FORWARDING = frozenset({"Identity", "IdentityN", "XlaSharding"})
_READING = frozenset(
    {"ReadVariableOp", "ReadVariableXlaSplitND", "ResourceGather", "ResourceGatherNd", "VarIsInitializedOp"}
    | {"DisableCopyOnRead", "VariableShape"}
)


def temporary_variable(site: Site, name: str, dtype: DType, shape: Shape) -> Ref:
    """A handle that is new each time the body runs. Its value lasts as long as something holds the handle."""
    attrs = {"dtype": dtype, "shape": shape, "shared_name": ANONYMOUS.encode()}
    return Ref(site.add(make_node(site.names.fresh(name), "VarHandleOp", attrs=attrs)).name)


def origin(body: Body, ref: Ref) -> Ref:
    """Where a handle was made or came in. A loop cannot change a handle, so it only passes one on."""
    while (node := body.by_name[ref.node]).op in _FORWARDING or node.op in WHILE_OPS:
        ref = node.inputs[ref.slot]
    return ref


def accesses(body: Body, node: Node, graph: Graph) -> dict[Ref, bool]:
    """The resources that a node uses, by origin, each with whether the node may change it."""
    found: dict[Ref, bool] = {}
    if node.op not in _FORWARDING:
        for ref in dict.fromkeys(ref for ref in node.inputs if body.dtype(ref) is DType.RESOURCE):
            root = origin(body, ref)
            found[root] = found.get(root, False) or _may_write(node, ref, graph)
    return found


def is_written(body: Body, handle: Ref, graph: Graph) -> bool:
    users = (
        n for n in body.nodes if any(body.dtype(r) is DType.RESOURCE and origin(body, r) == handle for r in n.inputs)
    )
    return any(accesses(body, node, graph).get(handle) for node in users)


def _may_write(node: Node, ref: Ref, graph: Graph) -> bool:
    if node.op == "_TPUReplicate":
        cluster = Cluster.of(node, graph)
        names = (name for name, binding in cluster.bindings.items() if ref in binding.refs)
        return any(is_written(cluster.function, Ref(name), graph) for name in names)
    if (first := first_argument(node, graph)) is None:
        return node.op not in _READING
    return any(
        is_written(function, Ref(argument.name), graph)
        for function in called_functions(node, graph)
        for argument, given in zip(function.arguments, node.inputs[first:], strict=True)
        if given == ref
    )
