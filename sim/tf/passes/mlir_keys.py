"""Extraction as the MLIR bridge does it: an exchange for each host op, under numbered keys."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tpusim.tf.graph.calls import IF_OPS, WHILE_OPS, callee
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Body, Function, Graph, Node, Ref, Shape
from tpusim.tf.graph.ops import make_node
from tpusim.tf.graph.vocabulary import LABEL, SHAPES, can_transfer, first_argument, on_host
from tpusim.tf.passes.clusters import map_bodies
from tpusim.tf.passes.edit import Library, Names, Rewiring, identity_n, outputs, with_attrs
from tpusim.tf.passes.extract import Extraction, Splitter, extract_outside_compilation
from tpusim.tf.passes.halves import Halves
from tpusim.tf.passes.isolate import passes_on
from tpusim.tf.passes.shapes import inferred_shape

_EXCHANGE = "host_compute_channel_{}_args"
_PREDICATE = "if_predicate_channel_{}"
_CONDITION = "while_condition_channel_{}"


def extract_with_mlir_keys(graph: Graph) -> Graph:
    """The numbers depend on the whole cluster, so the keys are made as usual and then respelled."""
    taken = Names()
    spellings: dict[str, tuple[str, str]] = {}

    def split(extraction: Extraction, halves: Halves) -> Halves:
        # The host launched the program, so it has the arguments. One of unknown shape is sent, to learn its shape.
        function = halves.function
        halves.lifted |= {node.name for node in function.arguments if inferred_shape(function, Ref(node.name)).is_known}
        splitter = _MlirSplitter(replace(extraction, keys=taken), halves)
        splitter.run()
        for number, (key, form) in enumerate((*splitter.nested_keys(), *splitter.own_keys())):
            spellings[key] = form.format(number), f"host_compute_channel_{number}_retvals"
        return halves

    def respell(body: Body, library: Library) -> Body:
        return replace(body, nodes=tuple(_respelled(node, spellings) for node in body.nodes))

    return map_bodies(extract_outside_compilation(graph, split), respell)


def _respelled(node: Node, spellings: Mapping[str, tuple[str, str]]) -> Node:
    if node.op not in ("XlaHostCompute", "XlaSendToHost", "_XlaRecvAtHost", "_XlaSendFromHost"):
        return node
    if not (found := spellings.get(node.text("key").removesuffix("_dtoh_0"))):
        return node
    to_host, to_core = (key.encode() for key in found)
    if node.op == "XlaHostCompute":
        return with_attrs(node, {"key": b"", "send_key": to_host, "recv_key": to_core})
    keys = {"XlaSendToHost": to_host + b"_dtoh_0", "_XlaRecvAtHost": to_host, "_XlaSendFromHost": to_core}
    return with_attrs(node, {"key": keys[node.op]})


def _folded(function: Function) -> Function:
    """Less the host ops that the bridge simplifies away before it extracts, and so does not number."""
    rewiring, nodes = Rewiring(), list[Node]()
    for node in function.nodes:
        is_numeric = on_host(node) and node.inputs and all(map(can_transfer, node.dtypes))
        shape = inferred_shape(function, node.inputs[0]) if is_numeric else Shape()
        node = rewiring.apply(node)
        if shape.is_known and node.op == "Shape":
            value = np.array(shape.dims, node.dtypes[0].numpy)
            nodes.append(replace(with_attrs(node, {"dtype": node.dtypes[0], "value": value}), op="Const", inputs=()))
        elif (
            shape.is_known
            and node.op in ("Identity", "Reshape")
            and node.attrs[SHAPES] == (shape,)
            and not node.control
        ):
            rewiring.forward(replace(node, inputs=node.inputs[:1]))
        else:
            nodes.append(node)
    return rewiring.finish(function, nodes)


def _through_the_core(halves: Halves, function: Function) -> Function:
    """The bridge infers an unknown shape from one exchange alone, so the core sends all that such an op takes."""
    nodes: list[Node] = []

    def is_static(refs: Sequence[Ref]) -> bool:
        return all(inferred_shape(function, ref).is_known for ref in refs)

    for node in function.nodes:
        via_core = Rewiring()
        for ref in dict.fromkeys(node.inputs) if on_host(node) and not is_static(outputs(node)) else ():
            source, dtype = function.by_name[ref.node], function.dtype(ref)
            is_in_group = on_host(source) and not is_static(source.inputs)
            if (
                can_transfer(dtype)
                and is_static([ref])
                and not (is_in_group or source.op == "Const" or ref.node in halves.lifted)
            ):
                attrs = {"T": dtype, SHAPES: (inferred_shape(function, ref),)}
                nodes.append(make_node(halves.names.fresh(f"{ref.node}/again"), "Identity", [ref], attrs))
                via_core.values[ref] = Ref(nodes[-1].name)
        nodes.append(via_core.apply(node))
    return replace(function, nodes=tuple(nodes))


class _MlirSplitter(Splitter):
    """The host keeps what it has received. A branch or loop there uses the values around it, as a region does."""

    def __init__(self, extraction: Extraction, halves: Halves, loop_state: Collection[str] = ()) -> None:
        halves.function = _through_the_core(halves, _folded(halves.function))
        super().__init__(extraction, halves)
        self._loop_state = loop_state  # The arguments that a loop around this function changes.
        self._received = Rewiring()
        self._inner: dict[str, list[_MlirSplitter]] = {}
        self._conditions: dict[str, str] = {}
        # The keys of this function's exchanges with their forms, and among them its calls, which the bridge inlines.
        self._sequence: list[tuple[str, str] | _MlirSplitter] = []

    def nested_keys(self) -> Iterator[tuple[str, str]]:
        """Those inside the function's branches and loops, innermost first."""
        for name, parts in self._inner.items():
            for part in parts:
                yield from part.nested_keys()
            if name in self._conditions:
                yield self._conditions[name], _CONDITION
            for part in () if callee(self._function.by_name[name], self._graph) else parts:
                yield from part.own_keys()

    def own_keys(self) -> Iterator[tuple[str, str]]:
        for each in self._sequence:
            yield from each.own_keys() if isinstance(each, _MlirSplitter) else [each]

    def _steps(self, mirrored: Collection[str]) -> list[list[Node]]:
        """Program order. Host ops share an exchange only while a value of unknown shape passes between them."""
        function = self._function
        on_core = {ref for node in function.nodes if not on_host(node) for ref in node.inputs} | {*function.results}
        steps: list[list[Node]] = []
        group: dict[str, Node] = {}
        for position, node in enumerate(function.nodes):
            if node.op == "Const":
                steps.append([node])
                continue
            if on_host(node):
                must_close = all(inferred_shape(function, ref).is_known for ref in node.inputs)
            else:
                must_close = node.name in mirrored or not group.keys().isdisjoint(node.predecessors)
            if group and must_close:
                steps.append(list(group.values()))
                group = {}
            if not on_host(node):
                steps.append([node])
                continue
            group[node.name] = node
            later = {ref for each in function.nodes[position + 1 :] for ref in each.inputs} | on_core
            made = (ref for each in group.values() for ref in outputs(each) if ref in later)
            unknown = [ref for ref in made if not inferred_shape(function, ref).is_known]
            if not unknown or not on_core.isdisjoint(unknown):
                steps.append(list(group.values()))
                group = {}
        return [*steps, list(group.values())] if group else steps

    def _arrivals(self) -> Rewiring:
        return self._received

    def _can_lift(self, node: Node, ref: Ref) -> bool:
        is_sent_ahead = ref.node in self._loop_state and not callee(node, self._graph)
        return self._halves.host_has(ref) or (is_sent_ahead and can_transfer(self._function.dtype(ref)))

    def _split_inner(self, node: Node, halves: Halves) -> Halves:
        arguments = list(enumerate(halves.function.arguments))
        if node.op in WHILE_OPS:
            body = self._graph.functions[node.attrs["body"].name]
            state = [each.name for index, each in arguments if not passes_on(body, index)]
        else:
            given = node.inputs[first_argument(node, self._graph) :]
            state = [each.name for index, each in arguments if given[index].node in self._loop_state]
        self._inner.setdefault(node.name, []).append(splitter := _MlirSplitter(self._extraction, halves, state))
        return splitter.run()

    def _tell_host(self, halves: Halves, node: Node, name: str, selector: Ref, dtype: DType) -> Node:
        receive = super()._tell_host(halves, node, name, selector, dtype)
        self._conditions[node.name] = receive.text("key")
        return receive

    def _add_exchange(self, nodes: Sequence[Node], wanted: set[Ref], form: str = _EXCHANGE) -> None:
        before = len(self._halves.core)
        for ref in (ref for node in nodes for ref in node.inputs if ref not in self._received.values):
            if (source := self._function.by_name[ref.node]).op == "Const" and not on_host(source):
                copy = replace(source, name=self._halves.names.fresh(f"{source.name}/copy"), control=(), device="")
                self._halves.host.append(copy)
                self._received.values[ref] = Ref(copy.name)
        super()._add_exchange(nodes, wanted)
        self._sequence += [(n.text("key"), form) for n in self._halves.core[before:] if n.op == "XlaHostCompute"]

    def _send_ahead(self, node: Node, passed: Sequence[Ref]) -> list[Ref]:
        """The selector of a branch goes with what its host ops need, in one exchange."""
        halves, needed = self._halves, [*node.inputs[: first_argument(node, self._graph)], *passed]
        missing = [
            ref for ref in dict.fromkeys(needed) if not halves.host_has(ref) and ref not in self._received.values
        ]
        if missing:
            user = identity_n(
                halves.names.fresh(f"{node.name}/operands"), missing, list(map(self._function.dtype, missing))
            )
            user = replace(with_attrs(user, {LABEL: node.name.encode()}), device=node.device, source=node.source)
            self._add_exchange([user], set(), _PREDICATE if node.op in IF_OPS and len(missing) == 1 else _EXCHANGE)
            halves.host.pop()  # It only stood in for the mirror.
        for part in self._inner[node.name]:
            part._halves.outer = {name: self._received.values.get(r, r) for name, r in part._halves.outer.items()}
            self._sequence += [part] if callee(node, self._graph) else []
        return [self._received.values.get(ref, ref) for ref in needed]
