"""What a shape rule is, and the checks that several rules make.

A rule takes a `Given`, then the type of each operand, and returns the type of the result. It refuses only with
ShapeError, whatever a damaged file gives it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tpusim.devices.hlo.elements import DTYPES, kind
from tpusim.devices.hlo.ir import Computation
from tpusim.devices.hlo.types import ArrayType, TupleType, Type

PREDICATE, S32, U32 = (ArrayType(DTYPES[name], ()) for name in ("PRED", "S32", "U32"))
_KINDS = {"b": "boolean", "i": "signed integer", "u": "unsigned integer", "f": "floating-point", "c": "complex"}


class ShapeError(Exception):
    """Says what was expected and what was found, as a clause with no full stop."""


class Given(NamedTuple):
    """An instruction, less its operands. A rule takes from `stated` only what they and the attributes leave open."""

    opcode: str
    stated: Type
    attrs: Mapping[str, Any]
    called: Sequence[Computation]

    @property
    def array(self) -> ArrayType:
        if not isinstance(self.stated, ArrayType):
            raise ShapeError(f"its type must be an array, not {self.stated}")
        return self.stated


class AtLeast(int):
    """A count that may be exceeded."""


class Signature(NamedTuple):
    rule: Callable[..., Type]
    operands: int
    attrs: tuple[str, ...] = ()
    called: int = 0
    only_arrays: bool = True  # No operand is a tuple or a token.

    def result_type(self, op: Given, operands: Sequence[Type]) -> Type:
        if len(operands) != self.operands or len(op.called) != self.called:
            _require_count("operands", self.operands, len(operands))
            _require_count("computations", self.called, len(op.called))
        if self.only_arrays:
            for each in operands:
                if not isinstance(each, ArrayType):
                    raise ShapeError(f"its operands must be arrays, not {each}")
        return self.rule(op, *operands)


def _require_count(what: str, wanted: int, found: int) -> None:
    if found < wanted or (found > wanted and not isinstance(wanted, AtLeast)):
        raise ShapeError(f"it takes {'at least ' * isinstance(wanted, AtLeast)}{wanted} {what}, but has {found}")


def require(holds: object, message: str, *values: object) -> None:
    """The values fill the message's braces only on refusal, since rules run for every instruction."""
    if not holds:
        shown = (f"[{', '.join(map(str, x))}]" if isinstance(x, tuple | list) else x for x in values)
        raise ShapeError(message.format(*shown))


def require_equal(what: str, found: object, expected: object) -> None:
    require(found == expected, "{} must be {}, not {}", what, expected, found)


def require_kind(x: ArrayType, kinds: str) -> None:
    if kind(x.dtype) not in kinds:
        raise ShapeError(f"expected {' or '.join(_KINDS[each] for each in kinds if each in _KINDS)} elements, not {x}")


def require_signature(computation: Computation, parameters: Sequence[Type], result: Type) -> None:
    found = computation.parameter_types, computation.result_type
    message = "'{}' must take {} and give {}, but it takes {} and gives {}"
    require(found == (tuple(parameters), result), message, computation.name, parameters, result, *found)


def require_one_each(what: str, values: Sequence[object], x: ArrayType) -> None:
    require(len(values) == x.rank, "{} needs {} {}, one for each axis, but has {}", x, x.rank, what, len(values))


def common_shape(arrays: Sequence[ArrayType]) -> tuple[int, ...]:
    require(len({each.shape for each in arrays}) == 1, "{} must have the same shape", arrays)
    return arrays[0].shape


def elements(type_: Type, count: int) -> tuple[Type, ...]:
    if not isinstance(type_, TupleType) or len(type_.elements) != count:
        raise ShapeError(f"expected a tuple of {count} elements, not {type_}")
    return type_.elements


def stated_arrays(op: Given, count: int) -> list[ArrayType]:
    return [op._replace(stated=each).array for each in elements(op.stated, count)]


def sizes(x: ArrayType, axes: Sequence[int]) -> tuple[int, ...]:
    found = tuple([x.shape[axis] for axis in axes if 0 <= axis < len(x.shape)])
    require(len(found) == len(axes) == len(set(axes)), "{} must be distinct axes of {}", axes, x)
    return found


def other_sizes(x: ArrayType, axes: Sequence[int]) -> tuple[int, ...]:
    sizes(x, axes)
    return tuple([size for axis, size in enumerate(x.shape) if axis not in axes])


def permuted(x: ArrayType, axes: Sequence[int]) -> tuple[int, ...]:
    require(sorted(axes) == list(range(x.rank)), "{} must list each axis of {} once", axes, x)
    return tuple([x.shape[axis] for axis in axes])


def only_axis(op: Given, x: ArrayType) -> int:
    axes: Sequence[int] = op.attrs["dimensions"]
    require(len(axes) == 1 and 0 <= axes[0] < x.rank, "expected one axis of {}, not {}", x, axes)
    return axes[0]


def scalar(x: ArrayType) -> ArrayType:
    return ArrayType(x.dtype, ())


def bundle(types: Sequence[ArrayType]) -> Type:
    return types[0] if len(types) == 1 else TupleType(tuple(types))
