"""A picture of a graph's split between host and cores, as SVG."""

import textwrap
from collections import deque
from collections.abc import Sequence
from itertools import groupby

from tpusim.channels.keys import INFEED, OUTFEED, Direction
from tpusim.channels.waits import name_cores
from tpusim.report.text import counted
from tpusim.support.markup import escaped, shortened
from tpusim.tf.graph.ir import Graph
from tpusim.tf.pictures.lanes import End, Lanes, Ops, cluster_lanes

_MARGIN, _LANE, _GAP, _PADDING, _LINE = 20, 300, 460, 10, 16
_HOST_X, _CORE_X = _MARGIN, _MARGIN + _LANE + _GAP
_WIDTH = _CORE_X + _LANE + _MARGIN
_LANE_CHARACTERS, _GAP_CHARACTERS, _LINES_MAX = 36, 60, 10
_STYLE = """
svg { --page: #fff; --ink: #1b2230; --soft: #5d6778; --lane: #f1f3f6; --host: #c2417d; --core: #2f6fdb; --bad: #c62f3b }
@media (prefers-color-scheme: dark) {
  svg { --page: #11141a; --ink: #e6e9ef; --soft: #9aa4b5; --lane: #1f2530 }
  svg { --host: #ec77ae; --core: #5b96f7; --bad: #ff7a84 }
}
text { fill: var(--ink); font: 12px ui-monospace, Menlo, Consolas, monospace }
.title { font: 600 15px system-ui, sans-serif } .soft { fill: var(--soft) } .bad { fill: var(--bad) }
.page { fill: var(--page) } .lane { fill: var(--lane) }
.ops { fill: var(--page); stroke: var(--soft); stroke-opacity: .4 }
.host { fill: var(--page); stroke: var(--host); stroke-width: 1.5 }
.core { fill: var(--page); stroke: var(--core); stroke-width: 1.5 }
.arrow { fill: none; stroke: var(--ink); stroke-width: 1.3; marker-end: url(#head) } #head { fill: var(--ink) }
.launch { stroke-dasharray: 5 4 } .loose { stroke: var(--bad); stroke-dasharray: 2 4 }
"""


def split_svg(graph: Graph) -> str | None:
    """None if the graph has no cluster."""
    parts: list[str] = []
    height = 0
    for lanes in cluster_lanes(graph):
        drawing = _Drawing(lanes)
        parts.append(f'<g transform="translate(0 {height})">{"".join(drawing.parts)}</g>\n')
        height += drawing.height + _MARGIN
    if not parts:
        return None
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}">'
        f'<style>{_STYLE}</style><rect class="page" width="100%" height="100%"/>'
        '<marker id="head" viewBox="0 0 10 10" refX="9" refY="5" markerWidth="7" markerHeight="7" orient="auto">'
        f'<path d="M0 0L10 5L0 10z"/></marker>\n{"".join(parts)}</svg>\n'
    )


class _Drawing:
    """One cluster. The two ends of a channel share a row wherever the lanes' orders allow it."""

    def __init__(self, lanes: Lanes) -> None:
        self.parts: list[str] = []
        self._queues = {_HOST_X: deque(lanes.host), _CORE_X: deque(lanes.core)}
        self._free = dict.fromkeys(self._queues, 84)
        self._ends: dict[tuple[str, Direction], dict[int, list[tuple[int, End]]]] = {}
        while any(self._queues.values()):
            self._place_ops()
            self._place_ends()
        self.height = max(self._free.values())
        for ends in self._ends.values():
            self._join(ends[_HOST_X], ends[_CORE_X])
        cluster = lanes.cluster
        titles = {_HOST_X: "host", _CORE_X: f"{name_cores(cluster.cores)}: {counted(cluster.grid.replicas, 'replica')}"}
        backdrop = [_text(_MARGIN, 32, cluster.place, 110, "title")]
        for x, title in titles.items():
            backdrop.append(f'<rect class="lane" x="{x}" y="46" width="{_LANE}" height="{self.height - 46}" rx="10"/>')
            backdrop.append(_text(x + _PADDING + 2, 70, title, 32, "title"))
        self.parts[:0] = backdrop

    def _place_ops(self) -> None:
        for x, queue in self._queues.items():
            while queue and isinstance(ops := queue[0], Ops):
                queue.popleft()
                listed = ", ".join(op if n == 1 else f"{op}\u00a0\u00d7{n}" for op, n in ops.counts.items())
                lines = textwrap.wrap(listed, _LANE_CHARACTERS, max_lines=_LINES_MAX, placeholder=" …")
                self._box(x, self._free[x], "ops", lines, ops.inside, listed)

    def _place_ends(self) -> None:
        heads = {x: queue[0] for x, queue in self._queues.items() if queue and isinstance(queue[0], End)}
        if len({end.channel for end in heads.values()}) > 1:
            x = min(heads, key=lambda x: self._steps_to_partner(x, heads[x]))
            heads = {x: heads[x]}
        y = max(self._free.values()) + 6
        for x, end in heads.items():
            self._queues[x].popleft()
            self._box(x, y, "host" if x == _HOST_X else "core", [end.op], end.inside, end.op)
            self._ends.setdefault(end.channel, {_HOST_X: [], _CORE_X: []})[x].append((y + 14, end))

    def _steps_to_partner(self, x: int, end: End) -> int:
        """An end whose partner is drawn already, or missing, goes first. Otherwise the one that has longest to wait."""
        other = self._queues[_HOST_X + _CORE_X - x]
        found = (index for index, item in enumerate(other) if isinstance(item, End) and item.channel == end.channel)
        return -next(found, 2**31)

    def _box(self, x: int, y: int, style: str, lines: Sequence[str], inside: Sequence[str], title: str) -> None:
        rows = [(line, "") for line in lines] + [(f"inside {' / '.join(inside)}", "soft")] * bool(inside)
        height = len(rows) * _LINE + 12
        texts = (_text(x + 20, y + 18 + i * _LINE, row, _LANE_CHARACTERS, s) for i, (row, s) in enumerate(rows))
        self.parts.append(
            f'<g><title>{escaped(title)}</title><rect class="{style}" x="{x + _PADDING}" y="{y}" '
            f'width="{_LANE - 2 * _PADDING}" height="{height}" rx="6"/>{"".join(texts)}</g>'
        )
        self._free[x] = y + height + _PADDING

    def _join(self, host: Sequence[tuple[int, End]], core: Sequence[tuple[int, End]]) -> None:
        """Ends pair up in order. If one side has more, the other's last serves them all."""
        left, right, middle = _HOST_X + _LANE - _PADDING, _CORE_X + _PADDING, _WIDTH // 2
        for index in range(max(len(host), len(core))):
            ends = [side[min(index, len(side) - 1)] for side in (host, core) if side]
            (host_y, at_host), (core_y, end) = ends[0], ends[-1]
            points = [f"{left if host else middle} {host_y}", f"{right if core else middle} {core_y}"]
            source, target = points if end.direction is Direction.TO_CORE else reversed(points)
            name = end.key or ("arguments" if end.direction is Direction.TO_CORE else "results")
            types = max((end.types, at_host.types), key=lambda each: len("".join(each)))  # One may have the shapes.
            # A feed outlives launches, so another graph may well serve it.
            is_loose, y = not (host and core) and end.key not in (INFEED, OUTFEED), (host_y + core_y) // 2
            note = (
                f": no end on the {'core' if host else 'host'}"
                if is_loose
                else ""
                if host
                else ": no host op in this graph"
            )
            style = "loose" if is_loose else "" if end.key else "launch"
            self.parts += [
                f'<path class="arrow {style}" d="M{source}L{target}"/>',
                _text(middle, y - 7, name, _GAP_CHARACTERS, "", "middle"),
                _text(middle, y + 16, _spelled(types) + note, _GAP_CHARACTERS, "bad" if is_loose else "soft", "middle"),
            ]


def _spelled(types: Sequence[str]) -> str:
    runs = ((name, len(list(run))) for name, run in groupby(types))
    return ", ".join(name if count == 1 else f"{name} \u00d7{count}" for name, count in runs) or "none"


def _text(x: int, y: int, text: str, length: int, style: str, anchor: str = "start") -> str:
    whole = f"<title>{escaped(text)}</title>" if len(text) > length else ""
    shown = escaped(shortened(text, length))
    return f'<text class="{style}" x="{x}" y="{y}" text-anchor="{anchor}">{whole}{shown}</text>'
