"""MLIR merges equal constants whatever their attributes, so one that is marked for a cluster may serve any op."""

from dataclasses import replace

from tpusim.tf.graph.ir import Function, Node, Ref
from tpusim.tf.graph.vocabulary import CLUSTER, LABEL
from tpusim.tf.passes.edit import AnyBody, Names, with_attrs, without_attrs

_Place = tuple[bytes | None, bytes | None]  # The cluster, and the outside compilation within it.
_NOWHERE: _Place = (None, None)


def with_constants_beside_their_users(body: AnyBody, names: Names) -> AnyBody:
    marked = {n.name: n for n in body.nodes if n.op == "Const" and _place(n) != _NOWHERE and not n.control}
    if not marked:
        return body
    copies: dict[str, dict[_Place, Node]] = {name: {} for name in marked}

    def at(place: _Place, ref: Ref) -> Ref:
        if ref.node not in marked:
            return ref
        if place not in (own := copies[ref.node]):
            own[place] = _moved(marked[ref.node], place, names.fresh(ref.node) if own else ref.node)
        return Ref(own[place].name)

    def rewired(node: Node) -> Node:
        if marked.keys().isdisjoint(ref.node for ref in node.inputs):
            return node
        is_exit = node.op == "TPUReplicatedOutput"  # It takes its value from inside a cluster.
        place = _place(marked[node.inputs[0].node] if is_exit else node)
        return replace(node, inputs=tuple(at(place, ref) for ref in node.inputs))

    nodes = list(map(rewired, body.nodes))
    if isinstance(body, Function):
        body = replace(body, results=tuple(at(_NOWHERE, ref) for ref in body.results))
    return replace(body, nodes=tuple(each for node in nodes for each in copies.get(node.name, {}).values() or [node]))


def _place(node: Node) -> _Place:
    return node.attrs.get(CLUSTER), node.attrs.get(LABEL)


def _moved(constant: Node, place: _Place, name: str) -> Node:
    marks = {key: mark for key, mark in zip((CLUSTER, LABEL), place, strict=True) if mark is not None}
    device = constant.device if place == _place(constant) else ""
    return replace(with_attrs(without_attrs(constant, CLUSTER, LABEL), marks), name=name, device=device)
