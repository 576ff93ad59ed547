"""The attributes by which TensorFlow says what is compiled, and questions that several passes ask of a body."""

from collections.abc import Callable
from dataclasses import replace

from tpusim.tf.graph.calls import called_functions, callee, reachable_functions
from tpusim.tf.graph.ir import Body, Function, Graph, Node, Ref
from tpusim.tf.graph.vocabulary import first_argument
from tpusim.tf.lowering.constant_analysis import ConstantAnalysis
from tpusim.tf.passes.edit import Library

CLUSTER = "_XlaCluster"
ALREADY_CLUSTERED = "_XlaAlreadyClustered"
COMPILE = "_XlaCompile"
MUST_COMPILE = "_XlaMustCompile"
USER_SCOPE = "_XlaScope"
INTERNAL_SCOPE = "_XlaInternalScope"
COMPILED_KERNEL = "_XlaCompiledKernel"
CONSTANT_COUNT = "_XlaNumConstantArgs"
RESOURCE_COUNT = "_XlaNumResourceArgs"
CORE = "_tpusim_core"  # Ours. On a launch: the id of its device, if that is not 0.

SHAPE_CONSUMERS = frozenset({"Rank", "Shape", "Size"})


def flag(node: Node, graph: Graph, name: str) -> bool | None:
    """A boolean attribute of the node, or else of the function that it calls."""
    called = callee(node, graph)
    value = node.attrs.get(name, called.attrs.get(name) if called else None)
    return value if isinstance(value, bool) else None


def host_callees(node: Node, graph: Graph) -> tuple[Function, ...]:
    """The functions that the host itself interprets for a call, branch or loop."""
    if first_argument(node, graph) is None or node.attrs.get(MUST_COMPILE) or node.attrs.get(COMPILED_KERNEL):
        return ()
    return () if CLUSTER in node.attrs else called_functions(node, graph)


def map_host_bodies(graph: Graph, transform: Callable[[Body, Library], Body]) -> Graph:
    library = Library(graph)
    top = transform(graph, library)
    for function in reachable_functions(graph.nodes, graph, host_callees):
        changed = transform(function, library)
        assert isinstance(changed, Function)
        library.put(changed)
    return replace(library.graph, nodes=top.nodes)


def must_be_constant(body: Body, graph: Graph, follows: Callable[[Node, Node], bool]) -> set[str]:
    """The nodes whose values XLA would need at compile time, going back along the edges that `follows` accepts."""
    analysis, needed = ConstantAnalysis(graph), set[Ref]()
    for node in reversed(body.nodes):
        slots = frozenset(slot for slot in range(len(node.dtypes)) if Ref(node.name, slot) in needed)
        refs = (node.inputs[position] for position in analysis.inputs_needed(node, slots))
        needed.update(ref for ref in refs if follows(body.by_name[ref.node], node))
    return {ref.node for ref in needed}
