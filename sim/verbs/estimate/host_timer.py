"""Timing a graph's nodes from shapes. Host ops run side by side as their inputs allow, as they do in a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tpusim.devices.cost.network import host_op_seconds
from tpusim.devices.hardware.chips import Chip
from tpusim.devices.hlo.types import ArrayType
from tpusim.tf.graph.calls import CASE_OPS, IF_OPS, WHILE_OPS, called_functions, callee
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Body, Function, Graph, Node, Ref
from tpusim.tf.host.interpreter import FREE_OPS
from tpusim.tf.host.transfers import TRANSFER_OPS
from tpusim.tf.lowering.shapes import UNKNOWN, Known, infer_node
from tpusim.verbs.estimate.host_loops import trip_count
from tpusim.verbs.estimate.priced import Assumed, Launches

_UNTIMED = frozenset({*FREE_OPS, *TRANSFER_OPS, "_Arg", "_XlaMerge", "_XlaRun", "Merge", "Placeholder", "Switch"})


def known_bytes(known: Known, dtype: DType) -> int:
    """A handle, or a tensor of unknown shape, counts as none."""
    if dtype in (DType.RESOURCE, DType.VARIANT) or known.shape.dims is None or not known.shape.is_known:
        return 0
    return ArrayType(dtype.numpy, known.shape.dims).nbytes


def serving_nodes(body: Body) -> set[str]:
    """The nodes that serve a launch while it runs: those that take its program key, or what such a node gave."""
    if not any(node.op == "_Execute" for node in body.nodes):
        return set()
    keys, serving = {node.name for node in body.nodes if node.op == "_ProgramKey"}, set[str]()
    for node in body.nodes:
        if node.op != "_Execute" and any(ref.node in keys or ref.node in serving for ref in node.inputs):
            serving.add(node.name)
    return serving


@dataclass
class Tally:
    """What some nodes cost, from the moment that they may start. Launches take turns on the cores."""

    seconds: float = 0.0
    cores_free_at: float = 0.0
    launches: Launches = field(default_factory=Launches)

    def add(self, other: "Tally", ready_at: float, times: int = 1) -> float:
        """The moment at which it ends."""
        start = max(ready_at, self.cores_free_at) if other.launches else ready_at
        end = start + other.seconds * times
        if other.launches and times:
            self.cores_free_at = end - (other.seconds - other.cores_free_at)
            self.launches.update({priced: count * times for priced, count in other.launches.items()})
        self.seconds = max(self.seconds, end)
        return end


class Timed(NamedTuple):
    outputs: Sequence[Known]
    tally: Tally


class HostTimer:
    def __init__(self, graph: Graph, chip: Chip, assumed: Assumed) -> None:
        self.graph, self._chip, self._assumed = graph, chip, assumed
        self._entered: list[Function] = []

    def body(self, body: Body, nodes: Sequence[Node], given: Mapping[Ref, Known], results: Sequence[Ref]) -> Timed:
        known, ends, tally, serving = dict(given), dict[str, float](), Tally(), serving_nodes(body)
        for node in nodes:
            if node.name in serving:  # Their time is the core's wait for an answer.
                timed = Timed([UNKNOWN] * len(node.dtypes), Tally())
            else:
                timed = self.node(body, node, [known[ref] for ref in node.inputs])
            ready_at = max((ends.get(name, 0.0) for name in node.predecessors), default=0.0)
            ends[node.name] = tally.add(timed.tally, ready_at)
            for slot, output in enumerate(timed.outputs):
                known.setdefault(Ref(node.name, slot), output)
        return Timed([known[ref] for ref in results], tally)

    def node(self, body: Body, node: Node, inputs: Sequence[Known]) -> Timed:
        if function := callee(node, self.graph):
            return self._call(function, inputs)
        if node.op in WHILE_OPS:
            return self._loop(node, inputs)
        if node.op in IF_OPS | CASE_OPS:
            return self._branch(node, inputs)
        outputs = self._infer(body, node, inputs)
        nbytes = sum(map(known_bytes, (*inputs, *outputs), (*map(body.dtype, node.inputs), *node.dtypes)))
        return Timed(outputs, Tally(0.0 if node.op in _UNTIMED else host_op_seconds(nbytes, self._chip)))

    def _infer(self, body: Body, node: Node, inputs: Sequence[Known]) -> Sequence[Known]:
        return infer_node(self.graph, node, inputs)

    def _call(self, function: Function, inputs: Sequence[Known]) -> Timed:
        if function in self._entered:
            self._assumed.loops.append(f"the recursive function '{function.name}'")
            return Timed([UNKNOWN] * len(function.results), Tally())
        self._entered.append(function)
        given = {Ref(argument.name): each for argument, each in zip(function.arguments, inputs, strict=False)}
        timed = self.body(function, function.nodes, given, function.results)
        self._entered.pop()
        return timed

    def _loop(self, node: Node, inputs: Sequence[Known]) -> Timed:
        condition, body = called_functions(node, self.graph)
        if (trips := trip_count(self.graph, condition, body, inputs)) is None:
            self._assumed.loops.append(str(node.origin))
            trips = 1
        # Only what the body passes on as it is keeps its value.
        state = [
            each if _source(body, result) is argument else Known(each.shape, None, each.dtype)
            for each, argument, result in zip(inputs, body.arguments, body.results, strict=True)
        ]
        tally, (outputs, once) = Tally(), self._call(body, state)
        tally.add(once, tally.add(self._call(condition, state).tally, 0.0, trips + 1), trips)
        return Timed(outputs, tally)

    def _branch(self, node: Node, inputs: Sequence[Known]) -> Timed:
        branches, selector = called_functions(node, self.graph), inputs[0].value
        if selector is not None and selector.ndim == 0:
            index = int(not selector) if node.op in IF_OPS else int(selector)
            return self._call(branches[index if 0 <= index < len(branches) else -1], inputs[1:])
        self._assumed.branches.append(str(node.origin))
        outputs, tally = max((self._call(each, inputs[1:]) for each in branches), key=lambda each: each.tally.seconds)
        return Timed([Known(each.shape, None, each.dtype) for each in outputs], tally)


def _source(function: Function, ref: Ref) -> Node:
    node = function.by_name[ref.node]
    while node.op == "Identity":
        node = function.by_name[node.inputs[0].node]
    return node
