"""Walks over any directed graph. They do not recurse, since an unrolled program is deeper than Python's stack."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)


class Cycle(Exception):
    """Its `args` are the vertices of one cycle, each of which needs the next."""


def reachable(roots: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]) -> Iterator[Vertex]:
    """The roots and all that they lead to, each once: depth first, and the last one first."""
    seen: set[Vertex] = set()
    pending = list(roots)
    while pending:
        if (vertex := pending.pop()) not in seen:
            seen.add(vertex)
            yield vertex
            pending += neighbours(vertex)


def needs_first(roots: Iterable[Vertex], needs: Callable[[Vertex], Iterable[Vertex]]) -> Iterator[Vertex]:
    """The roots and all that they need, each once and after its needs, and otherwise in the order given."""
    done: set[Vertex] = set()
    for root in roots:
        path = {} if root in done else {root: iter(needs(root))}
        while path:
            vertex = next(reversed(path))
            for needed in path[vertex]:
                if needed in path:
                    raise Cycle(*list(path)[list(path).index(needed) :])
                if needed not in done:
                    path[needed] = iter(needs(needed))
                    break
            else:
                path.popitem()
                done.add(vertex)
                yield vertex
