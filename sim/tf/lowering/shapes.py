"""Shape inference. An op's shape rule is its lowering, run on types alone."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tpusim.channels.faults import CompileError
from tpusim.devices.builder.constants import fold
from tpusim.devices.builder.ops import Builder, BuildError, Op, broadcast_shapes
from tpusim.devices.hlo.types import ArrayType
from tpusim.tf import extra, kernels
from tpusim.tf.graph.calls import CASE_OPS, IF_OPS, WHILE_OPS, called_functions, callee
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Function, Graph, Node, Shape
from tpusim.tf.graph.ops import constant_inputs, flat_dtypes, signature
from tpusim.tf.graph.shardings import MANUAL_OPS
from tpusim.tf.lowering.known import MAX_PARTIAL_ELEMENTS, UNKNOWN, Known, common, refined
from tpusim.tf.lowering.list_shapes import infer_list_op
from tpusim.tf.lowering.ops import RULES, control, selection
from tpusim.tf.lowering.ops.embedding.shapes import embedding_shapes
from tpusim.tf.lowering.program import Lowering
from tpusim.tf.lowering.rules import NotBuiltIn, NotConstant, Rule, require
from tpusim.tf.lowering.values import Symbol, Variable

__all__ = ["UNKNOWN", "Known", "infer_body", "infer_node"]

MAX_VALUE_ELEMENTS = 1 << 12
# Stand-ins for an unknown size. What comes out the same for all of them does not depend on it.
_PROBES = (0, 1, 2, 55440)
_VALUE_PROBES = (0, 1, 2, -1)  # The same, for an unknown integer that decides a shape.
_MOST_PROBED_INPUTS = 3
_MOVES_SIZES = ("Cast", "ConcatV2", "Pack", "StridedSlice")
_STATES_SHAPES = IF_OPS | CASE_OPS | WHILE_OPS | {"OptionalGetValue"}
_SAME_AS_INPUT = ("CollectivePermute", "CrossReplicaSum", "InplaceAdd", "TPUReplicatedOutput", "XlaAllReduce")


def infer_node(graph: Graph, node: Node, inputs: Sequence[Known], *, strict: bool = False) -> list[Known]:
    """What is known of each output. An op that does not suit its inputs raises CompileError only if `strict`."""
    return _Inference(graph, strict).node(node, inputs)


def infer_body(graph: Graph, function: Function, given: Mapping[str, Sequence[Known]]) -> dict[str, Sequence[Known]]:
    """What is known of the outputs of each node, by name. The nodes in `given` have the outputs given."""
    return _Inference(graph, strict=False, asks_tensorflow=True).body(function, given)


@dataclass(frozen=True)
class _Inference:
    graph: Graph
    strict: bool
    callers: tuple[Function, ...] = ()
    asks_tensorflow: bool = False  # Whether to ask TensorFlow about ops that only its kernels run.

    def node(self, node: Node, inputs: Sequence[Known]) -> list[Known]:
        found = None
        try:
            found = self._outputs(node, inputs)
        except (NotBuiltIn, NotConstant):
            pass
        except BuildError as error:
            if self.strict:
                raise CompileError(error.finding(CompileError, node.origin)) from None
        count = len(node.dtypes)
        outputs = list(found) if found is not None and len(found) == count else [UNKNOWN] * count
        stated = node.attrs.get("output_shapes", ()) if node.op in _STATES_SHAPES else ()
        hints = node.attrs.get("_output_shapes") or stated
        if len(hints) != count:
            return outputs
        return [
            known if dtype is DType.RESOURCE else replace(known, shape=refined(known.shape, hint))
            for known, hint, dtype in zip(outputs, hints, node.dtypes, strict=True)
        ]

    def body(self, function: Function, given: Mapping[str, Sequence[Known]]) -> dict[str, Sequence[Known]]:
        inner, known = replace(self, callers=(*self.callers, function)), dict(given)
        for node in function.nodes:
            if node.name not in known:
                known[node.name] = inner.node(node, [known[ref.node][ref.slot] for ref in node.inputs])
        return known

    def _call(self, function: Function, inputs: Sequence[Known]) -> list[Known]:
        if function in self.callers:
            return [UNKNOWN] * len(function.results)
        known = self.body(function, {node.name: [x] for node, x in zip(function.arguments, inputs, strict=False)})
        return [known[ref.node][ref.slot] for ref in function.results]

    def _loop(self, body: Function, inputs: Sequence[Known]) -> list[Known]:
        state = list(inputs)
        while True:
            wider = [common(*pair) for pair in zip(state, self._call(body, state), strict=False)]
            if all(after is before for after, before in zip(wider, state, strict=False)):
                return wider
            state = wider

    def _outputs(self, node: Node, inputs: Sequence[Known]) -> Sequence[Known] | None:
        if function := callee(node, self.graph):
            return self._call(function, inputs)
        if node.op in IF_OPS | CASE_OPS:
            branches = [self._call(branch, inputs[1:]) for branch in called_functions(node, self.graph)]
            return [common(*results) for results in zip(*branches, strict=False)]
        if node.op in WHILE_OPS:
            return self._loop(called_functions(node, self.graph)[1], inputs)
        shapes = kernels.infer_shapes(node, [known.shape for known in inputs])
        if shapes is not None and (
            node.op not in RULES or node.op in selection.family.rules or DType.STRING in node.dtypes
        ):
            return [Known(shape) for shape in shapes]
        if shapes := embedding_shapes(node, [known.shape for known in inputs]):
            return [Known(shape) for shape in shapes]
        if (declared := _declared(node, inputs)) is not None:
            return declared
        if "TensorList" in node.op and (listed := infer_list_op(node, inputs)):
            return listed
        if node.op in ("AddN", "ZerosLike") and DType.VARIANT in node.dtypes:
            return [common(*inputs)]
        rule = RULES.get(node.op)
        if (rule is None or rule.family is selection.family) and self.asks_tensorflow:
            return _from_tensorflow(self.graph, node, inputs)
        if rule is None or not (rule.family.on_host or node.op in ("AllToAll", "XlaReplicaId", *MANUAL_OPS)):
            return None
        if self.strict:
            return _by_rule(rule, node, inputs)
        try:
            return _moved_sizes(rule, node, inputs) or _by_rule(rule, node, inputs)
        except NotConstant:
            return _for_any_sizes(rule, node, inputs)


def _declared(node: Node, inputs: Sequence[Known]) -> Sequence[Known] | None:
    """The outputs of ops that pass their inputs on, or state their shapes in an attribute."""
    attrs = node.attrs
    if node.op in control.forwarding.rules:
        return inputs
    if node.op in _SAME_AS_INPUT:
        return [Known(inputs[0].shape, dtype=inputs[0].dtype)] * len(node.dtypes)
    match node.op:
        case "Const":
            return [Known(Shape(attrs["value"].shape), attrs["value"])]
        case "TPUReplicatedInput":
            return [common(*inputs)]
        case "VarHandleOp":
            return [Known(attrs["shape"], dtype=attrs["dtype"])]
        case "ReadVariableOp":
            return [Known(inputs[0].shape)]
        case "EnsureShape":
            shape = refined(inputs[0].shape, attrs["shape"])
            fits = not shape.is_known or attrs["shape"].admits(shape.dims)
            require(fits, f"a tensor of shape {shape} does not have the expected shape {attrs['shape']}")
            return [Known(shape, inputs[0].value)]
        case "Placeholder" | "PlaceholderV2" | "PlaceholderWithDefault" | "XlaRecvFromHost":
            return [Known(attrs["shape"])]
        case "InfeedDequeue" | "OutfeedDequeue" | "OutfeedDequeueV2":
            return [Known(attrs["shape"])]
        case "InfeedDequeueTuple" | "OutfeedDequeueTuple" | "OutfeedDequeueTupleV2" | "XlaHostCompute":
            return [Known(shape) for shape in attrs["shapes"]]
    return None


def _from_tensorflow(graph: Graph, node: Node, inputs: Sequence[Known]) -> Sequence[Known] | None:
    declared, hints = signature(node.op), node.attrs.get("_output_shapes")
    is_settled = not node.dtypes or (hints and all(hint.is_known for hint in hints))
    if declared is None or is_settled or node.op.startswith(("_", "PyFunc")) or not extra.is_available():
        return None
    from tpusim.tf.lowering.from_tensorflow.shapes import infer_shapes

    dtypes = flat_dtypes(declared.inputs, node.attrs)
    shapes = infer_shapes(node, graph, [(dtype, x.shape, x.value) for dtype, x in zip(dtypes, inputs, strict=True)])
    return [Known(shape) for shape in shapes] if shapes else None


def _lowered(rule: Rule, node: Node, inputs: Sequence[Known], probe: int) -> list[Known]:
    """Lowers the node with `probe` for each unknown size."""
    builder, symbols = Builder(node.op), list[Symbol]()
    declared = signature(node.op)
    dtypes = flat_dtypes(declared.inputs, node.attrs) if declared else ()
    require(len(dtypes) == len(inputs), f"it takes {len(dtypes)} inputs, not {len(inputs)}")
    for number, (known, dtype) in enumerate(zip(inputs, dtypes, strict=True)):
        if number < rule.variables:
            dtype = known.dtype or node.attrs.get("dtype") or node.attrs.get("T", DType.FLOAT)
        if dtype.numpy.hasobject and not (dtype is DType.STRING and rule.strings):
            raise NotBuiltIn(f"an input of type {dtype}")
        shape = tuple(probe if size < 0 else size for size in known.shape.dims or ())
        value = known.value if number >= rule.variables else None
        x = builder.constant(value) if value is not None else builder.parameter(number, ArrayType(dtype.numpy, shape))
        symbols.append(Variable(node.inputs[number].node, x) if number < rule.variables else x)
    replicas = inputs[1].value if node.op == "AllToAll" else None
    program = Lowering(Graph(()), builder, 1 if replicas is None else replicas.size)
    outputs = [x for x in program.apply(rule, node, symbols) if isinstance(x, Op)]
    foldable = node.op != "VarIsInitializedOp"  # Its answer changes as the graph runs.
    return [
        Known(
            Shape(x.shape), fold(x) if foldable and not x.run_time_cause and x.largest <= MAX_VALUE_ELEMENTS else None
        )
        for x in outputs
    ]


def _by_rule(rule: Rule, node: Node, inputs: Sequence[Known]) -> Sequence[Known] | None:
    if all(known.shape.is_known for known in inputs):
        return _lowered(rule, node, inputs, 0)
    return _partly_known(rule, node, inputs)


def _filled(node: Node, inputs: Sequence[Known], probes: Mapping[int, int]) -> list[Known] | None:
    """With a probe for the unknown elements of the inputs at these positions, if all are a few integers."""
    declared, filled = signature(node.op), list(inputs)
    dtypes = flat_dtypes(declared.inputs, node.attrs) if declared else ()
    for position, probe in probes.items():
        known, dims = inputs[position], inputs[position].shape.dims or ()
        is_short = known.shape.is_known and math.prod(dims) <= MAX_PARTIAL_ELEMENTS
        if not is_short or dtypes[position] not in (DType.INT32, DType.INT64):
            return None
        elements = [probe if each is None else each for each in known.partial or [None] * math.prod(dims)]
        filled[position] = Known(known.shape, np.array(elements, dtypes[position].numpy).reshape(dims))
    return filled


def _moved_sizes(rule: Rule, node: Node, inputs: Sequence[Known]) -> list[Known] | None:
    """Follows the known elements of a shape through the ops that take it apart and put it together."""
    if node.op not in _MOVES_SIZES:
        return None
    moved = range(len(inputs) - (node.op == "ConcatV2") if node.op in ("ConcatV2", "Pack") else 1)
    unknown = [position for position, known in enumerate(inputs) if known.value is None]
    if not unknown or unknown[-1] not in moved or all(i in unknown and not inputs[i].partial for i in moved):
        return None
    low, high = (_filled(node, inputs, dict.fromkeys(unknown, probe)) for probe in (0, 1))
    return low and high and [common(*_lowered(rule, node, low, 0), *_lowered(rule, node, high, 0))]


def _for_any_sizes(rule: Rule, node: Node, inputs: Sequence[Known]) -> Sequence[Known] | None:
    """What is known of the outputs when an input that decides their shapes is only known at run time."""
    if node.op in ("LinSpace", "Range"):
        return [Known(Shape((-1,)))]
    if node.op in ("BroadcastTo", "Reshape"):
        return [Known(inputs[1].as_shape())]
    unknown = [position for position in constant_inputs(node) if inputs[position].value is None]
    outcomes = []
    for probes in itertools.product(_VALUE_PROBES, repeat=min(len(unknown), _MOST_PROBED_INPUTS)):
        with suppress(BuildError):
            filled = _filled(node, inputs, dict(zip(unknown, probes, strict=False)))
            if outcome := filled and _by_rule(rule, node, filled):
                outcomes.append([known.without_value() for known in outcome])
    return _agreed(outcomes)


def _agreed(outcomes: Sequence[Sequence[Known]]) -> Sequence[Known] | None:
    if len(outcomes) == 1:  # Every unknown was forced to that probe, though perhaps only one had to be.
        return [Known(Shape(known.shape.dims and (-1,) * len(known.shape.dims))) for known in outcomes[0]]
    return [common(*results) for results in zip(*outcomes, strict=True)] if outcomes else None


def _partly_known(rule: Rule, node: Node, inputs: Sequence[Known]) -> Sequence[Known] | None:
    shapes = [known.shape.dims for known in inputs if known.shape.dims is not None]
    if node.op in ("Reshape", "BroadcastTo"):
        return [Known(inputs[1].as_shape())]
    if len(shapes) < len(inputs):
        return [Known(Shape(()))] if node.op in ("Rank", "Size", "L2Loss", "VarIsInitializedOp") else None
    if not node.attrs.get("incompatible_shape_error", True):  # A mismatch would give a scalar.
        return None
    if rule.elementwise:
        return [Known(_broadcast(shapes))]
    # An unknown size may have to equal a known one, which then is the only probe that fits.
    probes = dict.fromkeys((*_PROBES, *(size for shape in shapes for size in shape if size > 0)))
    outcomes = []
    for probe in probes:
        try:
            outcomes.append(_lowered(rule, node, inputs, probe))
        except NotConstant:
            raise
        except BuildError:
            continue
    return _agreed(outcomes)


def _broadcast(shapes: Sequence[tuple[int, ...]]) -> Shape:
    least = broadcast_shapes(*([1 if size < 0 else size for size in shape] for shape in shapes))
    columns = list(itertools.zip_longest(*map(reversed, shapes), fillvalue=1))[::-1]
    return Shape(tuple(-1 if size == 1 and -1 in column else size for size, column in zip(least, columns, strict=True)))
