"""The page's drawings that need no script: memory over time, and the wait-for graph."""

import math
from collections import Counter
from collections.abc import Sequence

from tpusim.channels.waits import Edge
from tpusim.devices.common.units import format_bytes
from tpusim.report.text import format_seconds
from tpusim.support.markup import escaped, shortened

EDGES_MAX = 12
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 520, 170, 70, 10, 22
_NODE_HEIGHT, _CHARACTER_WIDTH = 34, 7.6
Point = complex  # x + yj, which makes the geometry plain arithmetic.


def memory_chart(levels: Sequence[tuple[int, int]], end: int) -> str:
    """Each column of pixels shows the most that was in use during it, so that no peak is lost."""
    columns, floor = [0] * (_WIDTH - _LEFT), _HEIGHT - _BOTTOM
    for (start, nbytes), stop in zip(levels, [*(at for at, _ in levels[1:]), end], strict=True):
        first, last = (min(at * len(columns) // max(end, 1), len(columns) - 1) for at in (start, stop))
        columns[first : last + 1] = (max(each, nbytes) for each in columns[first : last + 1])
    peak = max(*columns, 1)
    steps = "".join(f"V{floor - (floor - _TOP) * nbytes / peak:.1f}h1" for nbytes in columns)
    parts = [f'<path class="used" d="M{_LEFT} {floor}{steps}V{floor}z"/>']
    for share, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):
        y, x = floor - (floor - _TOP) * share, _LEFT + len(columns) * share
        parts += [
            f'<path class="grid" d="M{_LEFT} {y}H{_WIDTH}"/>',
            f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{format_bytes(round(peak * share))}</text>',
            f'<text x="{x}" y="{_HEIGHT - 4}" text-anchor="{anchor}">{format_seconds(end * share / 1e9)}</text>',
        ]
    return _svg(_WIDTH, _HEIGHT, "Memory in use over time", parts)


def wait_chart(edges: Sequence[Edge]) -> str:
    """The devices on an ellipse, with a numbered arrow from each waiter to what it waits for."""
    edges = edges[:EDGES_MAX]
    names = list(dict.fromkeys(name for edge in edges for name in (edge.waiter, edge.awaited)))
    radius = 0 if len(names) <= 2 else 40 + 14 * len(names)
    repeats = max(Counter((edge.waiter, edge.awaited) for edge in edges).values())
    width, height = 640, 2 * radius + 70 + 44 * repeats
    turns = {name: 2 * math.pi * index / len(names) for index, name in enumerate(names)}
    at = {name: Point(width / 2 - 220 * math.cos(t), height / 2 - radius * math.sin(t)) for name, t in turns.items()}
    labels = {name: shortened(name, 22) for name in names}
    half = {name: Point(len(label) * _CHARACTER_WIDTH / 2 + 14, _NODE_HEIGHT / 2) for name, label in labels.items()}
    parts = [
        '<marker id="head" viewBox="0 0 10 10" refX="9" refY="5" markerWidth="7" markerHeight="7" orient="auto">'
        '<path class="head" d="M0 0L10 5L0 10z"/></marker>'
    ]
    drawn: Counter[tuple[str, str]] = Counter()
    for number, edge in enumerate(edges, 1):
        drawn[edge.waiter, edge.awaited] += 1
        source, target = at[edge.waiter], at[edge.awaited]
        sideways = -1j * (target - source) / (abs(target - source) or 1)
        bend = (source + target) / 2 + sideways * 44 * drawn[edge.waiter, edge.awaited]
        start, stop = _border(source, half[edge.waiter], bend), _border(target, half[edge.awaited], bend)
        middle = (start + 2 * bend + stop) / 4
        parts += [
            f'<path class="edge" marker-end="url(#head)" d="M{_xy(start)}Q{_xy(bend)} {_xy(stop)}"/>',
            f'<g transform="translate({_xy(middle)})"><circle class="head" r="10"/>'
            f'<text class="number" y="4" text-anchor="middle">{number}</text></g>',
        ]
    waiters = {edge.waiter for edge in edges}
    for name, size in half.items():
        parts.append(
            f'<g transform="translate({_xy(at[name])})"><title>{escaped(name)}</title>'
            f'<rect class="node{" stuck" * (name in waiters)}" x="{-size.real:.1f}" y="{-size.imag}" '
            f'width="{2 * size.real:.1f}" height="{_NODE_HEIGHT}" rx="8"/>'
            f'<text class="name" y="5" text-anchor="middle">{escaped(labels[name])}</text></g>'
        )
    return _svg(width, height, "Who waits for whom", parts)


def _border(centre: Point, half: Point, towards: Point) -> Point:
    """Just outside a box, on the way from its centre."""
    way = towards - centre
    return centre + way / (max(abs(way.real) / (half.real + 3), abs(way.imag) / (half.imag + 3)) or 1)


def _xy(point: Point) -> str:
    return f"{point.real:.1f} {point.imag:.1f}"


def _svg(width: int, height: int, label: str, parts: Sequence[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
