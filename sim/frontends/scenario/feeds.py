"""The two queues between each replica and its host: the step's ends, and the graphs that serve the host's ends."""

from collections.abc import Sequence
from typing import Any

from tpusim.devices.hardware.slices import Device
from tpusim.devices.hlo.types import ArrayType
from tpusim.frontends.scenario.structure import take_apart
from tpusim.frontends.scenario.tensor import Tensor, as_outputs
from tpusim.frontends.scenario.trace import EFFECTS, blaming, current_trace, mistake
from tpusim.frontends.scenario.values import described_type
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Graph, Node, Ref, Shape
from tpusim.tf.graph.ops import make_node


def infeed(like: Any) -> Any:
    """Takes the next entry that `Step.enqueue` gave this replica. `like` describes it by example or by TensorSpec."""
    trace = current_trace("tpusim.infeed")
    scope = trace.core_scope("tpusim.infeed")
    leaves, structure = take_apart(like)
    with blaming("tpusim.infeed"):
        types = [described_type(leaf) for leaf in leaves]
    if not types:
        raise mistake("tpusim.infeed has nothing to take.", "describe at least one tensor.")
    with trace.placed_on(None):
        outputs = scope.add("InfeedDequeueTuple", (), _entry_attrs(types), types=types, chains=[EFFECTS])
    return structure.build(map(Tensor, outputs))


def outfeed(value: Any) -> None:
    """Adds a tensor, or a nest of them, as one entry to the queue that `Step.dequeue` reads."""
    trace = current_trace("tpusim.outfeed")
    scope = trace.core_scope("tpusim.outfeed")
    outputs, structure = as_outputs(value, "tpusim.outfeed")
    if not outputs:
        raise mistake("tpusim.outfeed has nothing to send.", "give it at least one tensor.")
    trace.outfeeds.append((structure, tuple(each.type for each in outputs)))
    attrs = {"dtypes": tuple(each.dtype for each in outputs)}
    with trace.placed_on(None):
        scope.add("OutfeedEnqueueTuple", outputs, attrs, types=[], chains=[EFFECTS])


def _entry_attrs(types: Sequence[ArrayType]) -> dict[str, Any]:
    return {
        "dtypes": tuple(DType.of(type_.dtype) for type_ in types),
        "shapes": tuple(Shape(type_.shape) for type_ in types),
    }


def placeholder(name: str, type_: ArrayType) -> Node:
    return make_node(name, "Placeholder", (), {"dtype": DType.of(type_.dtype), "shape": Shape(type_.shape)})


def replica_placeholders(types: Sequence[ArrayType], replica: int) -> list[Node]:
    return [placeholder(argument_name(index, replica), type_) for index, type_ in enumerate(types)]


def argument_name(index: int, replica: int) -> str:
    return f"argument_{index}/replica_{replica}"


def queue_graph(op: str, types: Sequence[ArrayType], cores: Sequence[Device], source: str) -> Graph:
    """One InfeedEnqueueTuple or OutfeedDequeueTuple for each replica's core, on that core's host."""
    nodes: list[Node] = []
    for replica, core in enumerate(cores):
        values = replica_placeholders(types, replica) if op == "InfeedEnqueueTuple" else []
        attrs = {**_entry_attrs(types), "device_ordinal": core.ordinal}
        host = f"/job:localhost/replica:0/task:{core.host}/device:CPU:0"
        inputs = tuple(Ref(value.name) for value in values)
        nodes += [*values, make_node(f"{op}/replica_{replica}", op, inputs, attrs, device=host, source=source)]
    return Graph(tuple(nodes))
