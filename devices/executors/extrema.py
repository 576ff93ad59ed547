"""Keeps the NaNs and the signs of zeros that XLA:CPU loses from a maximum or minimum.

XLA hands a large reduction to the YNNPACK library, with the elementwise instructions around it. The library's maximum
is the x86 instruction, which drops a NaN and takes the two zeros for equal. Keeping a maximum out of the library would
change how its neighbours round. So it stays, and gets a guard that the library also runs: a term that is zero or NaN.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tpusim.devices.executors.formulas import Formulas
from tpusim.devices.executors.numpy.reduction import binary_opcode
from tpusim.devices.executors.numpy.subnormals import flush
from tpusim.devices.hlo.elements import DType, kind, working_dtype
from tpusim.devices.hlo.ir import Computation, Instruction, Origin
from tpusim.devices.hlo.rewrite import Emitter, rewrite
from tpusim.devices.hlo.types import Array, ArrayType

EXTREMA = ("maximum", "minimum")
REDUCTIONS = ("reduce", "reduce-window")
GUARD_LABEL = "#guard#"
_CARRYING = ("broadcast", "convert", "is-finite", "maximum", "reshape", "select")


def label_extrema(computation: Computation) -> tuple[Computation, frozenset[str]]:
    """Names each extremum that needs a guard if the library runs it, so that it shows in the compiled module.

    XLA merges equal instructions and keeps one's name, so all that might be equal share a label.
    """
    shifts = {(each.name, each.origin) for called in computation.reachable() for each in _softmax_shifts(called)}
    labels = set()

    def rule(emitter: Emitter, instruction: Instruction) -> int:
        opcode, type_ = instruction.opcode, instruction.type
        operation = binary_opcode(instruction.called[0]) if opcode in REDUCTIONS else opcode
        if operation in EXTREMA and isinstance(type_, ArrayType) and kind(type_.dtype) == "f":
            label = f"#{opcode}:{operation}:{emitter.type_of(instruction.operands[0]).size}#"
            if (instruction.name, instruction.origin) in shifts:
                label += "shift"  # It is never guarded itself, but shows where the library runs its twins.
            else:
                labels.add(label)
            instruction = replace(instruction, origin=Origin(node=label))
        return emitter.add(instruction)

    return rewrite(computation, rule), frozenset(labels)


def _softmax_shifts(computation: Computation) -> list[Instruction]:
    """The maxima `m` that serve only `exp(x - m)`, as in a softmax. A NaN in `x` gets through by itself."""
    instructions = computation.instructions
    users: list[list[int]] = [[] for _ in instructions]
    for position, each in enumerate(instructions):
        for operand in each.operands:
            users[operand].append(position)
    shifts: list[Instruction] = []
    for position, reduction in enumerate(instructions):
        if reduction.opcode != "reduce" or binary_opcode(reduction.called[0]) != "maximum":
            continue
        carriers, ends, pending = set[int](), set[int](), [position]
        while pending:
            if (at := pending.pop()) not in carriers:
                carriers.add(at)
                pending += (user for user in users[at] if instructions[user].opcode in _CARRYING)
                ends.update(user for user in users[at] if instructions[user].opcode not in _CARRYING)
        differences = [
            end
            for end in ends
            if instructions[end].opcode == "subtract"
            and instructions[end].operands[0] == reduction.operands[0]
            and any(instructions[user].opcode == "exponential" for user in users[end])
        ]
        # A log-sum-exp adds the shift back.
        others = (instructions[end] for end in ends.difference(differences))
        if (
            differences
            and computation.root not in carriers
            and all(_adds_to_log(each, instructions) for each in others)
        ):
            shifts += (instructions[at] for at in carriers if at == position or instructions[at].opcode == "maximum")
    return shifts


def _adds_to_log(instruction: Instruction, instructions: tuple[Instruction, ...]) -> bool:
    return instruction.opcode == "add" and any(instructions[each].opcode == "log" for each in instruction.operands)


def guard_extrema(computation: Computation, labels: Collection[str]) -> Computation:
    def rule(emitter: Emitter, instruction: Instruction) -> int:
        result = emitter.add(instruction)
        if instruction.origin.node not in labels:
            return result
        guard = replace(instruction, origin=Origin(node=GUARD_LABEL))
        return (_guard_reduction if instruction.called else _guard_elementwise)(emitter, guard, result)

    return rewrite(computation, rule)


def reconcile(plain: list[Array], guarded: list[Array]) -> list[Array]:
    """The results of a computation whose guards change its rounding: the plain ones, unless they lost a NaN.

    A zero takes its sign from the guarded result.
    """
    pairs = list(zip(plain, guarded, strict=True))
    for x, y in pairs:
        is_flag = x.dtype == bool and x.size == 1  # It may say whether there was a NaN.
        if (is_flag and x != y) or (kind(x.dtype) in "fc" and (np.isnan(x) != np.isnan(y)).any()):
            return guarded
    return [np.where((flush(x) == 0) & (y == 0), y, x) if kind(x.dtype) == "f" else x for x, y in pairs]


def _guard_elementwise(emitter: Emitter, extremum: Instruction, result: int) -> int:
    if not emitter.type_of(result).shape and all(
        emitter.instructions[each].opcode == "parameter" for each in extremum.operands
    ):
        return result  # A reducer.
    write = Formulas(emitter, extremum)
    return write.apply("subtract", result, write.zero_or_nan(*extremum.operands))


def _guard_reduction(emitter: Emitter, reduction: Instruction, result: int) -> int:
    """Counts the elements of the sign that wins a tie. A NaN among the elements makes the count NaN."""
    write, type_ = Formulas(emitter, reduction), emitter.type_of(result)
    working, is_maximum = working_dtype(type_.dtype), binary_opcode(reduction.called[0]) == "maximum"

    def vote(x: int) -> int:
        x = write.convert(x, working)
        sign = write.apply("sign", write.apply("add", write.apply("divide", write.full(x, 1), x), x))
        return write.apply("add" if is_maximum else "subtract", write.full(x, 1), sign)

    votes = tuple(map(vote, reduction.operands))
    counting = replace(reduction, name=f"{reduction.name}.votes", type=ArrayType(working, type_.shape))
    count = emitter.add(replace(counting, operands=votes, called=(_addition(working),)))
    # It is +0 if any element had that sign, and else -0, which changes nothing that it is added to.
    term = write.apply("multiply", write.apply("subtract", count, write.full(count, 1)), write.full(count, 0))
    term = write.convert(term, type_.dtype)
    if is_maximum:
        return write.apply("add", result, term)
    # The library negates by subtracting from zero, which never gives -0.
    return write.apply("multiply", write.apply("subtract", term, result), write.full(result, -1))


def _addition(dtype: DType) -> Computation:
    scalar = ArrayType(dtype, ())
    sides = [Instruction(f"side{number}", "parameter", scalar, attrs={"parameter_number": number}) for number in (0, 1)]
    return Computation("votes", (*sides, Instruction("sum", "add", scalar, (0, 1), origin=Origin(node=GUARD_LABEL))), 2)
