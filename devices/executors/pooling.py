"""The gradient of max pooling, in a form that XLA:CPU vectorises. It runs `select-and-scatter` an element at a time."""

import itertools
import math
from typing import Any

import numpy as np

from tpusim.devices.hlo.ir import Computation, Instruction
from tpusim.devices.hlo.rewrite import Emitter
from tpusim.devices.hlo.types import Array, ArrayType

_WINDOW_SIZE_MAX = 16  # The rewrite has a few instructions for each element of a window.
_BOOL, _INDEX = np.dtype(np.bool_), np.dtype(np.int32)


def has_tiled_windows(emitter: Emitter, instruction: Instruction) -> bool:
    """Whether it is a `select-and-scatter` whose small windows lie side by side, with no overlap, gap or padding."""
    if instruction.opcode != "select-and-scatter" or not emitter.type_of(instruction.operands[1]).size:
        return False
    window = instruction.attrs["window"]["dimensions"]
    return 1 < math.prod(each["size"] for each in window) <= _WINDOW_SIZE_MAX and all(
        (each["stride"], each["padding_low"], each["padding_high"]) == (each["size"], 0, 0)
        and each["window_dilation"] == each["base_dilation"] == 1
        for each in window
    )


class TiledScatter:
    """Selects among strided slices, one for each position in a window, and gives each window's value to the winner."""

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
        first, *others = (self._slice(operand, start) for start in np.ndindex(*self._sizes))
        best, winner = first, self._filled(0)
        for position, candidate in enumerate(others, 1):
            stays = self._map(select, best, candidate)
            best, winner = self._select(stays, best, candidate), self._select(stays, winner, self._filled(position))
        return winner

    def _slice(self, operand: int, starts: tuple[int, ...]) -> int:
        bounds = tuple(
            {"start": start, "limit": start + (count - 1) * size + 1, "stride": size}
            for start, count, size in zip(starts, self._counts, self._sizes, strict=True)
        )
        type_ = ArrayType(self._emitter.type_of(operand).dtype, self._counts)
        return self._add("slice", type_, operand, slice_dimensions=bounds)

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
