"""Traces a step into the graph that `tf.compat.v1.tpu.replicate` would build for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tpusim.devices.hlo.types import ArrayType
from tpusim.frontends.scenario.feeds import argument_name, replica_placeholders
from tpusim.frontends.scenario.structure import Structure
from tpusim.frontends.scenario.tensor import Tensor, as_outputs
from tpusim.frontends.scenario.trace import METADATA, Output, Trace, user_line
from tpusim.tf.graph.ir import Graph, Node, Ref
from tpusim.tf.graph.ops import make_node

# The node to run for the step's effects, whether or not it has results.
FINISHED = "finished"


@dataclass(frozen=True)
class Cluster:
    trace: Trace
    graph: Graph
    # Each result's marker, whose outputs are the replicas' values.
    results: tuple[str, ...]
    structure: Structure
    result_types: tuple[ArrayType, ...]


def trace_cluster(
    trace: Trace, function: Callable[..., Any], structure: Structure, types: Sequence[ArrayType]
) -> Cluster:
    """`structure` is that of the pair of positional and keyword arguments, and `types` are one replica's."""
    for replica in range(trace.replicas):
        trace.sources += replica_placeholders(types, replica)
    with trace.active():
        args, kwargs = structure.build(Tensor(_enter(trace, index, type_)) for index, type_ in enumerate(types))
        outputs, returned = as_outputs(function(*args, **kwargs), "the step's result")
        markers = [_leave(trace, index, output) for index, output in enumerate(outputs)]
    ends = (METADATA, *trace.root.last_effects)
    finished = make_node(FINISHED, "NoOp", control=ends, source=user_line())
    nodes = (*trace.sources, *_header(trace), *trace.root.nodes.values(), *markers, finished)
    return Cluster(
        trace,
        Graph(nodes, trace.functions),
        tuple(marker.name for marker in markers),
        returned,
        tuple(output.type for output in outputs),
    )


def _enter(trace: Trace, index: int, type_: ArrayType) -> Output:
    refs = [Ref(argument_name(index, replica)) for replica in range(trace.replicas)]
    marker = trace.replicated_input(f"input{index}", refs, type_)
    attrs = {"T": marker.dtype, "_tpu_input_identity": True}
    return trace.root.add("Identity", [marker], attrs, types=[type_], name=f"replicated_input_{index}")[0]


def _leave(trace: Trace, index: int, output: Output) -> Node:
    attrs = {"T": output.dtype, "_tpu_output_identity": True}
    name = trace.root.add("Identity", [output], attrs, types=[output.type], name="output_identity")[0].ref.node
    producer = trace.root.nodes.get(output.ref.node)
    trace.root.nodes[name] = replace(trace.root.nodes[name], device=producer.device if producer else "")
    attrs = {"T": output.dtype, "num_replicas": trace.replicas}
    return make_node(f"output{index}", "TPUReplicatedOutput", (Ref(name),), attrs, source=user_line())


def _header(trace: Trace) -> tuple[Node, Node]:
    cluster = trace.cluster.encode()
    pivot = make_node(f"{trace.cluster}/pivot", "NoOp", (), {"_pivot_for_cluster": cluster})
    attrs = {
        "_tpu_replicate": cluster,
        "num_replicas": trace.replicas,
        "num_cores_per_replica": trace.cores_per_replica,
        "host_compute_core": tuple(b"%d:%d" % pair for pair in enumerate(trace.host_compute_cores)),
    }
    return pivot, make_node(METADATA, METADATA, (), attrs, control=(pivot.name,), source=user_line())
