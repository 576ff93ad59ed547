"""Walks a computation as if its calls were written out, and its tuples and tokens did not exist."""

from collections.abc import Callable, Sequence
from typing import Any

from tpusim.devices.hlo.ir import Computation, Instruction

IDENTITIES = frozenset({"add-dependency", "copy", "opt-barrier"})
# A recv only announces a transfer: the core blocks at recv-done.
_WITHOUT_ARRAYS = frozenset({"after-all", "recv", "send-done"})
STRUCTURE = IDENTITIES | _WITHOUT_ARRAYS | {"get-tuple-element", "tuple"}


def inline(
    computation: Computation,
    arguments: Sequence[Any],
    add: Callable[[Instruction, list[Any], Computation], Any],
    resolved: frozenset[str] = STRUCTURE,
) -> Any:
    """The value of the root. A value is a `Tree` of whatever the caller has for an array.

    Parameters, calls and the `resolved` part of STRUCTURE are dealt with here. The value of any other instruction is
    `add(instruction, operands, the computation that holds it)`, which is asked in program order.
    """
    values: list[Any] = []
    for instruction in computation.instructions:
        opcode, operands = instruction.opcode, [values[position] for position in instruction.operands]
        if opcode == "parameter":
            value = arguments[instruction.attrs["parameter_number"]]
        elif opcode == "call":
            value = inline(instruction.called[0], operands, add, resolved)
        elif opcode not in resolved:
            value = add(instruction, operands, computation)
        elif opcode == "tuple":
            value = tuple(operands)
        elif opcode == "get-tuple-element":
            value = operands[0] and operands[0][instruction.attrs["tuple_index"]]
        else:
            value = operands[0] if opcode in IDENTITIES else None
        values.append(value)
    return values[computation.root]
