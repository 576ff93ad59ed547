"""A graph as it would be with soft placement, to see what else is wrong with one that has unsupported ops."""

from dataclasses import replace
from typing import TypeVar

from tpusim.tf.graph.ir import Body, Graph

AUTOMATIC_HOST_COMPUTE = "outside_compilation_auto"  # How the names of the transfers that this adds begin.
_Body = TypeVar("_Body", bound=Body)


def allow_soft_placement(graph: Graph) -> Graph:
    return replace(_softened(graph), functions={name: _softened(each) for name, each in graph.functions.items()})


def _softened(body: _Body) -> _Body:
    nodes = (
        replace(node, attrs={**node.attrs, "allow_soft_placement": True}) if node.op == "TPUReplicateMetadata" else node
        for node in body.nodes
    )
    return replace(body, nodes=tuple(nodes))
