"""Max pooling and its gradient as strided slices, one for each position in a window, which XLA:CPU vectorises.

It runs `select-and-scatter` an element at a time, and its library's pooling needs a guard for NaNs.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from tpusim.devices.executors.formulas import Formulas, call_apart
from tpusim.devices.executors.numpy.reduction import binary_opcode
from tpusim.devices.hlo.ir import Computation, Instruction
from tpusim.devices.hlo.rewrite import Emitter, rewrite
from tpusim.devices.hlo.types import Array, ArrayType

_WINDOW_SIZE_MAX = 16  # The rewrite has a few instructions for each element of a window.
_BOOL, _INDEX = np.dtype(np.bool_), np.dtype(np.int32)


def has_tiled_windows(instruction: Instruction) -> bool:
    """Whether its windows are small and lie side by side, with no overlap, gap or padding."""
    window = instruction.attrs["window"]["dimensions"]
    return 1 < math.prod(each["size"] for each in window) <= _WINDOW_SIZE_MAX and all(
        (each["stride"], each["padding_low"], each["padding_high"]) == (each["size"], 0, 0)
        and each["window_dilation"] == each["base_dilation"] == 1
        for each in window
    )


def slice_pooling(computation: Computation, labels: Collection[str]) -> Computation:
    """Rewrites the extrema of tiled windows that have these labels."""

    def rule(emitter: Emitter, each: Instruction) -> int:
        is_pooling = each.opcode == "reduce-window" and each.origin.node in labels and has_tiled_windows(each)
        return _add_sliced(emitter, each) if is_pooling else emitter.add(each)

    return rewrite(computation, rule) if labels and "reduce-window" in computation.opcodes else computation


def _add_sliced(emitter: Emitter, pooling: Instruction) -> int:
    type_ = pooling.type
    assert isinstance(type_, ArrayType)

    def pool(inner: Emitter, x: int, start: int) -> int:
        result = inner.derive(pooling, "broadcast", type_, start, dimensions=())
        for each in _slices(inner, pooling, x, type_.shape):
            result = Formulas(inner, pooling).apply(binary_opcode(pooling.called[0]), result, each)
        return result

    # Fused with a transpose that follows, it would be read across the grain.
    return call_apart(emitter, pooling, pooling.operands, pool)


def _slices(emitter: Emitter, source: Instruction, x: int, counts: Sequence[int]) -> Iterator[int]:
    sizes = [each["size"] for each in source.attrs["window"]["dimensions"]]
    type_ = ArrayType(emitter.type_of(x).dtype, tuple(counts))
    for starts in np.ndindex(*sizes):
        bounds = tuple(
            {"start": start, "limit": start + (count - 1) * size + 1, "stride": size}
            for start, count, size in zip(starts, counts, sizes, strict=True)
        )
        yield emitter.derive(source, "slice", type_, x, slice_dimensions=bounds)


class TiledScatter:
    """Selects among the slices, and gives each window's value to the winner."""

    def __init__(self, emitter: Emitter, instruction: Instruction) -> None:
        self._emitter, self._instruction = emitter, instruction
        self._sizes = [each["size"] for each in instruction.attrs["window"]["dimensions"]]
        self._counts = emitter.type_of(instruction.operands[1]).shape

    def emit(self) -> int:
        operand, source, initial = self._instruction.operands
        whole, select, scatter = self._emitter.type_of(operand), *self._instruction.called
        # Each axis becomes two: which window, and where in it.
        split = tuple(itertools.chain(*zip(self._counts, self._sizes, strict=True)))
        outer, inner = range(0, len(split), 2), range(1, len(split), 2)
        positions = self._constant(np.arange(math.prod(self._sizes), dtype=_INDEX).reshape(self._sizes))
        won = self._add(
            "compare",
            ArrayType(_BOOL, split),
            self._broadcast(self._winners(operand, select), split, outer),
            self._broadcast(positions, split, inner),
            comparison_direction="EQ",
            comparison_type="",
        )
        # Behind a barrier, or XLA would drop the addition of zero, which flushes a subnormal and turns -0 into +0.
        untouched = self._broadcast(self._add("opt-barrier", self._emitter.type_of(initial), initial), split)
        tiles = self._select(won, self._map(scatter, untouched, self._broadcast(source, split, outer)), untouched)
        covered = tuple(count * size for count, size in zip(self._counts, self._sizes, strict=True))
        edges = tuple(
            {"edge_padding_low": 0, "edge_padding_high": length - inside, "interior_padding": 0}
            for length, inside in zip(whole.shape, covered, strict=True)
        )
        joined = self._add("reshape", ArrayType(whole.dtype, covered), tiles)
        return self._add("pad", whole, joined, initial, padding_config={"dimensions": edges})

    def _winners(self, operand: int, select: Computation) -> int:
        """For each window, the position of the selected element."""
        first, *others = _slices(self._emitter, self._instruction, operand, self._counts)
        best, winner = first, self._filled(0)
        for position, candidate in enumerate(others, 1):
            stays = self._map(select, best, candidate)
            best, winner = self._select(stays, best, candidate), self._select(stays, winner, self._filled(position))
        return winner

    def _filled(self, position: int) -> int:
        return self._broadcast(self._constant(np.array(position, _INDEX)), self._counts)

    def _constant(self, value: Array) -> int:
        return self._add("constant", ArrayType.of(value), literal=value)

    def _broadcast(self, x: int, shape: tuple[int, ...], axes: range = range(0)) -> int:
        return self._add("broadcast", ArrayType(self._emitter.type_of(x).dtype, shape), x, dimensions=tuple(axes))

    def _select(self, condition: int, chosen: int, otherwise: int) -> int:
        return self._add("select", self._emitter.type_of(chosen), condition, chosen, otherwise)

    def _map(self, function: Computation, x: int, y: int) -> int:
        assert isinstance(function.result_type, ArrayType)
        type_ = ArrayType(function.result_type.dtype, self._emitter.type_of(x).shape)
        return self._add("map", type_, x, y, called=(function,), dimensions=tuple(range(type_.rank)))

    def _add(self, opcode: str, type_: ArrayType, *operands: int, **attrs: Any) -> int:
        return self._emitter.derive(self._instruction, opcode, type_, *operands, **attrs)
