"""Compiling a graph's clusters from inferred shapes, without running anything."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tpusim.channels.faults import CompileError
from tpusim.channels.findings import Finding
from tpusim.devices.hlo.types import Array, ArrayType, array_types
from tpusim.tf.graph.calls import called_functions, reachable_functions
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Body, Graph, Node, Ref, Shape
from tpusim.tf.graph.vocabulary import first_argument
from tpusim.tf.host.clusters import Cluster, ClusterCompiler, Compiled, find_cluster
from tpusim.tf.host.launch_ops import fallback_finding
from tpusim.tf.lowering.function import Argument
from tpusim.tf.lowering.shapes import UNKNOWN, Known, infer_node

_LARGE_ELEMENTS = 1 << 28


@dataclass
class Survey:
    """What could be learned of each cluster."""

    compiled: list[tuple[Cluster, Compiled]] = field(default_factory=list)
    errors: list[Finding] = field(default_factory=list)
    unchecked: list[Finding] = field(default_factory=list)


Surveyor: TypeAlias = Callable[[Graph, Sequence[Node], Mapping[Ref, Array], ClusterCompiler], Survey]


def compile_ahead(graph: Graph, nodes: Sequence[Node], feeds: Mapping[Ref, Array], compiler: ClusterCompiler) -> Survey:
    walk = Walk(graph, compiler)
    walk.body(graph, nodes, {ref: Known(Shape(value.shape), value) for ref, value in feeds.items()})
    return walk.survey


def names_a_large_shape(node: Node) -> bool:
    """Whether it is a variable, or a constant that could be the shape of a tensor, with very many elements."""
    sizes = node.attrs["shape"].dims or () if node.op == "VarHandleOp" else ()
    if node.op == "Const" and (value := node.attrs["value"]).dtype.kind == "i" and value.ndim == 1 and len(value) <= 8:
        sizes = value.tolist()
    return math.prod(sizes) >= _LARGE_ELEMENTS


class Walk:
    def __init__(self, graph: Graph, compiler: ClusterCompiler) -> None:
        self.survey = Survey()
        self._graph = graph
        self._compiler = compiler
        self._compiled_results: dict[Ref, list[Known]] = {}  # By the key of an _XlaCompile.

    def body(self, body: Body, nodes: Sequence[Node], given: Mapping[Ref, Known]) -> dict[Ref, Known]:
        known = dict(given)
        for node in nodes:
            outputs = self.node(body, node, [known[ref] for ref in node.inputs])
            for slot, output in enumerate(outputs):
                known.setdefault(Ref(node.name, slot), output)
        return known

    def node(self, body: Body, node: Node, inputs: Sequence[Known]) -> Sequence[Known]:
        graph = self._graph
        if cluster := find_cluster(node, graph):
            results = self._cluster(body, node, cluster, inputs)
            if node.op != "_XlaCompile":
                return results or [UNKNOWN] * len(node.dtypes)
            self._compiled_results[Ref(node.name)] = results
            return [UNKNOWN] * len(node.dtypes)
        if node.op == "_XlaRun":
            key = node.inputs[-1]
            source = body.by_name[key.node]
            results = self._compiled_results.get(source.inputs[0] if source.op == "Switch" else key, [])
            return results or [UNKNOWN] * len(node.dtypes)
        if node.op == "_XlaMerge":  # The fallback's results, with the shapes that compiling found.
            return [inputs[0] if inputs[0].shape.is_known else inputs[1]]
        first, inside = first_argument(node, graph), reachable_functions([node], graph)
        if first is None or not any(find_cluster(inner, graph) for each in inside for inner in each.nodes):
            return infer_node(graph, node, inputs)
        # A loop's values change, so only their shapes pass into functions.
        passed = [Known(each.shape, None, each.dtype) for each in inputs[first:]]
        for function in called_functions(node, graph):
            given = {Ref(argument.name): each for argument, each in zip(function.arguments, passed, strict=False)}
            known = self.body(function, function.nodes, given)
        return [known[ref] for ref in function.results]

    def _cluster(self, body: Body, node: Node, cluster: Cluster, inputs: Sequence[Known]) -> list[Known]:
        arguments = []
        for index, position in enumerate(cluster.argument_inputs[0]):
            known, dtype = inputs[position], body.dtype(node.inputs[position])
            element, is_constant = known.dtype if dtype is DType.RESOURCE else dtype, index in cluster.constants
            if (
                known.shape.dims is None
                or not known.shape.is_known
                or element is None
                or (is_constant and known.value is None)
            ):
                self.survey.unchecked.append(
                    Finding(
                        "not_compiled",
                        f"{cluster.place} was not compiled, because the {'value' if is_constant else 'shape'} of "
                        f"'{node.inputs[position].node}' is only known when the graph runs.",
                        remedy="pass example inputs if it follows from them, and otherwise use `tpusim run`.",
                        places=[cluster.place],
                    )
                )
                self._compiler.note_ops(cluster)
                return []
            type_ = ArrayType(element.numpy, known.shape.dims)
            arguments.append(Argument(type_, dtype is DType.RESOURCE, known.value if is_constant else None))
        try:
            compiled = self._compiler.compile(cluster, arguments)
        except CompileError as error:
            if cluster.is_lazy:
                self.survey.unchecked.append(fallback_finding(cluster, error))
            else:
                self.survey.errors += error.findings
            return []
        self._compiler.note_ops(cluster)
        self.survey.compiled.append((cluster, compiled))
        lowered, handles = compiled.lowered, compiled.lowered.resource_results
        arrays = (
            Known(Shape(tuple(-1 if axis in lowered.bounded.get(i, ()) else n for axis, n in enumerate(type_.shape))))
            for i, type_ in enumerate(array_types(lowered.module.entry.result_type))
        )
        results = [
            inputs[cluster.argument_inputs[0][handles[index]]] if index in handles else next(arrays)
            for index in range(len(cluster.function.results))
        ]
        return results * cluster.grid.replicas
