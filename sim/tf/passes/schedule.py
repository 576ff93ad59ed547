"""Order a function's nodes so that a core, which blocks at each exchange, never waits for what it has yet to send."""

from collections import Counter
from collections.abc import Collection
from heapq import heappop, heappush
from itertools import pairwise

from tpusim.tf.graph.calls import has_state
from tpusim.tf.graph.ir import Function, Graph, Node
from tpusim.tf.graph.vocabulary import LABEL, on_host


def schedule(function: Function, graph: Graph, mirrored: Collection[str]) -> list[list[Node]]:
    """Steps in an order that respects every edge: each is one core node, or host nodes of one label.

    A label is one step if it can be, and is split where its ops depend on each other through anything else. The
    effects on each side keep their order; those of a `mirrored` node count on both.
    """
    return _Scheduler(function, graph, mirrored).run()


class _Scheduler:
    def __init__(self, function: Function, graph: Graph, mirrored: Collection[str]) -> None:
        self._nodes = function.nodes
        self._labels = [node.text(LABEL) for node in function.nodes]
        index = {node.name: position for position, node in enumerate(function.nodes)}
        edges = [(index[name], index[node.name]) for node in function.nodes for name in node.predecessors]
        effects = [node for node in function.nodes if node.name in mirrored or has_state(node, graph)]
        for side in (True, False):
            edges.extend(pairwise(index[n.name] for n in effects if on_host(n) == side or n.name in mirrored))

        self._successors: list[list[int]] = [[] for _ in function.nodes]
        self._missing = [0] * len(function.nodes)
        self._missing_for_label: Counter[str] = Counter()  # Edges into the label from nodes that have not run.
        for source, target in edges:
            self._successors[source].append(target)
            self._missing[target] += 1
            self._missing_for_label[self._labels[target]] += self._labels[source] != self._labels[target]
        self._done = [False] * len(function.nodes)
        self._ready: list[int] = []
        self._ready_in_label: dict[str, list[int]] = {label: [] for label in self._labels}

    def run(self) -> list[list[Node]]:
        for position, missing in enumerate(self._missing):
            if not missing:
                self._release(position)
        steps = []
        for earliest in range(len(self._nodes)):
            while not self._done[earliest]:
                # With nothing ready, the earliest node belongs to a label that can run only in part.
                position = heappop(self._ready) if self._ready else earliest
                if not self._done[position]:
                    steps.append([self._nodes[each] for each in self._take(position)])
        return steps

    def _release(self, position: int) -> None:
        label = self._labels[position]
        if label:
            heappush(self._ready_in_label[label], position)
        if not label or not self._missing_for_label[label]:
            heappush(self._ready, self._ready_in_label[label][0] if label else position)

    def _take(self, position: int) -> list[int]:
        label = self._labels[position]
        pending = self._ready_in_label[label] if label else [position]
        taken = []
        while pending:
            taken.append(current := heappop(pending))
            self._done[current] = True
            for successor in self._successors[current]:
                self._missing_for_label[self._labels[successor]] -= self._labels[successor] != label
                self._missing[successor] -= 1
                if not self._missing[successor]:
                    self._release(successor)
                elif (other := self._labels[successor]) and not self._missing_for_label[other]:
                    for first in self._ready_in_label[other][:1]:
                        heappush(self._ready, first)
        return taken
