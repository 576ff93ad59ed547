"""Proves how many times a `while` runs."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tpusim.devices.hlo.ir import Computation, Instruction
from tpusim.devices.hlo.types import ArrayType, TupleType

Path: TypeAlias = tuple[int, ...]

_PASS_THROUGH = frozenset({"copy", "opt-barrier", "reshape", "broadcast"})
_COMPARISONS: Mapping[str, Callable[[int, int], bool]] = {
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "EQ": operator.eq,
    "NE": operator.ne,
}
_MIRRORED: Mapping[str, str] = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "EQ": "EQ", "NE": "NE"}
_FOLDED: Mapping[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": max,
    "minimum": min,
    "negate": operator.neg,
    "abs": abs,
    "convert": int,
}
_MOST_STEPS = 2000  # Bounds the work on a loop whose counter hangs on a large expression.
_MOST_DEPTH = 100


@dataclass(frozen=True)
class _Counter:
    """The element of the loop's state at `path`, plus `offset`."""

    path: Path
    offset: int = 0


@dataclass(frozen=True)
class _Tests:
    """True while every `counter <direction> bound` holds."""

    tests: tuple[tuple[_Counter, str, int], ...]


_Term: TypeAlias = int | _Counter | _Tests | None
_Parameters: TypeAlias = Callable[[int, Path], _Term]


def trip_count(computation: Computation, instruction: Instruction) -> int | None:
    """How many times one of the computation's instructions runs its body. None unless it is a `while`, and proven."""
    return _Loop(computation, instruction).trips() if instruction.opcode == "while" else None


class _Loop:
    def __init__(self, computation: Computation, loop: Instruction) -> None:
        self._computation = computation
        self._loop = loop
        self._body, self._condition = loop.called
        self._steps_left = _MOST_STEPS
        self._depth = 0

    def trips(self) -> int | None:
        condition = self._term(self._condition, self._condition.root, (), self._state)
        if not isinstance(condition, _Tests):
            return 0 if condition == 0 else None
        counts = []
        for test in condition.tests:
            if (count := self._trips_until_false(*test)) is None:
                return None
            counts.append(count)
        return min(counts)

    def _trips_until_false(self, counter: _Counter, direction: str, bound: int) -> int | None:
        initial, following = self._initial(counter.path), self._next(counter.path, self._state)
        if not isinstance(initial, int):
            return None
        start = initial + counter.offset
        dtype = _element_dtype(self._loop, counter.path)
        if not _fits(start, dtype):
            return None
        if not _COMPARISONS[direction](start, bound):
            return 0
        if not isinstance(following, _Counter) or following.path != counter.path or following.offset == 0:
            return None
        step = following.offset
        if direction == "EQ":
            count = 1
        elif direction == "NE":
            count = (bound - start) // step if (bound - start) % step == 0 else 0
        else:
            count = len(range(start, bound + {"LE": 1, "GE": -1}.get(direction, 0), step)[: 2**62])
        last = start + count * step
        # A counter that moves away from its bound, or wraps around before it, proves nothing.
        return count if count > 0 and _fits(last, dtype) and not _COMPARISONS[direction](last, bound) else None

    def _initial(self, path: Path) -> _Term:
        return self._term(self._computation, self._loop.operands[0], path, lambda number, path: None)

    def _next(self, path: Path, state: _Parameters) -> _Term:
        return self._term(self._body, self._body.root, path, state)

    def _state(self, number: int, path: Path) -> _Term:
        """An element of the state in any iteration: its first value, if that is known and the body keeps it."""
        initial = self._initial(path)
        if isinstance(initial, int) and self._next(path, lambda number, path: _Counter(path)) in (
            _Counter(path),
            initial,
        ):
            return initial
        return _Counter(path)

    def _term(self, computation: Computation, position: int, path: Path, parameters: _Parameters) -> _Term:
        """What is known of the element at `path` of an instruction's result."""
        self._steps_left -= 1
        if self._steps_left < 0 or self._depth > _MOST_DEPTH:
            return None
        self._depth += 1
        term = self._evaluate(computation, computation.instructions[position], path, parameters)
        self._depth -= 1
        return term

    def _evaluate(
        self, computation: Computation, instruction: Instruction, path: Path, parameters: _Parameters
    ) -> _Term:
        def operand(index: int, path: Path = ()) -> _Term:
            return self._term(computation, instruction.operands[index], path, parameters)

        opcode, type_ = instruction.opcode, instruction.type
        if isinstance(type_, ArrayType) and (type_.size != 1 or type_.dtype.kind not in "iub"):
            return None
        if opcode == "parameter":
            return parameters(instruction.attrs["parameter_number"], path)
        if opcode == "tuple":
            return operand(path[0], path[1:])
        if opcode == "get-tuple-element":
            return operand(0, (instruction.attrs["tuple_index"], *path))
        if opcode in _PASS_THROUGH:
            return operand(0, path)
        if opcode == "call":
            return self._term(instruction.called[0], instruction.called[0].root, path, operand)
        if opcode == "while":
            body = instruction.called[0]
            kept = self._term(body, body.root, path, lambda number, path: _Counter(path)) == _Counter(path)
            return operand(0, path) if kept else None
        if not isinstance(type_, ArrayType):
            return None
        if opcode == "constant":
            return int(instruction.attrs["literal"].item())
        if opcode in _FOLDED or opcode in ("compare", "and"):
            return _combine(instruction, type_.dtype, [operand(index) for index in range(len(instruction.operands))])
        return None


def _combine(instruction: Instruction, dtype: np.dtype[np.generic], terms: list[_Term]) -> _Term:
    direction = instruction.attrs.get("comparison_direction", "")
    is_predicate = dtype.kind == "b"
    match instruction.opcode, terms:
        case "compare", [int(left), int(right)]:
            return int(_COMPARISONS[direction](left, right))
        case "compare", [_Counter() as counter, int(bound)]:
            return _Tests(((counter, direction, bound),))
        case "compare", [int(bound), _Counter() as counter]:
            return _Tests(((counter, _MIRRORED[direction], bound),))
        case "and", [_Tests(first), _Tests(second)]:
            return _Tests(first + second)
        case "and", [int(known), other] | [other, int(known)] if is_predicate:
            return other if known else 0
        case _ if is_predicate:
            return None
        case "add", [_Counter(path, offset), int(step)] | [int(step), _Counter(path, offset)]:
            return _Counter(path, offset + step)
        case "subtract", [_Counter(path, offset), int(step)]:
            return _Counter(path, offset - step)
        case opcode, _ if opcode in _FOLDED and all(isinstance(term, int) for term in terms):
            value = _FOLDED[opcode](*terms)
            return value if _fits(value, dtype) else None
    return None


def _element_dtype(loop: Instruction, path: Path) -> np.dtype[np.generic]:
    type_ = loop.type
    for index in path:
        assert isinstance(type_, TupleType)
        type_ = type_.elements[index]
    assert isinstance(type_, ArrayType)
    return type_.dtype


def _fits(value: int, dtype: np.dtype[np.generic]) -> bool:
    low = -(256**dtype.itemsize // 2) if dtype.kind == "i" else 0
    return low <= value < (2 if dtype.kind == "b" else low + 256**dtype.itemsize)
