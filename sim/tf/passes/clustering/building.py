"""Replacing each call of a cluster by the ops that compile it, run it, or fall back to the host."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Body, FunctionRef, Graph, Node, Ref
from tpusim.tf.graph.ops import make_node
from tpusim.tf.passes.clustering.vocabulary import COMPILED_KERNEL, CONSTANT_COUNT, RESOURCE_COUNT, map_host_bodies
from tpusim.tf.passes.edit import Library, Names, Rewiring


def build_xla_ops(graph: Graph) -> Graph:
    def in_body(body: Body, library: Library) -> Body:
        names, rewiring, nodes = Names(body.by_name), Rewiring(), list[Node]()
        awaited = {name for node in body.nodes for name in node.control}.union(getattr(body, "control_results", ()))
        for node in body.nodes:
            if node.attrs.get(COMPILED_KERNEL) and node.op in graph.functions:
                nodes.extend(_lazy_launch(node, body, names, rewiring, is_awaited=node.name in awaited))
            else:
                nodes.append(node)
        return rewiring.finish(body, map(rewiring.apply, nodes))

    return map_host_bodies(graph, in_body)


def _lazy_launch(call: Node, body: Body, names: Names, rewiring: Rewiring, *, is_awaited: bool) -> Iterator[Node]:
    nodes: list[Node] = []

    def add(name: str, op: str, inputs: list[Ref], after: tuple[str, ...] = (), **attrs: Any) -> str:
        nodes.append(make_node(names.fresh(f"{call.name}/{name}"), op, inputs, attrs, control=after))
        return nodes[-1].name

    inputs, types, function = list(call.inputs), tuple(map(body.dtype, call.inputs)), FunctionRef(call.op)
    constants, resources = call.attrs.get(CONSTANT_COUNT, 0), call.attrs.get(RESOURCE_COUNT, 0)
    split = {
        "Tconstants": types[:constants],
        "Targs": types[constants : len(types) - resources],
        "Nresources": resources,
    }
    compiled = add("xla_compile", "_XlaCompile", inputs, call.control, function=function, must_compile=False, **split)
    key = add("predicated_compilation_key", "Switch", [Ref(compiled), Ref(compiled, 1)], T=DType.STRING)
    run = add("xla_run", "_XlaRun", [*inputs[constants:], Ref(key, 1)], Targs=types[constants:], Tresults=call.dtypes)
    declined = add("not_compiled", "Identity", [Ref(key)], T=DType.STRING)
    typed = {"f": function, "Tin": types, "Tout": call.dtypes}
    fallback = add("stateful_partitioned_call", "StatefulPartitionedCall", inputs, (declined,), **typed)
    for slot, dtype in enumerate(call.dtypes):
        merged = add(f"merge_oidx_{slot}", "_XlaMerge", [Ref(fallback, slot), Ref(run, slot)], T=dtype)
        rewiring.values[Ref(call.name, slot)] = Ref(merged)
    if is_awaited:
        # One of the two is always dead, and so would be a node that waited for both.
        nothing = np.zeros(0, np.int32)
        ends = [Ref(add("ctrl_as_data", "Const", [], (n,), dtype=DType.INT32, value=nothing)) for n in (fallback, run)]
        rewiring.controls[call.name] = [add("done", "_XlaMerge", ends, T=DType.INT32)]
    return (replace(node, source=call.source) for node in nodes)
