"""One function, or the main graph, while its ops are turned into nodes."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tpusim.tf.dialect.operations import Operation, Value
from tpusim.tf.graph.ir import Function, Node, Ref
from tpusim.tf.graph.loop_frames import without_frames
from tpusim.tf.graph.order import sort_nodes
from tpusim.tf.graph.vocabulary import CLUSTER
from tpusim.tf.mlir.constants import with_constants_beside_their_users
from tpusim.tf.mlir.effects import Effects, Order
from tpusim.tf.mlir.launches import Joining
from tpusim.tf.mlir.replicas import Replica
from tpusim.tf.passes.edit import AnyBody, Library, Names, outputs, unique

_TOKENS, _FIRST_TOKEN = "_xla_token_input_nodes", b"_xla_token_arg_node"


@dataclass(frozen=True)
class Context:
    """What the ops around an op say of it."""

    order: Order = field(default_factory=Order)
    waits: tuple[str, ...] = ()
    device: str = ""
    replica: Replica | None = None
    beside: Hashable = None  # Stands for the parallel_execute that it is in.
    on_core: bool = False
    exported: Mapping[Operation, Replica] = field(default_factory=dict)


class _Launch(NamedTuple):
    cluster: Operation
    function: Function
    attrs: Mapping[str, Any]
    replicas: int
    parts: dict[int, str]  # By replica.


class Scope:
    def __init__(self, around: Operation, reserved: Iterable[str] = ()) -> None:
        """An op inside `around` that has a name of its own gets it, unless that is reserved."""
        self.nodes: dict[str, Node] = {}
        self.added: list[str] = []
        self.values: dict[Value, Ref] = {}
        self.tokens: dict[Value, tuple[str, ...]] = {}  # What a value's users wait for, beyond the value.
        self.must_run: list[str] = []
        taken = list(reserved)
        self._labels = {each.label for each in around.walk()} - {*taken, ""}
        self.names = Names([*taken, *self._labels])
        self._launches: dict[Hashable, _Launch] = {}
        self._key_owners: dict[str, Hashable] = {}  # The launch of each placeholder for a program key.
        self._new_keys: dict[Hashable, list[str]] = {}  # By parallel_execute, those since its latest launch.
        self._latest_launch: dict[Hashable, Hashable] = {}
        self._launch_counts = Counter[Hashable]()
        self._clusters_before: dict[str, frozenset[str]] = {}
        self._transfers: dict[bytes, str] = {}
        self._stems: dict[Operation, str] = {}  # What the replicas' copies of an op are named after.

    def name_for(self, operation: Operation, context: Context) -> str:
        wanted = operation.label or operation.text("_xla_original_oc_node_name")
        wanted = wanted or operation.name.partition(".")[2].lstrip("_")
        if context.replica and context.replica.group.count > 1 and "_parallel_execution_ids" not in operation.attrs:
            if operation not in self._stems:
                self._stems[operation] = self._claim(wanted)
            return self.names.fresh(f"{self._stems[operation]}/R{context.replica.number}")
        return self._claim(wanted)

    def _claim(self, name: str) -> str:
        if name not in self._labels:
            return self.names.fresh(name)
        self._labels.remove(name)
        return name

    def refs(self, values: Iterable[Value]) -> tuple[Ref, ...]:
        return tuple(self.values[each] for each in values if not each.type.is_control)

    def controls(self, values: Iterable[Value]) -> tuple[str, ...]:
        return unique(name for each in values for name in self.tokens.get(each, ()))

    def bind(self, values: Sequence[Value], refs: Sequence[Ref], done: Iterable[str] = ()) -> None:
        """A control token among the values stands for the nodes in `done`."""
        self.values.update(zip((each for each in values if not each.type.is_control), refs, strict=True))
        self.tokens.update((each, tuple(done)) for each in values if each.type.is_control)

    def put(self, node: Node) -> Ref:
        self.nodes[node.name] = node
        self.added.append(node.name)
        return Ref(node.name)

    def add(self, node: Node, operation: Operation, context: Context, effects: Effects) -> None:
        """The node stands for the operation, and takes its turn among the effects."""
        tag = node.text(CLUSTER)
        earlier = (name for name in context.order.waits(effects) if not self._must_follow(name, tag))
        node = self._after_its_tokens(node)
        control = unique((*node.control, *context.waits, *self.controls(operation.operands), *earlier))
        self.put(node := replace(node, control=control))
        context.order.record(node.name, effects)
        self.bind(operation.results, outputs(node), [node.name])
        before = frozenset({tag} - {""}).union(*(self._clusters_before.get(name, ()) for name in node.predecessors))
        if before:
            self._clusters_before[node.name] = before

    def _must_follow(self, name: str, cluster: str) -> bool:
        """A cluster runs as one, so an op among its ops that needs one of them comes after them all."""
        return cluster in self._clusters_before.get(name, ()) and self.nodes[name].text(CLUSTER) != cluster

    def _after_its_tokens(self, node: Node) -> Node:
        """A token names a node, and most names do not survive in MLIR."""
        if _TOKENS in node.attrs:
            found = unique(self._transfers[each] for each in node.attrs[_TOKENS] if each in self._transfers)
            tokens = (_FIRST_TOKEN, *(name.encode() for name in found))
            node = replace(node, attrs={**node.attrs, _TOKENS: tokens}, control=(*node.control, *found))
            self._transfers[node.attrs.get("_xla_original_oc_node_name", node.name.encode())] = node.name
        return node

    def launch_of(self, cluster: Operation, context: Context) -> Hashable:
        """The same for each replica's copy of the cluster."""
        if context.replica is None:
            return cluster
        family = context.replica.group, cluster.text("_replication_info")
        self._launch_counts[family, context.replica.number] += 1
        return family, self._launch_counts[family, context.replica.number]

    def function_of(self, launch: Hashable) -> Function | None:
        return self._launches[launch].function if launch in self._launches else None

    def add_part(
        self, launch: Hashable, part: str, cluster: Operation, function: Function, attrs: Mapping[str, Any], at: Context
    ) -> None:
        count, number = (at.replica.group.count, at.replica.number) if at.replica else (1, 0)
        self._launches.setdefault(launch, _Launch(cluster, function, attrs, count, {})).parts[number] = part
        if at.beside is not None:
            self._latest_launch[at.beside] = launch
            self._key_owners |= dict.fromkeys(self._new_keys.pop(at.beside, ()), launch)

    def add_key(self, name: str, context: Context) -> None:
        """It belongs to the next launch in its parallel_execute, or else to the last."""
        self._new_keys.setdefault(context.beside, []).append(name)
        if context.beside in self._latest_launch:
            self._key_owners[name] = self._latest_launch[context.beside]

    def finish(self, body: AnyBody, library: Library) -> AnyBody:
        """`body` with these nodes."""
        nodes = tuple(self.nodes.values())
        if any(node.op == "Enter" for node in nodes):
            outside, functions = without_frames(nodes, library.functions)
            nodes = sort_nodes(outside)
            for function in functions.values():
                library.names.fresh(library.put(function).name)
        body = with_constants_beside_their_users(replace(body, nodes=nodes), self.names)
        if not self._launches:
            return body
        joining, names = Joining(body, library), {}
        for launch, (cluster, function, attrs, count, parts) in self._launches.items():
            if len(parts) != count:
                raise cluster.error(f"is there for {len(parts)} of its {count} replicas")
            replicas = [body.by_name[parts[number]] for number in range(count)]
            if len({(len(part.inputs), part.dtypes) for part in replicas}) > 1:
                raise cluster.error("differs between its replicas, which share one program")
            tag = cluster.text("_replication_info") or cluster.text(CLUSTER) or "cluster"
            names[launch] = joining.join(tag, function, replicas, attrs)
        for key, launch in self._key_owners.items():
            joining.give_key(key, names[launch])
        return joining.finish(body)
