"""Taking out of a cluster the nodes that would cost it a copy to the host or a recompilation."""

from collections.abc import Callable
from dataclasses import replace

from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Body, Graph, Node, Ref
from tpusim.tf.graph.ops import constant_inputs
from tpusim.tf.graph.order import users
from tpusim.tf.passes.clustering.vocabulary import CLUSTER, SHAPE_CONSUMERS, map_host_bodies, must_be_constant
from tpusim.tf.passes.edit import Library, Names, without_attrs

# TensorFlow's kernels for these keep their results in host memory.
_HOST_RESULTS = frozenset({"BroadcastArgs", "BroadcastGradientArgs", "ShapeN"})


def decluster(graph: Graph) -> Graph:
    def in_body(body: Body, library: Library) -> Body:
        body = _copy_host_values(body)
        constants = must_be_constant(body, graph, _are_together)
        # The host computes these, and the cluster is compiled for the result, which has fewer values than its inputs.
        body = _release_roots(body, lambda n: n.name in constants and n.op != "Const" and not n.op.startswith("Xla"))
        return _release_roots(body, lambda node: node.op in SHAPE_CONSUMERS)

    return map_host_bodies(graph, in_body)


def _are_together(first: Node, second: Node) -> bool:
    return CLUSTER in first.attrs and first.attrs[CLUSTER] == second.attrs.get(CLUSTER)


def _release_roots(body: Body, is_wanted: Callable[[Node], bool]) -> Body:
    """Unmark the wanted nodes that have no input from their own cluster."""
    nodes: dict[str, Node] = {}
    for node in body.nodes:
        is_root = CLUSTER in node.attrs and not any(_are_together(node, nodes[name]) for name in node.predecessors)
        nodes[node.name] = without_attrs(node, CLUSTER) if is_root and is_wanted(node) else node
    return replace(body, nodes=tuple(nodes.values()))


def _is_host_edge(source: Node, user: Node, position: int) -> bool:
    gives = source.op in _HOST_RESULTS or user.inputs[position].slot in source.attrs.get("_output_hostmem", ())
    return gives and (position in constant_inputs(user) or position in user.attrs.get("_input_hostmem", ()))


def _copy_host_values(body: Body) -> Body:
    """A value that is made in host memory, and wanted there outside its cluster, is computed again outside."""
    names, consumers = Names(body.by_name), users(body)
    copies: dict[str, str] = {}
    for node in reversed(body.nodes):
        if CLUSTER not in node.attrs or node.op in SHAPE_CONSUMERS or DType.RESOURCE in map(body.dtype, node.inputs):
            continue
        outside = (user for user in consumers[node.name] if user.name in copies or not _are_together(node, user))
        edges = ((user, at) for user in outside for at, ref in enumerate(user.inputs) if ref.node == node.name)
        if any(_is_host_edge(node, *edge) for edge in edges):
            copies[node.name] = names.fresh(f"{node.name}/declustered")
    if not copies:
        return body

    def rewired(node: Node) -> Node:
        def chosen(ref: Ref) -> Ref:
            is_outside = ref.node in copies and not _are_together(body.by_name[ref.node], node)
            return Ref(copies[ref.node], ref.slot) if is_outside else ref

        return replace(node, inputs=tuple(map(chosen, node.inputs)))

    used = {ref.node for ref in getattr(body, "results", ())}.union(getattr(body, "control_results", ()))
    nodes: list[Node] = []
    for node in reversed(body.nodes):
        versions = [node] if node.name in used or node.name not in copies else []
        if node.name in copies:
            versions.append(replace(without_attrs(node, CLUSTER), name=copies[node.name]))
        for version in map(rewired, versions):
            nodes.append(version)
            used.update(version.predecessors)
    return replace(body, nodes=tuple(reversed(nodes)))
