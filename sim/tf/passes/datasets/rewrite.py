"""Turn a ReduceDataset that gives a TPU work into a While over an iterator, which the host runs itself.

AutoGraph writes `for x in dataset` as a scan, then a take_while if the loop can end early, then a reduce.
"""

from dataclasses import replace

from tpusim.tf.graph.calls import nodes_within
from tpusim.tf.graph.ir import Body, Function, Graph, Node, Ref
from tpusim.tf.graph.ops import make_node
from tpusim.tf.graph.order import ancestors
from tpusim.tf.graph.vocabulary import CLUSTER
from tpusim.tf.passes.clustering.placing import device_of, is_work_for_a_tpu
from tpusim.tf.passes.datasets.loop import STAGES, loop_for, upstream_of
from tpusim.tf.passes.edit import Library, drop_unused_functions, unique

# Each with its other forms.
_NEED_A_CORE = ("TPUReplicateMetadata", "_TPUReplicate", "TPUExecute", "InfeedEnqueue", "OutfeedDequeue")


def expand_dataset_loops(graph: Graph) -> Graph:
    """The graph itself if it has none."""
    library = Library(graph)
    top, *functions = bodies = [_expanded(body, graph, library) for body in graph.bodies]
    if bodies == list(graph.bodies):
        return graph
    for function in functions:
        assert isinstance(function, Function)
        library.put(function)
    return drop_unused_functions(replace(library.graph, nodes=top.nodes))


def _expanded(body: Body, graph: Graph, library: Library) -> Body:
    reductions = (node for node in body.nodes if node.op == "ReduceDataset" and CLUSTER not in node.attrs)
    chains = [chain for node in reductions if (chain := _chain(node, body, graph))]
    if not chains:
        return body
    loops = {chain[-1].name: _call(chain, body, library) for chain in chains}
    nodes = [loops.get(node.name, node) for node in body.nodes]
    # What is left of a stage keeps its place in the order of effects.
    stages = {stage.name for chain in chains for stage in chain[:-1]}
    roots = [node.name for node in nodes if node.name not in stages]
    roots += [ref.node for ref in body.results] if isinstance(body, Function) else []
    unused = stages - ancestors({node.name: node for node in nodes}, roots, control=False)
    return replace(
        body, nodes=tuple(make_node(n.name, "NoOp", control=n.control) if n.name in unused else n for n in nodes)
    )


def _chain(reduction: Node, body: Body, graph: Graph) -> list[Node]:
    """The stages from the first that gives a TPU work to the reduction. What comes before stays TensorFlow's."""
    chain = [reduction]
    while (node := body.by_name[upstream_of(chain[0]).node]).op in STAGES and node.attrs.get("N", 2) == 2:
        chain.insert(0, node)
    return next((chain[index:] for index, node in enumerate(chain) if _gives_a_tpu_work(node, graph)), [])


def _gives_a_tpu_work(stage: Node, graph: Graph) -> bool:
    return any(
        node.op.startswith(_NEED_A_CORE) or is_work_for_a_tpu(node.op, device_of(node))
        for node in nodes_within([stage], graph)
    )


def _call(chain: list[Node], body: Body, library: Library) -> Node:
    """What takes the reduction's place."""
    reduction, made_here = chain[-1], {Ref(stage.name) for stage in chain}
    inputs = list(dict.fromkeys(ref for stage in chain for ref in stage.inputs if ref not in made_here))
    function = loop_for(chain, {ref: body.dtype(ref) for ref in inputs}, library)
    control = unique(name for stage in chain for name in stage.control)
    return Node(reduction.name, function.name, tuple(inputs), control, {}, reduction.dtypes, source=reduction.source)
