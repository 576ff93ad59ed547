"""Topological order and reachability, without recursion."""

from collections.abc import Iterable, Mapping

from tpusim.channels.faults import InputError
from tpusim.tf.graph.ir import Node


class CycleError(InputError):
    """`names` are the nodes of one cycle, each feeding the next."""

    def __init__(self, names: list[str]) -> None:
        shown = [*names, names[0]] if len(names) <= 6 else [*names[:5], "...", names[0]]
        super().__init__(f"The graph has a cycle: {' -> '.join(shown)}.")
        self.names = names


def sort_nodes(nodes: Iterable[Node]) -> tuple[Node, ...]:
    """The given order, except that what a node needs is pulled in front of it. Absent predecessors are ignored."""
    waiting = {node.name: node for node in nodes}
    ordered: list[Node] = []
    for root in list(waiting.values()):
        if root.name not in waiting:
            continue
        path = {root.name: iter(root.predecessors)}
        while path:
            name = next(reversed(path))
            needed = next((each for each in path[name] if each in waiting), None)
            if needed is None:
                path.popitem()
                ordered.append(waiting.pop(name))
            elif needed in path:
                names = list(path)
                raise CycleError(names[names.index(needed) :][::-1])
            else:
                path[needed] = iter(waiting[needed].predecessors)
    return tuple(ordered)


def ancestors(by_name: Mapping[str, Node], roots: Iterable[str], *, control: bool = True) -> set[str]:
    """The roots and all that they depend on, among `by_name`."""
    found: set[str] = set()
    pending = list(roots)
    while pending:
        name = pending.pop()
        if name not in found and name in by_name:
            found.add(name)
            node = by_name[name]
            pending.extend(node.predecessors if control else (ref.node for ref in node.inputs))
    return found
