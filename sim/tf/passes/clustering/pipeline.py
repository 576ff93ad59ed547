"""The clustering passes, in order. They see only what one step needs, so that a cluster runs nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tpusim.channels.findings import Finding
from tpusim.devices.hardware.slices import Slice
from tpusim.tf.graph.calls import reachable_functions
from tpusim.tf.graph.ir import Graph, Node, Ref
from tpusim.tf.graph.ops import make_node
from tpusim.tf.passes.clustering.building import build_xla_ops
from tpusim.tf.passes.clustering.declustering import decluster
from tpusim.tf.passes.clustering.encapsulation import encapsulate_clusters
from tpusim.tf.passes.clustering.marking import mark_clusters
from tpusim.tf.passes.clustering.placing import device_of, is_work_for_a_tpu, place_on_cores
from tpusim.tf.passes.clustering.preparing import clone_constants, scope_stages
from tpusim.tf.passes.clustering.vocabulary import (
    ALREADY_CLUSTERED,
    CLUSTER,
    COMPILE,
    COMPILED_KERNEL,
    flag,
    host_callees,
)
from tpusim.tf.passes.edit import Names, Rewiring, drop_unused_functions
from tpusim.tf.passes.pipeline import run_pass, run_rare_pass

_BESIDE_REPLICAS = Finding(
    "not_clustered",
    "A step that launches a replicated cluster is not auto-clustered, because its host ops may have to run while the "
    "cores are busy.",
    remedy="move the work into the replicated function, or run it in a step of its own.",
)


class Step(NamedTuple):
    """The `nodes` of `graph` that run, given the values in `feeds`."""

    graph: Graph
    nodes: Sequence[Node]
    feeds: Sequence[Ref]
    fetches: Sequence[Ref]


def place_step(step: Step, tpu: Slice, *, observe: Callable[[str, Graph], None] | None = None) -> Step:
    """The step itself if none of its nodes is placed on a TPU."""
    if not any(is_work_for_a_tpu(node.op, device_of(node)) for node in _host_nodes(step)):
        return step
    graph, feeds, fetches = _standalone(step)
    placed = run_rare_pass("place_on_cores", partial(place_on_cores, tpu=tpu), graph, observe)
    return step if placed is graph else _as_step(placed, feeds, fetches)


def cluster_step(
    step: Step,
    *,
    auto: bool,
    observe: Callable[[str, Graph], None] | None = None,
    note: Callable[[Finding], None] = lambda finding: None,
) -> Step:
    """The step itself if there is nothing to cluster. Feeds and fetches keep their order, but not their names."""
    nodes = _host_nodes(step)
    is_marked = any(ALREADY_CLUSTERED in node.attrs or CLUSTER in node.attrs for node in nodes)
    is_marked = is_marked or any(node.attrs.get(COMPILED_KERNEL) for node in nodes)
    ops = {node.op for node in nodes}
    if "_XlaCompile" in ops or not (auto or is_marked or any(flag(node, step.graph, COMPILE) for node in nodes)):
        return step
    if "_Execute" in ops:
        note(_BESIDE_REPLICAS)
        return step

    passes: list[Callable[[Graph], Graph]] = [clone_constants, scope_stages] if auto and not is_marked else []
    run = partial(run_pass, observe=observe)
    graph, feeds, fetches = _standalone(step)
    for each in passes:
        graph = run(each.__name__, each, graph)
    if not is_marked:
        graph = run("mark_clusters", partial(mark_clusters, auto=auto), graph)
    for each in (decluster, encapsulate_clusters, build_xla_ops):
        graph = run(each.__name__, each, graph)
    return _as_step(graph, feeds, fetches)


def _host_nodes(step: Step) -> list[Node]:
    functions = reachable_functions(step.nodes, step.graph, host_callees)
    return [*step.nodes, *(node for function in functions for node in function.nodes)]


def _as_step(graph: Graph, feeds: Sequence[str], fetches: Sequence[str]) -> Step:
    """The inverse of `_standalone`."""
    ends = {*feeds, *fetches}
    results = [graph.by_name[name].inputs[0] for name in fetches]
    return Step(graph, [node for node in graph.nodes if node.name not in ends], list(map(Ref, feeds)), results)


def _standalone(step: Step) -> tuple[Graph, list[str], list[str]]:
    """The step as a graph, with the names of an `_Arg` for each feed and of a `_Retval` for each fetch."""
    graph, present = step.graph, {node.name for node in step.nodes}
    names = Names(present)
    arguments = [
        make_node(names.fresh(ref.node), "_Arg", attrs={"T": graph.dtype(ref), "index": index})
        for index, ref in enumerate(step.feeds)
    ]
    results = [
        make_node(names.fresh(f"_retval_{index}"), "_Retval", [ref], {"T": graph.dtype(ref), "index": index})
        for index, ref in enumerate(step.fetches)
    ]
    rewiring = Rewiring(
        values={ref: Ref(node.name) for ref, node in zip(step.feeds, arguments, strict=True)},
        controls={ref.node: () for ref in step.feeds if ref.node not in present},
    )
    alone = replace(graph, nodes=(*arguments, *map(rewiring.apply, (*step.nodes, *results))))
    return drop_unused_functions(alone), [node.name for node in arguments], [node.name for node in results]
