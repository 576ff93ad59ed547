"""The core's and the host's halves of one function, and the transfer nodes that join them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Function, Node, Ref
from tpusim.tf.graph.ops import make_node
from tpusim.tf.graph.order import ancestors
from tpusim.tf.graph.vocabulary import SHAPES, TRANSFER_CORE, on_host
from tpusim.tf.passes.edit import Names, Rewiring, outputs, with_attrs, with_control


@dataclass(eq=False)
class Halves:
    """Both halves keep the names of `function`'s nodes.

    `lifted` names the arguments that the host has without a transfer. For each, `outer` has the caller's value.
    """

    function: Function
    lifted: frozenset[str]
    logical_core: int
    caller: "Halves | None" = None
    outer: Mapping[str, Ref] = field(default_factory=dict)
    core: list[Node] = field(default_factory=list)
    host: list[Node] = field(default_factory=list)
    results: tuple[Ref, ...] = ()
    selector: str = ""  # In a loop's condition, the host node that receives the answer.
    _last_transfer: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.names = Names(self.function.by_name)
        self.key = Ref(self.names.fresh("key"))

    def host_has(self, ref: Ref) -> bool:
        return ref.node in self.lifted or on_host(self.function.by_name[ref.node])

    def core_function(self) -> Function:
        transfers = (node.name for node in self.core if "_xla_token_input_nodes" in node.attrs)
        effects = (name for name in self.function.control_results if not on_host(self.function.by_name[name]))
        control = tuple(dict.fromkeys((*effects, *transfers)))
        return replace(self.function, nodes=tuple(self.core), results=self.results, control_results=control)

    def core_arguments(self, is_loop_body: bool) -> set[int]:
        """The arguments that the core uses, other than to hand them to the next iteration."""
        arguments = self.function.arguments
        used = {ref.node for node in self.core for ref in node.inputs}
        used.update(r.node for i, r in enumerate(self.results) if not is_loop_body or r.node != arguments[i].name)
        return {index for index, node in enumerate(arguments) if node.name in used}

    def host_arguments(self) -> set[int]:
        used = {ref.node for node in self.host for ref in node.inputs}
        return {index for index, node in enumerate(self.function.arguments) if node.name in used}

    def add_core_transfer(self, node: Node) -> Node:
        """Each one takes the token of the one before."""
        tokens = (b"_xla_token_arg_node", *(name.encode() for name in self._last_transfer))
        attrs = {"_xla_token_input_nodes": tokens, "_xla_original_oc_node_name": node.name.encode()}
        self.core.append(with_control(with_attrs(node, attrs), self._last_transfer))
        self._last_transfer = (node.name,)
        return self.core[-1]

    def receive(self, name: str, key: str, dtypes: Iterable[DType], core: int, source: str) -> Node:
        return self._host_transfer(name, "_XlaRecvAtHost", (), {"Toutputs": tuple(dtypes)}, key, core, source)

    def send(self, name: str, key: str, refs: Sequence[Ref], core: int, source: str) -> Node:
        dtypes = tuple(map(self.function.dtype, refs))
        return self._host_transfer(name, "_XlaSendFromHost", refs, {"Tinputs": dtypes}, key, core, source)

    def _host_transfer(
        self, name: str, op: str, refs: Sequence[Ref], types: Mapping[str, Any], key: str, core: int, source: str
    ) -> Node:
        attrs = {**types, "key": key.encode(), "device_ordinal": 0, "_xla_has_host_transfer": True, TRANSFER_CORE: core}
        return make_node(self.names.fresh(name), op, (*refs, self.key), attrs, source=source)

    def shape_graph(self, name: str, send: Node) -> Function:
        """What a send's values are made from, back to the receives, whose shapes the core knows when it compiles."""
        nodes: list[Node] = []
        self._copy_ancestry([Ref(send.name)], Names(), nodes)
        return Function(tuple(nodes), name, control_results=(nodes[-1].name,))

    def _copy_ancestry(self, roots: Sequence[Ref], names: Names, nodes: list[Node]) -> list[Ref]:
        """Add to `nodes`, going on into the callers for lifted arguments. Returns what the roots became."""
        key = make_node(self.key.node, "Placeholder", attrs={"dtype": DType.STRING})
        by_name = {node.name: node for node in (key, *self.function.arguments, *self.host)}
        needed = ancestors(by_name, (ref.node for ref in roots), control=False)
        rewiring = Rewiring()
        if self.caller and (lifted := [name for name in self.outer if name in needed]):
            inherited = self.caller._copy_ancestry([self.outer[name] for name in lifted], names, nodes)
            rewiring.values.update(zip(map(Ref, lifted), inherited, strict=True))
        for name, node in by_name.items():
            if name in needed and name not in self.outer:
                copy = _stand_in(node) if node.op == "_Arg" else rewiring.apply(node)
                if SHAPES in node.attrs and DType.RESOURCE not in node.dtypes:
                    copy = with_attrs(copy, {"_output_shapes": node.attrs[SHAPES]})
                nodes.append(replace(copy, name=names.fresh(name), control=()))
                rewiring.values.update(zip(outputs(node), outputs(nodes[-1]), strict=True))
        return [rewiring.values.get(ref, ref) for ref in roots]


def _stand_in(node: Node) -> Node:
    if node.attrs.get("_handle_dtypes"):
        attrs = {"dtype": node.attrs["_handle_dtypes"][0], "shape": node.attrs["_handle_shapes"][0]}
        return make_node(node.name, "VarHandleOp", attrs=attrs)
    return make_node(node.name, "Placeholder", attrs={"dtype": node.dtypes[0], "shape": node.attrs[SHAPES][0]})
