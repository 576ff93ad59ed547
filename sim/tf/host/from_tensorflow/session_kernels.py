"""Host ops of a step that a TensorFlow 1 Session runs. Its tables, iterators and queues are in its own runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from typing import Any

import numpy as np
import tensorflow as tf

from tpusim.devices.machine.mirrors import Heap
from tpusim.tf import private
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Graph, Node, Ref, Shape
from tpusim.tf.graph.ops import make_node
from tpusim.tf.graph.reader import parse_ref
from tpusim.tf.graph.writer import serialize_graph
from tpusim.tf.host.dataflow import Values
from tpusim.tf.host.from_tensorflow.kernels import Kernels
from tpusim.tf.host.from_tensorflow.tensors import tensor_of
from tpusim.tf.host.variables import Variables
from tpusim.tf.kernels.kernel import failure
from tpusim.tf.lowering.host import Evaluator
from tpusim.tf.private.excerpts import brief, with_library
from tpusim.tf.private.queues import QUEUE_MAKERS, QueueLimits
from tpusim.tf.private.session_runtime import Runtime
from tpusim.tf.private.sessions import reference_inputs

# Ours. On a node that reads or changes reference variables: their nodes in the script's graph.
REFERENCES = "_tpusim_references"
_OF_ONE_STEP = ("Anonymous", "Stack", "TensorArray")
_VARIANT = DType.VARIANT.value
_AS_TEXT = (DType.RESOURCE, DType.VARIANT)  # These can be neither fed nor fetched as they are.


@dataclass(frozen=True, eq=False)
class Handle:
    """To one of the Session's resources."""

    serialized: bytes
    limits: QueueLimits = field(default_factory=QueueLimits)


def outlasts_a_step(op: str) -> bool:
    """Of an op that makes a handle."""
    return not op.startswith(_OF_ONE_STEP)


class SessionKernels(Kernels):
    """With all else that the steps of one Session share, though each has its own graph."""

    def __init__(self, heap: Heap, seed: int, runtime: Runtime) -> None:
        super().__init__(heap, seed, is_shared=True)
        self.variables = Variables(heap)
        self.evaluator = Evaluator(seed, stream_of=lambda node: (node.name, node.attrs.get("seed2")))
        self.programs: dict[object, Any] = {}  # What has been compiled, by the cluster's contents.
        self._runtime = runtime
        self._numbers = count()

    @staticmethod
    def _prepare_tensorflow() -> None:
        """The script is under way, and its random ops go on where they were."""

    @staticmethod
    def why_not(node: Node, graph: Graph) -> tuple[str, str] | None:
        return None if REFERENCES in node.attrs else Kernels.why_not(node, graph)

    def kernel(self, node: Node, graph: Graph, dtypes: Sequence[DType]) -> Callable[[Values], Values]:
        in_session = cache(partial(self._in_session, node, graph, dtypes))
        makes_a_handle = DType.RESOURCE in node.dtypes or "shared_name" in node.attrs
        if REFERENCES in node.attrs or (makes_a_handle and outlasts_a_step(node.op)):
            return lambda inputs: in_session()(inputs)
        alone = super().kernel(node, graph, dtypes)
        return lambda inputs: (in_session() if any(type(each) is Handle for each in inputs) else alone)(inputs)

    @staticmethod
    def _limits(queue: Any) -> QueueLimits:
        return queue.limits if type(queue) is Handle else Kernels._limits(queue)

    def handles(self, tensors: Sequence[str]) -> list[Handle]:
        """The values of those tensors of the script's graph."""
        nodes = tuple(
            make_node(f"tpusim.{next(self._numbers)}", "SerializeTensor", [parse_ref(each)], {"T": DType.RESOURCE})
            for each in tensors
        )
        self._runtime.add(serialize_graph(Graph(nodes)))
        values = self._runtime.run({}, [str(Ref(node.name)) for node in nodes])
        attrs = (self._runtime.graph.get_tensor_by_name(each).op.node_def.attr for each in tensors)
        return list(map(Handle, values, (QueueLimits.of({name: each[name].i for name in each}) for each in attrs)))

    def _in_session(self, node: Node, graph: Graph, dtypes: Sequence[DType]) -> Callable[[Values], Values]:
        """Adds a copy of the node to the runtime's graph."""
        variables = [Ref(each.decode()) for each in node.attrs.get(REFERENCES, ())]
        if variables and not node.inputs:
            return partial(self._run_in_session, node, {}, list(map(str, variables)), [], ())
        name = f"tpusim.{next(self._numbers)}"
        inputs = dict(zip(reference_inputs(node.op), variables, strict=True))
        added, feeds, fetches = list[Node](), dict[str, int](), list[str]()

        def add(op: str, sources: Sequence[Ref], **attrs: Any) -> Ref:
            added.append(make_node(f"{name}/{len(added)}", op, sources, attrs))
            return Ref(added[-1].name)

        for index, dtype in enumerate(dtypes):
            if index not in inputs:
                fed = add("Placeholder", (), dtype=DType.STRING if dtype in _AS_TEXT else dtype, shape=Shape())
                inputs[index] = add("ParseTensor", [fed], out_type=dtype) if dtype in _AS_TEXT else fed
                feeds[str(fed)] = index
        copy, functions = with_library(node, graph)
        attrs = {key: value for key, value in copy.attrs.items() if not key.startswith("_")}
        added.append(Node(name, node.op, tuple(ref for _, ref in sorted(inputs.items())), (), attrs, node.dtypes))
        for slot, dtype in enumerate(node.dtypes):
            output = Ref(name, slot)
            fetches.append(str(add("SerializeTensor", [output], T=dtype) if dtype in _AS_TEXT else output))
        self._runtime.add(serialize_graph(Graph(tuple(added), functions)))
        return partial(self._run_in_session, node, feeds, fetches, [name], dtypes)

    def _run_in_session(
        self,
        node: Node,
        feeds: dict[str, int],
        fetches: Sequence[str],
        targets: Sequence[str],
        dtypes: Sequence[DType],
        inputs: Values,
    ) -> Values:
        if any(dtypes[index] is DType.RESOURCE and type(inputs[index]) is not Handle for index in feeds.values()):
            raise failure(
                node,
                "in a run that uses the TPU, it cannot take a variable, or a resource that this run has made.",
                "run it by itself, before or after.",
            )
        try:
            given = {name: _encoded(inputs[index], dtypes[index]) for name, index in feeds.items()}
            outputs = self._runtime.run(given, fetches, targets)
        except tf.errors.OpError as error:
            raise failure(node, f"{brief(error)}.") from error
        if node.op in QUEUE_MAKERS:
            return [Handle(outputs[0], QueueLimits.of(node.attrs))]
        return list(map(_decoded, outputs, node.dtypes))


def _encoded(value: Any, dtype: DType) -> Any:
    if dtype is DType.VARIANT:
        return np.array(private.execute("SerializeTensor", ("T", _VARIANT), [value], 1)[0].numpy(), object)
    return np.array(value.serialized, object) if dtype is DType.RESOURCE else np.asarray(value)


def _decoded(value: Any, dtype: DType) -> Any:
    if dtype is DType.RESOURCE:
        return Handle(value)
    if dtype is DType.VARIANT:
        text = tensor_of(np.array(value, object), DType.STRING)
        return private.execute("ParseTensor", ("out_type", _VARIANT), [text], 1)[0]
    return np.asarray(value, object if dtype is DType.STRING else None)
