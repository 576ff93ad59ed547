"""Outside a `tf_executor.graph` there are no control edges: ops that touch the same state run in the order written."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from tpusim.devices.common.walks import reachable
from tpusim.tf.graph.calls import has_state, with_inner_nodes
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Graph, Node, Ref
from tpusim.tf.graph.vocabulary import HOST_TRANSFERS, PARTITIONED_INPUTS, VARIABLE_READS, first_argument

# What is touched, and whether it is changed.
Effects = dict[tuple[Hashable, ...], bool]

CORES = ("cores",)
EXECUTE_OPS = ("TPUExecute", "TPUExecuteAndUpdateVariables")
PASS_HANDLES_ON = ("Identity", "TPUReplicatedInput", *PARTITIONED_INPUTS)

_ANY_RESOURCE = ("resource",)
_TAKE_ELEMENTS = ("DatasetToSingleElement", "DatasetToTFRecord", "ReduceDataset")
_TOUCH_NOTHING = (
    *("IdentityN", "VarHandleOp", "_Arg", "_TPUCompileMlir", "_XlaCompileMlirPlaceholderProgramKey"),
    *PASS_HANDLES_ON,
)


def effects_of(node: Node, nodes: Mapping[str, Node], graph: Graph) -> Effects:
    """Of a node among `nodes`, with all that it runs. A dataset's functions run when its elements are taken."""
    effects = _own_effects(node, nodes, graph)
    if any(_variants(node, nodes)) and any(each.op in _TAKE_ELEMENTS for each in with_inner_nodes(node, graph)):
        for name in reachable(_variants(node, nodes), lambda name: _variants(nodes[name], nodes)):
            stage = nodes[name]
            inherited = {_ANY_RESOURCE: True} if stage.op == "_Arg" else _own_effects(stage, nodes, graph)
            effects |= {key: writes or effects.get(key, False) for key, writes in inherited.items()}
    return effects


def _variants(node: Node, nodes: Mapping[str, Node]) -> list[str]:
    return [ref.node for ref in node.inputs if nodes[ref.node].dtypes[ref.slot] is DType.VARIANT]


def _own_effects(node: Node, nodes: Mapping[str, Node], graph: Graph) -> Effects:
    effects: Effects = {}
    writes = None
    for each in with_inner_nodes(node, graph):
        if each.op in _TOUCH_NOTHING or first_argument(each, graph) is not None:
            if each.op == "VarHandleOp" and each is not node:
                effects[_variable(each)] = True
        elif each.op in (*EXECUTE_OPS, "_TPUReplicate"):
            effects[CORES] = writes = True
        elif each.op in HOST_TRANSFERS:
            effects["channel", each.op.removesuffix("V2"), each.text("key")] = True
        elif each.op.startswith(("InfeedEnqueue", "OutfeedDequeue")):
            effects["feed", each.op.startswith("Infeed"), each.device, each.attrs.get("device_ordinal")] = True
        elif has_state(each, graph):
            writes = writes or each.op not in VARIABLE_READS
            if not any(word in each.op for word in ("Variable", "Resource", "VarIs")):
                effects["anything else",] = True
    return effects if writes is None else resource_effects(node.inputs, nodes, writes) | effects


def resource_effects(refs: Iterable[Ref], nodes: Mapping[str, Node], writes: bool) -> Effects:
    handles = (ref for ref in refs if nodes[ref.node].dtypes[ref.slot] is DType.RESOURCE)
    return {key: writes for ref in handles for key in _resources(ref, nodes)}


def _resources(ref: Ref, nodes: Mapping[str, Node]) -> Iterator[tuple[Hashable, ...]]:
    pending = [ref]
    while pending:
        node = nodes[pending.pop().node]
        if node.op in PASS_HANDLES_ON:
            pending += node.inputs
        else:
            yield _variable(node) if node.op == "VarHandleOp" else _ANY_RESOURCE


def _variable(handle: Node) -> tuple[Hashable, ...]:
    return *_ANY_RESOURCE, handle.text("container"), handle.text("shared_name") or handle.name


class Order:
    """For each piece of state, the nodes that last changed it and those that have read it since."""

    def __init__(self) -> None:
        self._writers: dict[tuple[Hashable, ...], list[str]] = {}
        self._readers: dict[tuple[Hashable, ...], list[str]] = {}

    def waits(self, effects: Effects) -> Iterator[str]:
        for key, writes in effects.items():
            for other in self._aliases(key):
                yield from self._writers.get(other, ())
                yield from self._readers.get(other, ()) if writes else ()

    def _aliases(self, key: tuple[Hashable, ...]) -> Sequence[tuple[Hashable, ...]]:
        if key == _ANY_RESOURCE:
            return [other for other in {**self._writers, **self._readers} if other[:1] == key]
        return (key, _ANY_RESOURCE) if key[:1] == _ANY_RESOURCE else (key,)

    def record(self, name: str, effects: Effects) -> None:
        for key, writes in effects.items():
            if writes:
                self._writers[key], self._readers[key] = [name], []
            else:
                self._readers.setdefault(key, []).append(name)

    def fork(self) -> "Order":
        """For one of several branches that run side by side."""
        other = Order()
        other._writers = dict(self._writers)
        other._readers = {key: names.copy() for key, names in self._readers.items()}
        return other

    def join(self, forks: Sequence["Order"]) -> None:
        self._writers = _merged(each._writers for each in forks)
        self._readers = _merged(each._readers for each in forks)

    def last(self) -> list[str]:
        """Every effect has happened once these have."""
        return [name for names in (*self._writers.values(), *self._readers.values()) for name in names]


def _merged(tables: Iterable[Mapping[tuple[Hashable, ...], list[str]]]) -> dict[tuple[Hashable, ...], list[str]]:
    merged: dict[tuple[Hashable, ...], dict[str, None]] = {}
    for table in tables:
        for key, names in table.items():
            merged.setdefault(key, {}).update(dict.fromkeys(names))
    return {key: list(names) for key, names in merged.items()}
