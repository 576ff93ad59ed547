"""The pass: find the tagged cluster, check that it can be split, and give it a schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from tpusim.channels.faults import CompileError
from tpusim.channels.findings import Finding
from tpusim.tf.graph.calls import WHILE_OPS, called_functions
from tpusim.tf.graph.ir import Body, Function, Graph, Node, Ref
from tpusim.tf.graph.verify import describe
from tpusim.tf.graph.vocabulary import first_argument
from tpusim.tf.lowering.shapes import Known
from tpusim.tf.passes.clusters import Cluster, Site, clusters_in
from tpusim.tf.passes.edit import AnyBody, Library, Names, drop_unused_functions, with_functions
from tpusim.tf.passes.embedding.flags import allows_pipelining
from tpusim.tf.passes.embedding.flatten import effects, flatten
from tpusim.tf.passes.embedding.programs import split_cluster
from tpusim.tf.passes.embedding.schedules import Pipeline, sequence
from tpusim.tf.passes.embedding.step import Pieces, claim, outline
from tpusim.tf.passes.embedding.tags import SEQUENTIAL, TAG, Part, first_tagged, tagged_nodes
from tpusim.tf.passes.shapes import Sweep

_SEQUENCE_INSTEAD = (
    f"or end the tags in '{SEQUENTIAL}' to run the steps one after another. With TPUEmbeddingV2, pass "
    "pipeline_execution_with_tensor_core=False for that"
)


def schedule_embeddings(graph: Graph, xla_flags: str = "") -> Graph:
    """Each function is judged by the tags that it reaches, so one graph may hold a training and an evaluation loop."""
    if not tagged_nodes(graph):
        return graph
    library = Library(graph)
    nodes = _Rewriter(library, allows_pipelining(graph, xla_flags)).body(graph, ()).nodes
    return drop_unused_functions(replace(library.graph, nodes=nodes))


class _Rewriter:
    """Walks down from the main graph. `known` is what is known of a function's arguments at the call in question."""

    def __init__(self, library: Library, may_pipeline: bool) -> None:
        self._library, self._graph = library, library.graph
        self._may_pipeline = may_pipeline

    def body(self, body: AnyBody, known: Sequence[Known]) -> AnyBody:
        """A body that is not a loop's."""
        if cluster := self._tagged_cluster(body):
            if not self._is_sequential(cluster):
                raise CompileError(
                    f"{describe(self._tag_of(cluster))} asks for embedding pipelining, but no While loop runs its "
                    "cluster.",
                    remedy=f"run the steps in a tf.range loop inside one tf.function, {_SEQUENCE_INSTEAD}.",
                    places=[describe(self._tag_of(cluster))],
                )
            if not isinstance(body, Function):  # Its nodes keep their names, so that they can be fetched.
                return self._with_programs(body, cluster, known)
            function = self._split(flatten(body, self._graph), known)
            return cast(AnyBody, sequence(function, outline(function, claim(function), self._library)))
        sweep, names, nodes = Sweep(body, self._graph, known), Names(body.by_name), list[Node]()
        for node in body.nodes:
            functions = called_functions(node, self._graph)
            first = first_argument(node, self._graph)
            if first is None or not first_tagged(functions, self._graph):
                nodes.append(node)
                continue
            given = [replace(each, value=None) for each in sweep.of(node.inputs[first:])]
            if node.op in WHILE_OPS:
                nodes += self._loop(node, given, names)
            else:
                nodes.append(self._with(node, [self.body(function, given) for function in functions]))
        return replace(body, nodes=tuple(nodes))

    def _with(self, node: Node, functions: Sequence[Function]) -> Node:
        return with_functions(node, [self._library.add(function) for function in functions])

    def _loop(self, loop: Node, known: Sequence[Known], names: Names) -> list[Node]:
        graph = self._graph
        condition, original = called_functions(loop, graph)
        flat = flatten(original, graph)
        if not (cluster := self._tagged_cluster(flat)):
            return [self._with(loop, [self.body(condition, known), self.body(original, known)])]
        body = self._split(flat, known)
        owners = claim(body)
        pieces = outline(body, owners, self._library)
        problems = _counter_problems(loop, body, owners, pieces)
        if not self._is_sequential(cluster):
            problems += _pipelining_problems(loop, flatten(condition, graph), body, owners, pieces, graph)
        if problems:
            raise CompileError(*problems)
        if self._is_sequential(cluster):
            return [with_functions(loop, [condition, self._library.add(sequence(body, pieces))])]
        return Pipeline(condition, body, pieces, self._library).nodes_for(loop, names)

    def _tagged_cluster(self, body: Body) -> Cluster | None:
        clusters = [each for each in clusters_in(body, self._graph) if first_tagged([each.function], self._graph)]
        outside = [node for node in body.nodes if TAG in node.attrs and node.op not in ("Const", "VarHandleOp")]
        if outside and not clusters:
            raise CompileError(
                f"{describe(outside[0])} is tagged as embedding work, but is in no TPU cluster.",
                remedy="call it from the replicated function.",
                places=[describe(outside[0])],
            )
        nested = (node for node in body.nodes if clusters and first_argument(node, self._graph) is not None)
        elsewhere = (first_tagged(called_functions(node, self._graph), self._graph) for node in nested)
        if len(tags := [*map(self._tag_of, clusters), *filter(None, elsewhere)]) > 1:
            raise CompileError(
                f"{describe(tags[0])} and {describe(tags[1])} are tagged as embedding work in different clusters or "
                "regions of one function.",
                remedy="do the lookup and the update in one replicated call.",
                places=[describe(tags[0]), describe(tags[1])],
            )
        return clusters[0] if clusters else None

    def _tag_of(self, cluster: Cluster) -> Node:
        found = first_tagged([cluster.function], self._graph)
        assert found is not None
        return found

    def _is_sequential(self, cluster: Cluster) -> bool:
        tags = (node.text(TAG) for node in cluster.all_nodes(self._graph))
        return not self._may_pipeline or any(tag.endswith(SEQUENTIAL) for tag in tags)

    def _split(self, flat: Function, known: Sequence[Known]) -> Function:
        cluster = self._tagged_cluster(flat)
        assert cluster is not None
        return flatten(self._with_programs(flat, cluster, known), self._graph)

    def _with_programs(self, body: AnyBody, cluster: Cluster, known: Sequence[Known]) -> AnyBody:
        site = Site(body, self._library, Names(body.by_name))
        arguments = Sweep(body, self._graph, known).arguments_of(cluster)
        for node in body.nodes:
            if node is cluster.node:
                split_cluster(cluster, site, arguments)
            else:
                site.add(node)
        return site.rewiring.finish(body, site.nodes)


def _counter_problems(loop: Node, body: Function, owners: Mapping[str, Part], pieces: Pieces) -> list[Finding]:
    return [
        CompileError.finding(
            f"Loop variable {index} of {describe(loop)} is read by {Part.NON_TPU}, the part of a step that has "
            f"nothing to do with the TPU, but comes from {describe(body.by_name[result.node])} in "
            f"{owners[result.node]}.",
            remedy="use it only together with the step's results.",
            places=[describe(loop), describe(body.by_name[result.node])],
        )
        for index, (node, result) in enumerate(zip(body.arguments, body.results, strict=True))
        if Ref(node.name) in pieces[Part.NON_TPU].inputs and owners.get(result.node, Part.NON_TPU) is not Part.NON_TPU
    ]


def _pipelining_problems(
    loop: Node, condition: Function, body: Function, owners: Mapping[str, Part], pieces: Pieces, graph: Graph
) -> list[Finding]:
    where = f"{describe(loop)} cannot be pipelined:"
    tested = {ref for node in condition.nodes for ref in node.inputs} | set(condition.results)
    touched = effects(condition, condition.nodes, graph)
    problems = []
    for index, (node, result) in enumerate(zip(condition.arguments, body.results, strict=True)):
        part, source = owners.get(result.node), describe(body.by_name[result.node])
        changers = [each for each in Part if each is not Part.NON_TPU and pieces[each].effects.get(result)]
        if part in (Part.FORWARD, Part.BACKWARD):
            problems.append(
                CompileError.finding(
                    f"{where} loop variable {index} comes from {source} in {part}, which runs a step early or late.",
                    remedy=f"keep that value in a variable, {_SEQUENCE_INSTEAD}.",
                )
            )
        elif (part is Part.CORE and Ref(node.name) in tested) or (changers and Ref(node.name) in touched):
            problems.append(
                CompileError.finding(
                    f"{where} its condition depends on loop variable {index}, which {(part or changers[0])} changes, "
                    "but is tested before that step has run.",
                    remedy=f"count the steps instead, {_SEQUENCE_INSTEAD}.",
                )
            )
    return problems + [
        CompileError.finding(
            f"{where} {Part.BACKWARD} uses {describe(body.by_name[ref.node])} from {Part.NON_TPU}, which is two steps "
            "ahead.",
            remedy=f"compute that value in the replicated function, {_SEQUENCE_INSTEAD}.",
            places=[describe(body.by_name[ref.node])],
        )
        for ref in pieces[Part.BACKWARD].inputs
        if owners.get(ref.node) is Part.NON_TPU
    ]
