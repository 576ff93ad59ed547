"""Merging the ends of edges in an acyclic graph, so that it stays acyclic."""

from collections.abc import Iterable, Sequence


class Contraction:
    """Vertices are numbered in topological order. One vertex of each merged group stands for it.

    A topological rank is kept up to date, so the search for a cycle looks only between the two ends of an edge.
    """

    def __init__(self, predecessors: Sequence[Iterable[int]]) -> None:
        self._before = [dict.fromkeys(each) for each in predecessors]
        self._after: list[dict[int, None]] = [{} for _ in predecessors]
        for vertex, sources in enumerate(self._before):
            for source in sources:
                self._after[source][vertex] = None
        self._rank = list(range(len(predecessors)))
        self._parent = self._rank.copy()

    def group(self, vertex: int) -> int:
        parent = self._parent
        while parent[vertex] != vertex:
            parent[vertex] = parent[parent[vertex]]
            vertex = parent[vertex]
        return vertex

    def post_order(self) -> list[int]:
        groups = (vertex for vertex, parent in enumerate(self._parent) if vertex == parent)
        return sorted(groups, key=self._rank.__getitem__, reverse=True)

    def successors(self, group: int) -> list[int]:
        return list(self._after[group])

    def contract(self, source: int, target: int) -> int | None:
        """The merged group, or None if another path joins the two."""
        rank = self._rank_between(source, target)
        if rank is None:
            return None
        del self._after[source][target], self._before[target][source]
        gone, kept = sorted((target, source), key=lambda each: len(self._before[each]) + len(self._after[each]))
        for forward, backward in ((self._after, self._before), (self._before, self._after)):
            for neighbour in forward[gone]:
                del backward[neighbour][gone]
                backward[neighbour][kept] = forward[kept][neighbour] = None
            forward[gone] = {}
        self._parent[gone], self._rank[kept] = kept, rank
        return kept

    def _rank_between(self, source: int, target: int) -> int | None:
        """Move what leads to the target in front of what follows the source, and give a rank between the two."""
        rank = self._rank
        searches = [(source, target, self._after), (target, source, self._before)]
        found = {}
        for start, end, edges in sorted(searches, key=lambda search: len(search[2][search[0]])):
            if (reached := self._reach(start, end, edges)) is None:
                return None
            if not reached:
                return rank[end]
            found[start] = sorted(reached, key=rank.__getitem__)
        moved = [*found[target], source, target, *found[source]]
        for vertex, new in zip(moved, sorted(rank[each] for each in moved), strict=True):
            rank[vertex] = new
        return rank[source]

    def _reach(self, start: int, end: int, edges: Sequence[dict[int, None]]) -> set[int] | None:
        """What `start` reaches that is ranked between it and `end`. None if `end` is reached through any of that."""
        low, high = sorted((self._rank[start], self._rank[end]))
        reached, pending = set(), [start]
        while pending:
            vertex = pending.pop()
            if vertex != start and end in edges[vertex]:
                return None
            for neighbour in edges[vertex]:
                if low < self._rank[neighbour] < high and neighbour not in reached:
                    reached.add(neighbour)
                    pending.append(neighbour)
        return reached
