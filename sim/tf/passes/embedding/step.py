"""The function around a split cluster, as four functions, and the calls that run them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tpusim.devices.common.walks import reachable
from tpusim.tf.graph.ir import Function, Node, Ref
from tpusim.tf.graph.order import descendants
from tpusim.tf.graph.vocabulary import ANONYMOUS
from tpusim.tf.passes.edit import Library, Names, Rewiring, argument, prune, with_arguments, without_attrs
from tpusim.tf.passes.embedding.flatten import effects, predecessors
from tpusim.tf.passes.embedding.programs import PART
from tpusim.tf.passes.embedding.tags import TAG, Part


@dataclass(frozen=True)
class Piece:
    """One part's function. `inputs` and `outputs` are the values of the original that it takes and gives."""

    function: Function
    inputs: tuple[Ref, ...]
    outputs: tuple[Ref, ...]
    effects: Mapping[Hashable, bool]

    def conflicts_with(self, other: "Piece") -> bool:
        shared = self.effects.keys() & other.effects.keys()
        return any(self.effects[state] or other.effects[state] for state in shared)


Pieces: TypeAlias = Mapping[Part, Piece]


def claim(function: Function) -> dict[str, Part]:
    """The part of each node but the arguments. Constants go with the rest, and are copied to their users."""
    work = [node for node in function.nodes if node.op not in ("_Arg", "Const")]
    clusters = {part: [node.name for node in work if node.text(PART) == part] for part in Part}
    owners = dict.fromkeys(descendants(work, clusters[Part.BACKWARD]), Part.BACKWARD)
    forward = predecessors(function, clusters[Part.FORWARD]).intersection(node.name for node in work)
    owners |= dict.fromkeys(forward, Part.FORWARD)

    neighbours: dict[str, list[str]] = {node.name: [] for node in work if node.name not in owners}
    # A replica's input enters through a TPU op, so what makes it is the TensorCore's even if only B uses it.
    backward = (function.by_name[name] for name in clusters[Part.BACKWARD])
    seeds = [
        ref.node for node in backward for ref in node.inputs[: len(node.attrs["Tinputs"])] if ref.node in neighbours
    ]
    for node in (node for node in work if node.name in neighbours):
        if node.op == "_TPUReplicate" or not forward.isdisjoint(node.predecessors):
            seeds.append(node.name)
        for name in filter(neighbours.__contains__, node.predecessors):
            neighbours[name].append(node.name)
            neighbours[node.name].append(name)
    owners |= dict.fromkeys(reachable(seeds, neighbours.__getitem__), Part.CORE)
    return {node.name: owners.get(node.name, Part.NON_TPU) for node in function.nodes if node.op != "_Arg"}


def outline(function: Function, owners: Mapping[str, Part], library: Library) -> Pieces:
    members = {part: [node for node in function.nodes if owners.get(node.name) is part] for part in Part}
    taken = {
        part: tuple(dict.fromkeys(ref for node in nodes for ref in node.inputs if owners.get(ref.node) is not part))
        for part, nodes in members.items()
    }
    inputs = {part: tuple(r for r in refs if function.by_name[r.node].op != "Const") for part, refs in taken.items()}
    wanted = dict.fromkeys((*(ref for refs in inputs.values() for ref in refs), *function.results))
    pieces = {}
    for part, nodes in members.items():
        names = Names(node.name for node in function.nodes if node.op != "_Arg")
        arguments = [_argument_for(function, ref, names) for ref in inputs[part]]
        constants = [function.by_name[ref.node] for ref in taken[part] if ref not in inputs[part]]
        rewiring = Rewiring(
            {ref: Ref(node.name) for ref, node in zip(inputs[part], arguments, strict=True)},
            {name: () for name, owner in owners.items() if owner is not part},
        )
        body = tuple(without_attrs(node, TAG) for node in (*constants, *map(rewiring.apply, nodes)))
        outputs = tuple(ref for ref in wanted if owners.get(ref.node) is part)
        own = with_arguments(Function(body, f"{function.name}_{part}", outputs), arguments)
        own = library.add(prune(own, library.graph))
        # What a step makes for itself, no other step can touch.
        shared = {
            state: writes
            for state, writes in effects(function, nodes, library.graph).items()
            if not (isinstance(state, Ref) and function.by_name[state.node].text("shared_name") == ANONYMOUS)
        }
        pieces[part] = Piece(own, inputs[part], outputs, shared)
    return pieces


def _argument_for(function: Function, ref: Ref, names: Names) -> Node:
    source = function.by_name[ref.node]
    if source.op == "_Arg":
        return replace(source, name=names.fresh(source.name))
    return argument(names.fresh(f"{ref.node}_{ref.slot}"), function.dtype(ref))


def pick(values: Mapping[Ref, Ref], refs: Sequence[Ref]) -> list[Ref]:
    return [values[ref] for ref in refs]
