"""Where, and in which order, a cluster uses each of its variables."""

from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import NamedTuple

from tpusim.tf.graph.calls import WHILE_OPS
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Function, Graph, Node, Ref
from tpusim.tf.graph.vocabulary import first_argument
from tpusim.tf.passes.isolate import private_functions
from tpusim.tf.passes.resources import accesses


class Place(NamedTuple):
    """A node of one of the cluster's private functions."""

    function: Function
    node: Node


class Use(NamedTuple):
    """Uses with a larger `time` come later; all those in one loop have the same. `handle` is local to the place."""

    place: Place
    handle: Ref
    time: int
    writes: bool


def variable_uses(top: Function, graph: Graph, is_on_host: Callable[[Place], bool]) -> dict[Node, list[Use]]:
    """By the cluster's argument. A branch, loop or call is one use, unless it is split between the two sides."""
    clock = count()

    def walk(function: Function, variables: Mapping[Ref, Node], loop_time: int | None) -> Iterator[tuple[Node, Use]]:
        for node in function.nodes:
            place, time = Place(function, node), next(clock) if loop_time is None else loop_time
            inner = () if is_on_host(place) else private_functions(node, graph)
            for each in inner:
                given = zip(each.arguments, node.inputs[first_argument(node, graph) :], strict=True)
                passed = {Ref(parameter.name): variables[ref] for parameter, ref in given if ref in variables}
                yield from walk(each, passed, time if node.op in WHILE_OPS else loop_time)
            for handle, writes in () if inner else accesses(function, node, graph).items():
                if handle in variables:
                    yield variables[handle], Use(place, handle, time, writes)

    found: dict[Node, list[Use]] = {}
    for variable, use in walk(top, {Ref(n.name): n for n in top.arguments if n.dtypes[0] is DType.RESOURCE}, None):
        found.setdefault(variable, []).append(use)
    return found
