"""The bridge reads a cluster's variables before it and writes them after it, and merges the three only at its very end.

Doing the same keeps the weights on the cores, so a module costs what its graph does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Body, Function, Graph, Node, Ref
from tpusim.tf.graph.ops import make_node
from tpusim.tf.graph.order import ancestors, descendants, users
from tpusim.tf.graph.vocabulary import PARTITIONED_INPUTS, PARTITIONED_OUTPUTS
from tpusim.tf.passes.clusters import Binding, Cluster, Kind, map_bodies
from tpusim.tf.passes.edit import Library, Names, Rewiring, argument, outputs, prune, with_arguments, with_control


def keep_variables_on_cores(graph: Graph) -> Graph:
    def in_body(body: Body, library: Library) -> Body:
        for name in [node.name for node in body.nodes if node.op == "_TPUReplicate"]:
            body = _Merging(body, Cluster.of(body.by_name[name], library.graph)).run(library)
        return body

    ops = {node.op for node in graph.all_nodes()}
    return map_bodies(graph, in_body) if {"_TPUReplicate", "ReadVariableOp"} <= ops else graph


class _Access(NamedTuple):
    """One replica's read or write of a variable. With a marker, there is one for each core's piece."""

    nodes: Sequence[Node]
    marker: Node | None = None

    @property
    def variable(self) -> tuple[object, ...]:
        layout = map(self.marker.attrs.get, ("partition_dim", "partition_dims")) if self.marker else ()
        return *(node.inputs[0] for node in self.nodes), *layout


def _variables(accesses: Sequence[_Access]) -> tuple[object, ...]:
    """By replica, or the one that they share."""
    found = tuple(each.variable for each in accesses)
    return found[:1] if len(set(found)) == 1 else found


class _Merging:
    def __init__(self, body: Body, cluster: Cluster) -> None:
        self._body, self._cluster, self._users = body, cluster, users(body)
        self._before = ancestors(body.by_name, [cluster.name])
        self._after = descendants(body.nodes, [cluster.name])
        self._returned = set(body.results) if isinstance(body, Function) else set()
        self._moved: dict[str, Node] = {}  # Into the cluster.
        self._markers: dict[str, Node] = {}  # They now join handles, and keep their names.

    def run(self, library: Library) -> Body:
        cluster, function = self._cluster, self._cluster.function
        names, bindings = Names(function.by_name), dict(cluster.bindings)
        arguments, reads = list[Node](), dict[str, Node]()
        handles: dict[tuple[object, ...], Ref] = {}
        for node in function.arguments:
            accesses = self._reads(bindings[node.name].refs)
            if not accesses or (variables := _variables(accesses)) in handles:
                arguments.append(node)
                continue
            refs, first = tuple(map(self._handle, accesses))[: len(variables)], accesses[0].nodes[0]
            handle = argument(names.fresh(self._name(first.inputs[0])), DType.RESOURCE)
            arguments.append(handle)
            handles[variables] = Ref(handle.name)
            bindings[handle.name] = Binding(Kind.REPLICATED if len(refs) > 1 else Kind.VARIABLE, refs)
            attrs = {"dtype": node.dtypes[0]}
            reads[node.name] = make_node(node.name, first.op, [Ref(handle.name)], attrs, source=first.source)
            self._moved |= {each.name: each for access in accesses for each in access.nodes}
        if not reads:
            return self._body
        writes, kept = [], []
        for index, ref in enumerate(function.results):
            if (accesses := self._writes(cluster.result(index))) and (variables := _variables(accesses)) in handles:
                first, inputs = accesses[0].nodes[0], (handles.pop(variables), ref)
                writes.append(replace(first, name=names.fresh(first.op), inputs=inputs, control=(*reads,), device=""))
                self._moved |= {each.name: each for nodes, marker in accesses for each in (*nodes, marker) if each}
            else:
                kept.append(index)
        nodes = (*(reads.get(node.name, node) for node in function.nodes), *writes)
        function = replace(function, nodes=nodes, results=tuple(function.results[index] for index in kept))
        earlier = self._before - {cluster.name}  # A write may wait for the cluster itself.
        waits = (name for each in self._moved.values() for name in each.control if name in earlier)
        function = prune(with_arguments(function, arguments), library.graph)
        return self._rewired(Cluster(with_control(cluster.node, waits), function, bindings), kept, library)

    def _rewired(self, merged: Cluster, kept: Sequence[int], library: Library) -> Body:
        rewiring = Rewiring(controls=dict.fromkeys(self._moved, (merged.name,)))
        for new, old in enumerate(kept):
            rewiring.values.update(zip(self._cluster.result(old), merged.result(new), strict=True))
        node = merged.store(library)
        changed = {node.name: replace(node, control=tuple(name for name in node.control if name not in self._moved))}
        changed |= self._markers
        staying = (each for each in self._body.nodes if each.name not in self._moved)
        return rewiring.finish(self._body, (changed.get(each.name) or rewiring.apply(each) for each in staying))

    def _name(self, handle: Ref) -> str:
        source = self._body.source(handle)
        return source.text("shared_name").removesuffix("/variable") or source.name

    def _handle(self, access: _Access) -> Ref:
        handles = tuple(node.inputs[0] for node in access.nodes)
        if (marker := access.marker) is None:
            return handles[0]
        attrs: Mapping[str, object] = {**marker.attrs, "T": DType.RESOURCE, "_output_shapes": ()}
        self._markers[marker.name] = make_node(marker.name, marker.op, handles, attrs, source=marker.source)
        return Ref(marker.name)

    def _reads(self, refs: Sequence[Ref]) -> list[_Access]:
        """Of the variables whose values these are, if each read can wait until the cluster starts."""
        accesses = []
        for ref in refs:
            source = self._body.by_name[ref.node]
            is_marker = source.op in PARTITIONED_INPUTS and not source.control
            nodes = [self._body.by_name[each.node] for each in source.inputs] if is_marker else [source]
            is_passed_once = sum(ref in each.refs for each in self._cluster.bindings.values()) == 1
            if not is_passed_once or not self._serves_only(source, self._cluster.name):
                return []
            if any(
                each.op != "ReadVariableOp" or (is_marker and not self._serves_only(each, ref.node)) for each in nodes
            ):
                return []
            accesses.append(_Access(nodes, source if is_marker else None))
        return accesses

    def _serves_only(self, node: Node, name: str) -> bool:
        """No other node has its value, and those that wait for it come after the cluster."""
        others = (user for user in self._users[node.name] if user.name != name)
        return Ref(node.name) not in self._returned and all(
            Ref(node.name) not in user.inputs and user.name in self._after for user in others
        )

    def _takers(self, ref: Ref) -> list[Node]:
        return [user for user in dict.fromkeys(self._users[ref.node]) if ref in user.inputs]

    def _writes(self, refs: Sequence[Ref]) -> list[_Access]:
        """Of these results to variables, if nothing else uses them or has to come first."""
        if not any(self._takers(ref) or ref in self._returned for ref in refs[1:]):
            refs = refs[:1]  # Of a variable that they share, the first replica's value is kept.
        accesses = []
        for ref in refs:
            takers = self._takers(ref)
            marker = takers[0] if len(takers) == 1 and takers[0].op in PARTITIONED_OUTPUTS else None
            pieces = outputs(marker) if marker else [ref]
            found = [self._takers(piece) for piece in pieces]
            if not self._returned.isdisjoint((ref, *pieces)) or any(len(each) != 1 for each in found):
                return []
            accesses.append(_Access([node for (node,) in found], marker))
        own = {node.name: node for each in accesses for node in each.nodes}
        earlier = (name for node in own.values() for name in (node.inputs[0].node, *node.control))
        is_free = all(name in self._before or name in self._moved or name in own for name in earlier)
        return accesses if is_free and all(node.op == "AssignVariableOp" for node in own.values()) else []
