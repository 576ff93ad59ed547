"""Keeps the NaNs and the signs of zeros that XLA:CPU loses from a maximum or minimum.

XLA hands a large reduction to the YNNPACK library, with the elementwise instructions around it. The library's maximum
is the x86 instruction, which drops a NaN and takes the two zeros for equal. Keeping a maximum out of the library would
change how its neighbours round. So it stays, and gets a guard that the library also runs: a term that is zero or NaN.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tpusim.devices.common.walks import reachable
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
        if operation := _extremum_of(instruction):
            label = f"#{instruction.opcode}:{operation}:{emitter.type_of(instruction.operands[0]).size}#"
            if (instruction.name, instruction.origin) in shifts:
                label += "shift"  # It is never guarded itself, but shows where the library runs its twins.
            else:
                labels.add(label)
            instruction = replace(instruction, origin=Origin(node=label))
        return emitter.add(instruction)

    return rewrite(computation, rule), frozenset(labels)


def _extremum_of(instruction: Instruction) -> str:
    """`maximum` or `minimum` if the instruction takes one of floats; else empty."""
    opcode, type_ = instruction.opcode, instruction.type
    operation = binary_opcode(instruction.called[0]) if opcode in REDUCTIONS else opcode
    return operation if operation in EXTREMA and isinstance(type_, ArrayType) and kind(type_.dtype) == "f" else ""


def keep_negated_zeros(computation: Computation) -> Computation:
    """The library negates by subtracting from zero, which never gives -0. Beside extrema a product stands in."""
    names = set[tuple[object, ...]]()
    for called in computation.reachable():
        by_extrema, by_others = set[int](), {called.root}
        for each in called.instructions:
            (by_extrema if _extremum_of(each) else by_others).update(each.operands)
        for position, each in enumerate(called.instructions):
            is_ahead = position in by_extrema and position not in by_others
            if each.opcode == "negate" and (is_ahead or _extremum_of(called.instructions[each.operands[0]])):
                names.add((each.name, each.origin, each.type))

    def rule(emitter: Emitter, instruction: Instruction) -> int:
        if instruction.opcode != "negate" or (instruction.name, instruction.origin, instruction.type) not in names:
            return emitter.add(instruction)
        write, (x,) = Formulas(emitter, instruction), instruction.operands
        return write.apply("multiply", x, write.full(x, -1))

    return rewrite(computation, rule) if names else computation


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
        carriers = set(reachable([position], lambda at: (x for x in users[at] if instructions[x].opcode in _CARRYING)))
        ends = {user for at in carriers for user in users[at]} - carriers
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
    write, dtype, is_maximum = Formulas(emitter, extremum), emitter.type_of(result).dtype, extremum.opcode == "maximum"
    count = write.apply("add", *(_vote(write, x, dtype, is_maximum) for x in extremum.operands))
    return _settle(write, result, count, dtype, is_maximum)


def _guard_reduction(emitter: Emitter, reduction: Instruction, result: int) -> int:
    write, type_ = Formulas(emitter, reduction), emitter.type_of(result)
    working, is_maximum = working_dtype(type_.dtype), binary_opcode(reduction.called[0]) == "maximum"
    counting = replace(reduction, name=f"{reduction.name}.votes", type=ArrayType(working, type_.shape))
    counting = replace(counting, called=(_addition(working),))
    votes = tuple(_vote(write, each, type_.dtype, is_maximum) for each in reduction.operands)
    return _settle(write, result, emitter.add(replace(counting, operands=votes)), type_.dtype, is_maximum)


def _vote(write: Formulas, x: int, dtype: DType, is_maximum: bool) -> int:
    """2 for an element of the sign that wins a tie of zeros, 0 for one of the other sign, and NaN for a NaN."""
    x = write.convert(x, working_dtype(dtype))
    sign = write.apply("sign", write.apply("add", write.apply("divide", write.full(x, 1), x), x))
    return write.apply("add" if is_maximum else "subtract", write.full(x, 1), sign)


def _settle(write: Formulas, result: int, count: int, dtype: DType, is_maximum: bool) -> int:
    """The extremum, with the NaN or the sign of zero that the sum of its operands' votes calls for."""
    # It is +0 if there was any vote, and else -0, which changes nothing that it is added to.
    term = write.apply("multiply", write.apply("subtract", count, write.full(count, 1)), write.full(count, 0))
    term = write.convert(term, dtype)
    if is_maximum:
        return write.apply("add", result, term)
    # The library negates by subtracting from zero, which never gives -0.
    return write.apply("multiply", write.apply("subtract", term, result), write.full(result, -1))


def _addition(dtype: DType) -> Computation:
    scalar = ArrayType(dtype, ())
    sides = [Instruction(f"side{number}", "parameter", scalar, attrs={"parameter_number": number}) for number in (0, 1)]
    return Computation("votes", (*sides, Instruction("sum", "add", scalar, (0, 1), origin=Origin(node=GUARD_LABEL))), 2)
