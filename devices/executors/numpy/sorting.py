"""Sort and top-k. Every sort is stable."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tpusim.devices.executors.numpy.conversion import total_order_key
from tpusim.devices.executors.numpy.elementwise import ELEMENTWISE, is_total_order
from tpusim.devices.executors.numpy.kernel import Kernel, Lifted, Op
from tpusim.devices.executors.numpy.subnormals import flush
from tpusim.devices.hlo.elements import kind, working_dtype
from tpusim.devices.hlo.ir import Computation, Instruction
from tpusim.devices.hlo.types import Array


class _Comparator:
    """Finds out whether a comparator orders by keys: the same function of each side, compared lexicographically."""

    def __init__(self, computation: Computation) -> None:
        self.instructions = computation.instructions
        self.sides: list[frozenset[int]] = []  # Which of the two elements each value depends on.
        self.forms: list[int] = []  # Equal for values that are computed alike, from whichever side.
        known: dict[Any, int] = {}
        for position, each in enumerate(self.instructions):
            sides = frozenset[int]().union(*(self.sides[operand] for operand in each.operands))
            form: Any = position
            if each.opcode == "parameter":
                operand, side = divmod(each.attrs["parameter_number"], 2)
                form, sides = ("parameter", operand), frozenset({side})
            elif each.opcode == "constant" and isinstance(literal := each.attrs["literal"], np.ndarray):
                form = (each.type, literal.tobytes())
            elif each.opcode in ELEMENTWISE or each.opcode in ("bitcast-convert", "call"):
                operands = tuple(self.forms[operand] for operand in each.operands)
                form = (each.opcode, each.type, repr(each.attrs), each.called, operands)
            self.sides.append(sides)
            self.forms.append(known.setdefault(form, len(known)))

    def compares_key(self, instruction: Instruction, directions: Sequence[str]) -> bool:
        if instruction.opcode != "compare" or instruction.attrs["comparison_direction"] not in directions:
            return False
        left, right = instruction.operands
        return self.forms[left] == self.forms[right] and self.sides[left] == {0} and self.sides[right] == {1}

    def keys(self, position: int) -> list[Instruction]:
        """The comparisons of `a < b or (a == b and ...)`, most significant first; none if it has another form."""
        instruction = self.instructions[position]
        if self.compares_key(instruction, ("LT", "GT")):
            return [instruction]
        if instruction.opcode != "or":
            return []
        first, tie = (self.instructions[operand] for operand in instruction.operands)
        if not self.compares_key(first, ("LT", "GT")) or tie.opcode != "and":
            return []
        equal = self.instructions[tie.operands[0]]
        same_key = self.compares_key(equal, ("EQ",)) and self.forms[equal.operands[0]] == self.forms[first.operands[0]]
        rest = self.keys(tie.operands[1]) if same_key else []
        return [first, *rest] if rest else []


class _Key(NamedTuple):
    compute: Lifted
    comparison: Instruction

    def of(self, arrays: Sequence[Array]) -> Array:
        (key,) = self.compute([x for x in arrays for _ in range(2)])
        attrs = self.comparison.attrs
        return sortable(key, is_total_order(attrs, key.dtype), attrs["comparison_direction"] == "GT")


def sortable(x: Array, total_order: bool, descending: bool) -> Array:
    """Values of a native type whose ascending order is the order wanted."""
    x = total_order_key(x) if total_order else flush(x.astype(working_dtype(x.dtype), copy=False))
    if descending:
        return -x if kind(x.dtype) in "fc" else ~x
    return x


def _merge_order(precedes: Lifted, arrays: Sequence[Array]) -> Array:
    """A merge sort along the last axis, in which every element finds its rank in the other run by bisection."""
    shape, length = arrays[0].shape, arrays[0].shape[-1]
    position = np.arange(length)
    order = np.broadcast_to(position, shape)
    width = 1
    while width < length:
        current = [np.take_along_axis(x, order, -1) for x in arrays]
        in_second, other = (position & width) != 0, (position ^ width) & -width
        rank, step = np.zeros(shape, np.intp), width
        while step:
            probe = other + rank + step - 1
            theirs = [np.take_along_axis(x, np.minimum(probe, length - 1), -1) for x in current]
            # Always ask whether the later element precedes the earlier one, so that ties keep their order.
            pairs = [
                (np.where(in_second, a, b), np.where(in_second, b, a)) for a, b in zip(current, theirs, strict=True)
            ]
            ahead = precedes([x for pair in pairs for x in pair])[0] != in_second
            rank += step * (ahead & (probe < np.minimum(other + width, length)))
            step //= 2
        merged = order.copy()
        np.put_along_axis(merged, (position & ~width) + rank, order, -1)
        order, width = merged, width * 2
    return order


def _sorter(op: Op, axis: int) -> Kernel:
    (comparator,) = op.instruction.called
    comparisons = _Comparator(comparator).keys(comparator.root)
    keys = [_Key(op.lift(replace(comparator, root=each.operands[0])), each) for each in reversed(comparisons)]
    precedes = op.lift(comparator)

    def run(*operands: Array) -> list[Array]:
        arrays = [x.swapaxes(axis, -1) for x in operands]
        order = np.lexsort([key.of(arrays) for key in keys]) if keys else _merge_order(precedes, arrays)
        return [np.take_along_axis(x, order, -1).swapaxes(axis, -1) for x in arrays]

    return run


def sort(op: Op) -> Kernel:
    return op.returning(_sorter(op, op.attrs["dimensions"][0]))


def partial_reduce(op: Op) -> Kernel:
    """The first stage of an approximate top-k. It keeps the very best candidates, so the recall is 1."""
    shape, count = op.result.shape, len(op.results)
    shortened = [axis for axis, size in enumerate(op.operands[0].shape) if size != shape[axis]]
    if not shortened:
        return lambda *operands: operands[:count]
    run, kept = _sorter(op, shortened[0]), tuple(map(slice, shape))
    return lambda *operands: [x[kept] for x in run(*operands[:count])]


def top_k(op: Op) -> Kernel:
    k, largest = op.result.shape[-1], op.attrs.get("largest", True)  # The custom call has no attributes.

    def run(x: Array) -> tuple[Array, Array]:
        order = np.argsort(sortable(x, kind(x.dtype) == "f", largest), kind="stable")[..., :k]
        return np.take_along_axis(x, order, -1), order.astype(op.results[1].dtype)

    return run
