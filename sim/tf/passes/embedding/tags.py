"""The attributes by which a graph asks for embedding work, and the parts that a step is split into."""

from collections.abc import Iterable
from enum import StrEnum

from tpusim.channels.faults import CompileError
from tpusim.tf.graph.calls import nodes_within
from tpusim.tf.graph.ir import Function, Graph, Node
from tpusim.tf.graph.verify import describe

TAG = "_embedding_pipelining"
SEQUENTIAL = "_sequential"


class Part(StrEnum):
    """In the order in which one step runs them."""

    NON_TPU = "non_tpu"
    FORWARD = "sc_forward"
    CORE = "core_tpu"
    BACKWARD = "sc_backward"


_PARTS = {"forward": Part.FORWARD, "backward": Part.BACKWARD}


def tagged_part(node: Node) -> Part | None:
    return _PARTS.get(node.text(TAG).removesuffix(SEQUENTIAL))


def tagged_nodes(graph: Graph) -> list[Node]:
    nodes = [node for node in graph.all_nodes() if TAG in node.attrs]
    if unknown := [node for node in nodes if not isinstance(node.attrs[TAG], bytes) or not tagged_part(node)]:
        raise CompileError(
            *(
                CompileError.finding(
                    f"{describe(node)} has an unknown {TAG} tag, {node.attrs[TAG]!r}.",
                    remedy=f"write 'forward' or 'backward', with '{SEQUENTIAL}' after it to keep the steps apart.",
                    places=[describe(node)],
                )
                for node in unknown
            )
        )
    return nodes


def first_tagged(functions: Iterable[Function], graph: Graph) -> Node | None:
    """In these functions, or in any that they run. A SparseCore's own op says more to the user than those around it."""
    nodes = [node for function in functions for node in function.nodes]
    nodes += nodes_within(nodes, graph)
    return min((node for node in nodes if TAG in node.attrs), key=lambda node: "Sparse" not in node.op, default=None)
