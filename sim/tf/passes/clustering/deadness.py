"""Under which Switch conditions each node runs. A cluster runs whole or not at all, so its nodes must agree."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tpusim.tf.graph.ir import Body, Node, Ref


class _Side(NamedTuple):
    predicate: Ref
    is_true: bool


# All of the terms hold. A term is a _Side, or a frozenset of conditions of which one holds.
Condition: TypeAlias = frozenset[Hashable]
_ALWAYS: Condition = frozenset()
_NEVER: Condition = frozenset({frozenset()})


def liveness(body: Body) -> dict[str, Condition]:
    """Equal conditions are alive together. Unequal ones may be too, where that is not plain from their form."""
    alive: dict[str, Condition] = {}

    def of_value(ref: Ref) -> Condition:
        source = body.by_name[ref.node]
        return _all([alive[ref.node], _side(body, source, ref.slot)]) if source.op == "Switch" else alive[ref.node]

    for node in body.nodes:
        values = list(map(of_value, node.inputs))
        alive[node.name] = (
            _any(values) if node.op == "Merge" else _all([*values, *map(alive.__getitem__, node.control)])
        )
    return alive


def _side(body: Body, switch: Node, slot: int) -> Condition:
    source = body.by_name[switch.inputs[1].node]
    if source.op == "Const" and source.attrs["value"].ndim == 0:
        return _ALWAYS if bool(source.attrs["value"]) == bool(slot) else _NEVER
    return frozenset({_Side(switch.inputs[1], bool(slot))})


def _has_both_sides(terms: Iterable[Hashable]) -> bool:
    predicates = [term.predicate for term in terms if isinstance(term, _Side)]
    return len(set(predicates)) < len(predicates)


def _all(conditions: Sequence[Condition]) -> Condition:
    distinct = set(conditions) - {_ALWAYS}
    if len(distinct) == 1:
        return distinct.pop()
    terms = _ALWAYS.union(*distinct)
    return _NEVER if _NEVER in distinct or _has_both_sides(terms) else terms


def _any(conditions: Sequence[Condition]) -> Condition:
    possible = set(conditions) - {_NEVER}
    if not possible:
        return _NEVER
    common = frozenset.intersection(*possible)
    rests = frozenset(condition - common for condition in possible)
    if _ALWAYS in rests or _has_both_sides(term for rest in rests if len(rest) == 1 for term in rest):
        return common
    return common | {rests}
