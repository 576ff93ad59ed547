"""The two passes that come before marking, when auto-clustering is on."""

from dataclasses import replace

from tpusim.tf.graph.ir import Body, Graph, Node, Ref
from tpusim.tf.graph.order import users
from tpusim.tf.passes.clustering.vocabulary import INTERNAL_SCOPE, map_host_bodies
from tpusim.tf.passes.edit import Library, Names, with_attrs

_CLONED_ELEMENTS_MAX = 15


def clone_constants(graph: Graph) -> Graph:
    """Give each user its own copy of a small constant, which would otherwise tie unrelated clusters together."""

    def in_body(body: Body, library: Library) -> Body:
        names, nodes = Names(body.by_name), list[Node]()
        uses_left = {
            name: len(each)
            for name, each in users(body).items()
            if body.by_name[name].op == "Const" and body.by_name[name].attrs["value"].size <= _CLONED_ELEMENTS_MAX
        }

        def own(ref: Ref) -> Ref:
            if uses_left.get(ref.node, 0) <= 1:
                return ref
            uses_left[ref.node] -= 1
            nodes.append(replace(body.by_name[ref.node], name=names.fresh(f"{ref.node}/clone")))
            return Ref(nodes[-1].name)

        for node in body.nodes:
            inputs = tuple(map(own, node.inputs))
            nodes.append(node if inputs == node.inputs else replace(node, inputs=inputs))
        return replace(body, nodes=tuple(nodes))

    return map_host_bodies(graph, in_body)


def scope_stages(graph: Graph) -> Graph:
    """Give what leads to each Stage, and what follows each Unstage, a scope of its own, so that they can overlap."""

    def in_body(body: Body, library: Library) -> Body:
        ends = [node for node in body.nodes if node.op in ("Stage", "Unstage")]
        if not ends:
            return body
        leads_to = {node.name: {number} for number, node in enumerate(ends) if node.op == "Stage"}
        follows = {node.name: {number} for number, node in enumerate(ends) if node.op == "Unstage"}
        for node in body.nodes:
            follows.setdefault(node.name, set()).update(*(follows[name] for name in node.predecessors))
        for node in reversed(body.nodes):
            for name in node.predecessors:
                leads_to.setdefault(name, set()).update(leads_to.get(node.name, ()))

        def scoped(node: Node) -> Node:
            added = [f"_{number}" for number in sorted(follows[node.name].union(leads_to.get(node.name, ())))]
            scope = "&".join(filter(None, [node.text(INTERNAL_SCOPE), *added]))
            return with_attrs(node, {INTERNAL_SCOPE: scope.encode()}) if added else node

        return replace(body, nodes=tuple(map(scoped, body.nodes)))

    return map_host_bodies(graph, in_body)
