"""Resources on the host other than variables, such as staging areas and summary writers."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from tpusim.tf.graph.ir import Node
from tpusim.tf.graph.vocabulary import ANONYMOUS

_Resource = TypeVar("_Resource")


class Resources:
    def __init__(self) -> None:
        self._shared: dict[tuple[type, str, str], Any] = {}

    def lookup(self, kind: type[_Resource], node: Node, make: Callable[[str], _Resource]) -> _Resource:
        """The one that the node names. The first time, it is made from that name."""
        name = node.text("shared_name") or node.name
        if name == ANONYMOUS:
            return make(node.name)
        key = kind, node.text("container"), name
        if key not in self._shared:
            self._shared[key] = make(name)
        return cast(_Resource, self._shared[key])
