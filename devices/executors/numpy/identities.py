"""Operations that XLA compiles to nothing, such as adding a constant zero. So they keep a subnormal and a -0."""

import math
from collections.abc import Sequence

from tpusim.devices.executors.numpy.kernel import Op
from tpusim.devices.executors.numpy.movement import window_edges
from tpusim.devices.executors.numpy.reduction import binary_opcode
from tpusim.devices.hlo.elements import kind
from tpusim.devices.hlo.types import Array

# The constant that changes nothing, and the positions in which it may stand.
_NEUTRAL = {
    "add": (0, (1, 0)),
    "divide": (1, (1,)),
    "maximum": (-math.inf, (1, 0)),
    "minimum": (math.inf, (1, 0)),
    "multiply": (1, (1, 0)),
    "subtract": (0, (1,)),
}


def passed_operand(op: Op, constants: Sequence[Array | None]) -> int | None:
    """The position of the operand whose elements are the result's, if any. `constants` has those that are known."""
    opcode = op.instruction.opcode
    if len(op.operands) != 2 or kind(op.operands[0].dtype) != "f" or all(each is not None for each in constants):
        return None
    if _reduces_nothing(op):
        opcode = binary_opcode(op.instruction.called[0])
        return 0 if opcode in _NEUTRAL and _is_all(constants[1], _NEUTRAL[opcode][0]) else None
    neutral, positions = _NEUTRAL.get(opcode, (0, ()))
    return next((1 - position for position in positions if _is_all(constants[position], neutral)), None)


def _reduces_nothing(op: Op) -> bool:
    if op.instruction.opcode == "reduce-window":
        window = op.attrs["window"]["dimensions"]
        is_unit = all((each["size"], each["stride"], *window_edges(each)) == (1, 1, 0, 0, 0) for each in window)
        return is_unit and op.result.dtype.itemsize >= 4  # XLA widens a narrower one first, and then keeps it.
    return op.instruction.opcode == "reduce" and op.operands[0].size == op.result.size


def _is_all(constant: Array | None, value: float) -> bool:
    return constant is not None and bool((constant.astype(float) == value).all())
