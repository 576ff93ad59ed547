"""Giving functions other names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tpusim.tf.graph.calls import function_refs
from tpusim.tf.graph.ir import Function, FunctionRef, Node


def rename_callees(node: Node, names: Mapping[str, str]) -> Node:
    def renamed(value: Any) -> Any:
        if isinstance(value, FunctionRef):
            return replace(value, name=names.get(value.name, value.name))
        return tuple(map(renamed, value)) if isinstance(value, tuple) else value

    if node.op not in names and not any(function_refs(node)):
        return node
    return replace(node, op=names.get(node.op, node.op), attrs={key: renamed(each) for key, each in node.attrs.items()})


def rename_functions(functions: Mapping[str, Function], names: Mapping[str, str]) -> dict[str, Function]:
    """`names` has the new name of every function."""
    return {
        names[name]: replace(function, name=names[name], nodes=tuple(rename_callees(n, names) for n in function.nodes))
        for name, function in functions.items()
    }
