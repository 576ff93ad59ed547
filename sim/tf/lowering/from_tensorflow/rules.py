"""Ops on a core that have no built-in rule. TensorFlow lowers the one node, and its HLO is spliced into ours.

Where the size of a result depends on values, as with Where, the node is put off, and so are its users. Once one of them
has a static shape again, they are lowered together, and XLA pads and masks between them as it does for a TPU.
"""

from collections.abc import Sequence
from typing import cast

from tpusim.devices.builder.constants import fold_if_cheap
from tpusim.devices.builder.ops import BuildError, Op
from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Node, Ref, Shape
from tpusim.tf.graph.ops import constant_inputs, make_node
from tpusim.tf.lowering.from_tensorflow.hlo import DynamicSize, Parameter, lowered, splice
from tpusim.tf.lowering.from_tensorflow.shapes import infer_shapes
from tpusim.tf.lowering.ops.slicing import BOUNDED_SLICES
from tpusim.tf.lowering.rules import Call, require
from tpusim.tf.lowering.values import AlreadyReported, Deferred, Failed, Symbol, TensorList, Variable
from tpusim.tf.private.excerpts import Excerpt

_SIZE_ELEMENTS_MAX = 16


def lower(c: Call) -> list[Symbol]:
    """The outputs of the node. Raises BuildError."""
    if any(isinstance(symbol, Failed) for symbol in c.inputs):
        raise AlreadyReported
    require(
        DType.VARIANT not in c.node.dtypes and not any(isinstance(symbol, TensorList) for symbol in c.inputs),
        "a TPU supports it, but tpusim cannot give it a tensor list or an optional",
        "stack the list first",
    )
    if any(isinstance(symbol, Deferred) for symbol in c.inputs):
        return _defer(c)
    piece = _Piece(c)
    piece.add(c.node, c.inputs)
    try:
        results = piece.lower(padded=False)
    except DynamicSize:
        return _defer(c)
    for variable, value in zip(piece.variables, results[len(c.node.dtypes) :], strict=False):
        variable.value = value
    return list(results[: len(c.node.dtypes)])


def settle(c: Call, value: Deferred) -> Op:
    """The array that a deferred value stands for. Raises BuildError unless its shape turns out to be static."""
    piece, dtype = _Piece(c), value.node.dtypes[value.slot]
    piece.add(make_node("", "Identity", attrs={"T": dtype}), [value])
    try:
        return piece.lower(padded=True)[0]
    except DynamicSize:
        raise BuildError(
            f"it is given a tensor whose size depends on values, from {_first_dynamic(value).origin}. tpusim follows "
            "such a size only through plain ops and calls",
            "reduce or scatter the tensor to a fixed shape first, or keep its size fixed and mask",
        ) from None


def _first_dynamic(value: Deferred) -> Node:
    while source := next((symbol for symbol in value.inputs if isinstance(symbol, Deferred)), None):
        value = source
    return value.node


def _defer(c: Call) -> list[Symbol]:
    def described(position: int, x: Symbol) -> tuple[DType, Shape, Array | None]:
        if isinstance(x, Deferred):
            return x.node.dtypes[x.slot], x.shape, None
        assert isinstance(x, Op)
        return DType.of(x.dtype), Shape(x.shape), _value(c, c.node, position, x)

    node = c.node
    shapes = infer_shapes(node, c.program.graph, [described(*each) for each in enumerate(c.inputs)])
    outputs: list[Symbol] = []
    for slot, (dtype, shape) in enumerate(zip(node.dtypes, shapes or [Shape()] * len(node.dtypes), strict=True)):
        value = Deferred(node, tuple(c.inputs), slot, shape)
        # An integer may be a size, which XLA must be able to trace back to its bound.
        outputs.append(settle(c, value) if shape.is_known and dtype not in (DType.INT32, DType.INT64) else value)
    return outputs


def _value(c: Call, node: Node, position: int, x: Op) -> Array | None:
    """Some kernels use the value of an input that may be a size, though they do not declare that they need it."""
    may_vary = node.op == "XlaSetDynamicDimensionSize" or position in BOUNDED_SLICES.get(node.op, ())
    if position in constant_inputs(node) and not may_vary:
        return c.constant(x)
    return fold_if_cheap(x) if x.dtype.kind == "i" and x.size <= _SIZE_ELEMENTS_MAX else None


class _Piece:
    """What TensorFlow is given to lower, and the values of ours that it takes."""

    def __init__(self, c: Call) -> None:
        self.variables: dict[Variable, Ref] = {}
        self._call = c
        self._excerpt = Excerpt(c.program.graph)
        self._arrays: dict[Op, Ref] = {}
        self._added: dict[Node, Ref] = {}

    def add(self, node: Node, inputs: Sequence[Symbol]) -> Ref:
        if node not in self._added:
            self._added[node] = self._excerpt.add(node, [self._input(node, *each) for each in enumerate(inputs)])
        return self._added[node]

    def lower(self, *, padded: bool) -> Sequence[Op]:
        """The last node's outputs, then the value of each variable."""
        operands = [*self._arrays, *(variable.read() for variable in self.variables)]
        refs = [*self._arrays.values(), *self.variables.values()]
        parameters = tuple(Parameter(ref, cast(ArrayType, x.type)) for ref, x in zip(refs, operands, strict=True))
        count = len(self._arrays)
        computation = lowered(self._excerpt.serialize(), parameters[:count], parameters[count:], padded=padded)
        root = splice(self._call.builder, computation, operands)
        return [root] if isinstance(root.type, ArrayType) else root.operands

    def _input(self, node: Node, position: int, x: Symbol) -> Ref:
        if isinstance(x, Deferred):
            return self.add(x.node, x.inputs)._replace(slot=x.slot)
        if isinstance(x, Variable):
            return self.variables.setdefault(x, self._excerpt.placeholder(DType.RESOURCE, Shape(())))
        assert isinstance(x, Op)
        if (value := _value(self._call, node, position, x)) is not None:
            return self._excerpt.constant(DType.of(x.dtype), value)
        if x not in self._arrays:
            self._arrays[x] = self._excerpt.placeholder(DType.of(x.dtype), Shape(x.shape))
        return self._arrays[x]
