"""Estimating a graph: its clusters are compiled from inferred shapes, and its host ops are timed from them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from tpusim.channels.faults import InputError, OutOfMemory
from tpusim.devices.cost.estimate import Prices
from tpusim.devices.hardware.slices import Slice
from tpusim.devices.hlo.types import Array
from tpusim.frontends.files.graphs import GraphJob, final_nodes
from tpusim.report.estimate import Estimate
from tpusim.runtime.session import Session
from tpusim.tf.graph.calls import callee
from tpusim.tf.graph.ir import Body, Function, Graph, Node, Ref, Shape
from tpusim.tf.host.ahead_of_time import Survey, Walk
from tpusim.tf.host.clusters import Cluster, ClusterCompiler, find_cluster
from tpusim.tf.lowering.shapes import UNKNOWN, Known
from tpusim.tf.passes.embedding.tags import SPARSE_CORE
from tpusim.tf.runner import GraphRunner
from tpusim.verbs.estimate.accounts import explained, totalled
from tpusim.verbs.estimate.exchanges import answer_seconds
from tpusim.verbs.estimate.host_timer import HostTimer, Tally, Timed, known_bytes
from tpusim.verbs.estimate.priced import Assumed, Launches, Priced


def estimate_graph(session: Session, job: GraphJob) -> Estimate:
    program = GraphRunner(session, job.graph, auto_cluster=job.auto_cluster)
    total, assumed = Tally(), Assumed()

    def add(fetches: Sequence[Ref], targets: Sequence[str], times: int) -> None:
        def survey(
            graph: Graph, nodes: Sequence[Node], feeds: Mapping[Ref, Array], compiler: ClusterCompiler
        ) -> Survey:
            timer = _Timer(graph, compiler, session.tpu, assumed)
            given = {ref: Known(Shape(value.shape), value) for ref, value in feeds.items()}
            total.add(timer.body(graph, nodes, given, ()).tally, total.seconds, times)
            unknown = [each.message for each in timer.survey.unchecked if each.kind == "not_compiled"]
            if unknown and not timer.survey.errors:
                raise InputError(unknown[0])
            return timer.survey

        with suppress(OutOfMemory):  # It is reported with the totals, which are still worth having.
            program.compile(job.feeds(), fetches, targets, survey)

    for init in job.refs(job.init):
        add((), [init.node], 1)
    targets = [ref.node for ref in job.refs(job.targets)]
    if not (job.fetches or targets):
        targets = [node.name for node in final_nodes(job.graph) if node.op != "TPUReplicatedInput"]
    add(job.refs(job.fetches), targets, job.steps)
    report = totalled(session.report(), total.launches, total.seconds)
    return explained(report, total.launches, session.tpu.chip, assumed)


class _Timer(HostTimer):
    """It also compiles and prices the clusters."""

    def __init__(self, graph: Graph, compiler: ClusterCompiler, tpu: Slice, assumed: Assumed) -> None:
        super().__init__(graph, tpu.chip, assumed)
        self._walk, self._tpu = Walk(graph, compiler), tpu
        self.survey = self._walk.survey
        self._priced: dict[object, Priced] = {}
        self._fallbacks: set[Function] = set()  # Of clusters that compile, so that the host need not run them.

    def node(self, body: Body, node: Node, inputs: Sequence[Known]) -> Timed:
        if cluster := find_cluster(node, self.graph):
            return self._launch(body, node, cluster, inputs)
        if callee(node, self.graph) in self._fallbacks:
            return Timed([UNKNOWN] * len(node.dtypes), Tally())
        return super().node(body, node, inputs)

    def _infer(self, body: Body, node: Node, inputs: Sequence[Known]) -> Sequence[Known]:
        return self._walk.node(body, node, inputs)

    def _launch(self, body: Body, node: Node, cluster: Cluster, inputs: Sequence[Known]) -> Timed:
        count = len(self.survey.compiled)
        outputs = self._walk.node(body, node, inputs)
        if len(self.survey.compiled) == count:
            return Timed(outputs, Tally())
        if cluster.is_lazy:
            self._fallbacks.add(cluster.function)
        _, compiled = self.survey.compiled[-1]
        tpu, lowered, executables = self._tpu, compiled.lowered, compiled.executables
        if executables not in self._priced:
            # Variables stay on the cores. All else comes from the host and goes back to it.
            passed = (cluster.argument_inputs[0][index] for index in lowered.parameters)
            uploads = [known_bytes(inputs[position], body.dtype(node.inputs[position])) for position in passed]
            returned = len(cluster.function.results) - len(lowered.resource_results)
            downloads = (
                [type_.nbytes for type_, index in zip(each.result_types, part.results, strict=True) if index < returned]
                for part, each in zip(compiled.parts, executables, strict=True)
            )
            answers = answer_seconds(self.graph, (each.module for each in executables), tpu.chip, self._assumed)
            self._priced[executables] = Priced(
                cluster.place,
                tpu.chip,
                [Prices(each.module, tpu, cluster.grid, cluster.cores, answers).estimate() for each in executables],
                cluster.grid.replicas,
                is_split=len(executables) > 1 or SPARSE_CORE in cluster.function.attrs,
                uploads=max(([uploads[i] for i in part.parameters if uploads[i]] for part in compiled.parts), key=sum),
                downloads=max(downloads, key=sum),
            )
        priced = self._priced[executables]
        results = priced.alone[-1]
        return Timed(outputs, Tally(results.arrives_at, results.start, Launches([priced])))
