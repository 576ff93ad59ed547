"""XLA works constants out while it compiles, and keeps subnormals there. This gives them the values of a run."""

from dataclasses import replace
from functools import reduce

import numpy as np

from tpusim.devices.executors.formulas import Formulas
from tpusim.devices.executors.numpy import evaluate
from tpusim.devices.executors.numpy.elementwise import ELEMENTWISE
from tpusim.devices.executors.numpy.subnormals import flush
from tpusim.devices.hlo.elements import kind, unsigned_dtype
from tpusim.devices.hlo.ir import Computation, Instruction
from tpusim.devices.hlo.rewrite import Emitter, rewrite
from tpusim.devices.hlo.types import Array, ArrayType

_MOST_FOLDED = 2**16


def flush_constants(computation: Computation) -> Computation:
    """Where an elementwise instruction on constants takes a subnormal or may make one, NumPy's element stands in."""
    known: dict[tuple[Emitter, int], Array] = {}  # A scalar stands for its broadcast too.

    def rule(emitter: Emitter, instruction: Instruction) -> int:
        position, type_ = emitter.add(instruction), instruction.type
        operands = [known[emitter, each] for each in instruction.operands if (emitter, each) in known]
        if not isinstance(type_, ArrayType) or len(operands) < len(instruction.operands):
            return position
        if instruction.opcode == "constant" and type_.size <= _MOST_FOLDED:
            known[emitter, position] = np.asarray(instruction.attrs["literal"])
        elif instruction.opcode == "broadcast" and not operands[0].ndim:
            known[emitter, position] = operands[0]
        elif instruction.opcode in ELEMENTWISE:
            operands = list(np.broadcast_arrays(*operands))
            value = np.asarray(evaluate(replace(instruction, type=ArrayType(type_.dtype, operands[0].shape)), operands))
            if (flushed := _may_be_flushed(operands, value)).any():
                write = Formulas(emitter, instruction)
                mask = write.full(position, flushed, flushed.dtype)
                position = write.apply("select", mask, write.full(position, value), position)
            known[emitter, position] = value
        return position

    return rewrite(computation, rule)


def _may_be_flushed(operands: list[Array], value: Array) -> Array:
    floats = [x for x in operands if kind(x.dtype) == "f"]
    found = np.zeros(value.shape, bool)
    if floats and kind(value.dtype) == "f":
        found |= reduce(np.logical_and, (x != 0 for x in floats), value == 0)
    for x in floats:
        bits = unsigned_dtype(x.dtype)
        found |= flush(x).view(bits) != x.view(bits)
    return found
