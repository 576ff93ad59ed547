"""The gradient of a function, from TensorFlow's rules. Importing this imports TensorFlow."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tpusim.tf.graph.calls import reachable_functions
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Function, Graph, Node
from tpusim.tf.graph.ops import make_node
from tpusim.tf.graph.reader import parse_graph, parse_ref
from tpusim.tf.graph.writer import serialize_graph
from tpusim.tf.passes.edit import Names, argument, prune, with_arguments


def differentiate(
    function: Function, graph: Graph, dtypes: Sequence[DType]
) -> tuple[Function, Mapping[str, Function]] | None:
    """A function from the arguments and the results' gradients, of `dtypes`, to the arguments' gradients, and the
    functions that it calls. None if an op on the way has no gradient."""
    names, count = Names(function.by_name), len(function.arguments)
    inputs = [*(node.name for node in function.arguments), *(names.fresh("dy") for _ in function.results)]
    placeholders = [make_node(n, "Placeholder", attrs={"dtype": t}) for n, t in zip(inputs, dtypes, strict=True)]
    nodes = (*placeholders, *(_bare(node) for node in function.nodes if node.op != "_Arg"))
    library = {each.name: each for each in reachable_functions(nodes, graph)}
    with tf.Graph().as_default() as traced:
        tf.graph_util.import_graph_def(
            tf.compat.v1.GraphDef.FromString(serialize_graph(Graph(nodes, library))), name=""
        )
        tensors = [traced.get_tensor_by_name(f"{name}:0") for name in inputs]
        ys = [traced.get_tensor_by_name(str(ref)) for ref in function.results]
        try:
            results = tuple(parse_ref(each.name) for each in _gradients(tensors[:count], ys, tensors[count:]))
        except (LookupError, TypeError, ValueError):
            return None
    read = parse_graph(traced.as_graph_def().SerializeToString())
    sourced = (replace(n, source=function.by_name.get(n.name, n).source) for n in read.nodes if n.name not in inputs)
    gradient = Function(tuple(sourced), f"gradient_{function.name}", results)
    return prune(with_arguments(gradient, list(map(argument, inputs, dtypes))), read), read.functions


def _bare(node: Node) -> Node:
    """Without the hints that name other nodes, or that the new arguments no longer bear out."""
    return replace(node, attrs={k: v for k, v in node.attrs.items() if k not in ("_class", "_output_shapes")})


def _gradients(xs: Sequence[Any], ys: Sequence[Any], dys: Sequence[Any]) -> list[Any]:
    pairs = [(y, dy) for y, dy in zip(ys, dys, strict=True) if y.dtype.is_floating or y.dtype.is_complex]
    found = tf.gradients([y for y, _ in pairs], list(xs), [dy for _, dy in pairs]) if pairs else [None] * len(xs)
    return [_zeros(x) if dx is None else tf.convert_to_tensor(dx) for x, dx in zip(xs, found, strict=True)]


def _zeros(x: Any) -> Any:
    return tf.zeros(tf.raw_ops.VariableShape(input=x)) if x.dtype == tf.resource else tf.zeros_like(x)
