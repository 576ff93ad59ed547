"""Checks an instruction from a file against XLA's shape rules, so that executors can trust what they are given."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tpusim.channels.faults import InputError
from tpusim.devices.hlo.elements import DTYPES, bit_width, kind
from tpusim.devices.hlo.ir import Computation, Instruction
from tpusim.devices.hlo.opcodes import BINARY, OPCODES, UNARY
from tpusim.devices.hlo.types import TOKEN, ArrayType, TupleType, Type, array_types
from tpusim.devices.hlo.verify_arrays import ARRAY_RULES, bundle, require, require_signature, scalar

_PRED = DTYPES["PRED"]


def verify_instruction(instruction: Instruction, operands: Sequence[Type]) -> None:
    signature = OPCODES[instruction.opcode]
    for what, wanted, found in (
        ("operands", signature.operands, len(operands)),
        ("computations", signature.called, len(instruction.called)),
    ):
        if wanted not in (None, found):
            raise InputError(f"it takes {wanted} {what}, but has {found}")
    try:
        # A rule gives the type that the instruction must have. It fails in any way on what makes no sense.
        expected = _RULES[instruction.opcode](instruction, *operands)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        listed = ", ".join(map(str, operands))
        raise InputError(f"its operands ({listed}), attributes and type {instruction.type} do not fit") from None
    if expected != instruction.type:
        raise InputError(f"its type is {instruction.type}, but its operands and attributes give {expected}")


def _uniform(op: Any, x: ArrayType, *others: ArrayType) -> Type:
    kinds = UNARY.get(op.opcode) or BINARY[op.opcode]
    require(kind(x.dtype) in kinds and all(other == x for other in others))
    return x


def _retyped(x: ArrayType, kinds: str, dtype: Any, *others: ArrayType) -> Type:
    require(kind(x.dtype) in kinds and all(other == x for other in others))
    return ArrayType(dtype, x.shape)


def _real_part(_: Any, x: ArrayType) -> Type:
    return _retyped(x, "iufc", np.finfo(x.dtype).dtype if kind(x.dtype) == "c" else x.dtype)


def _compare(op: Any, x: ArrayType, y: ArrayType) -> Type:
    require(op.attrs["comparison_direction"] in ("EQ", "NE", "LT", "LE", "GT", "GE"))
    return _retyped(x, "biufc", _PRED, y)


def _select(_: Any, predicate: ArrayType, x: ArrayType, y: ArrayType) -> Type:
    require(x == y and predicate.dtype == _PRED and predicate.shape in ((), x.shape))
    return x


def _clamp(_: Any, low: ArrayType, x: ArrayType, high: ArrayType) -> Type:
    require({low, high} <= {x, scalar(x)})
    return x


def _bitcast_convert(op: Any, x: ArrayType) -> Type:
    source, target = bit_width(x.dtype), bit_width(op.type.dtype)
    if source < target:
        require(x.shape[-1] * source == target)
        return ArrayType(op.type.dtype, x.shape[:-1])
    return ArrayType(op.type.dtype, x.shape if source == target else (*x.shape, source // target))


def _reduce_precision(op: Any, x: ArrayType) -> Type:
    require(op.attrs["exponent_bits"] >= 1 and op.attrs["mantissa_bits"] >= 0)
    return _retyped(x, "f", x.dtype)


def _stochastic_convert(op: Any, x: ArrayType, random: ArrayType) -> Type:
    require(random.shape == x.shape and kind(random.dtype) == "u" and kind(op.type.dtype) in "iu")
    return _retyped(x, "f", op.type.dtype)


def _element(op: Any, operand: TupleType) -> Type:
    require(op.attrs["tuple_index"] >= 0)
    element: Type = operand.elements[op.attrs["tuple_index"]]
    return element


def _call(op: Any, *operands: Type) -> Type:
    called: Computation = op.called[0]
    require(called.parameter_types == operands)
    return called.result_type


def _while(op: Any, state: Type) -> Type:
    require_signature(op.called[0], [state], state)
    require_signature(op.called[1], [state], ArrayType(_PRED, ()))
    return state


def _conditional(op: Any, selector: ArrayType, *operands: Type) -> Any:
    is_predicate = selector == ArrayType(_PRED, ())
    require(len(operands) == 2 if is_predicate else bool(operands) and selector == ArrayType(DTYPES["S32"], ()))
    for called, operand in zip(op.called, operands, strict=True):
        require_signature(called, [operand], op.type)
    return op.type


def _map(op: Any, *operands: ArrayType) -> Type:
    (shape,) = {each.shape for each in operands}
    require_signature(op.called[0], list(map(scalar, operands)), scalar(op.type))
    return ArrayType(op.type.dtype, shape)


def _collective(op: Any, *operands: Type) -> Any:
    """Sizes along the collective's axis depend on the group, which only the runtime knows in full."""
    axes = op.attrs.get("dimensions", ())
    require(len(axes) == 1 or (not axes and op.opcode not in ("all-gather", "reduce-scatter")))
    sources = list(array_types(TupleType(operands)))
    require(bool(sources))
    for source, result in zip(sources, array_types(op.type), strict=True):
        require(source.dtype == result.dtype and all(0 <= axis < source.rank for axis in axes))
        require(all(a == b or axis in axes for axis, (a, b) in enumerate(zip(source.shape, result.shape, strict=True))))
    for reducer in op.called:
        require_signature(reducer, [scalar(sources[0])] * 2, scalar(sources[0]))
    for ends in zip(*op.attrs.get("source_target_pairs", ()), strict=True):
        require(len(set(ends)) == len(ends) and min(ends) >= 0)
    return op.type


def _after_tokens(result: Type, *tokens: Type) -> Type:
    require(all(token == TOKEN for token in tokens))
    return result


def _in_flight(data: Type) -> Type:
    return TupleType((data, ArrayType(DTYPES["U32"], ()), TOKEN))


def _random(op: Any, low: ArrayType, high: ArrayType) -> Any:
    require(low == high == scalar(op.type) and op.attrs["distribution"] != "RNG_INVALID")
    return op.type


def _random_bits(op: Any, state: ArrayType) -> Type:
    _, bits = op.type.elements
    require(state.dtype == np.uint64 and state.shape in ((2,), (3,)) and kind(bits.dtype) in "iuf")
    return TupleType((state, bits))


def _batch_norm(op: Any, x: ArrayType, *others: ArrayType) -> Type:
    require(op.attrs["feature_index"] >= 0 and kind(x.dtype) == "f")
    features = (x.shape[op.attrs["feature_index"]],)
    shapes = [features] * len(others) if op.opcode != "batch-norm-grad" else [features, features, features, x.shape]
    require([each.shape for each in others] == shapes)
    if op.opcode == "batch-norm-inference":
        return x
    return TupleType((x, *(ArrayType(each.dtype, features) for each in op.type.elements[1:3])))


def _fft(op: Any, x: ArrayType) -> Type:
    lengths, form = op.attrs["fft_length"], op.attrs["fft_type"]
    outer = x.shape[: x.rank - len(lengths)]
    full, half = (*outer, *lengths), (*outer, *lengths[:-1], lengths[-1] and lengths[-1] // 2 + 1)
    require(x.shape == (half if form == "IRFFT" else full) and kind(x.dtype) == ("f" if form == "RFFT" else "c"))
    if form == "RFFT":
        return ArrayType(np.result_type(x.dtype, np.complex64), half)
    return ArrayType(np.finfo(x.dtype).dtype if form == "IRFFT" else x.dtype, full)


def _square(_: Any, x: ArrayType) -> Type:
    require(x.shape[-1] == x.shape[-2])
    return _retyped(x, "fc", x.dtype)


def _triangular_solve(op: Any, a: ArrayType, b: ArrayType) -> Type:
    size = b.shape[-2 if op.attrs["triangular_solve_options"]["left_side"] else -1]
    require(_square(op, a) == ArrayType(b.dtype, (*b.shape[:-2], size, size)))
    return b


def _custom_call(op: Any, *operands: ArrayType) -> Any:
    target, results = op.attrs["custom_call_target"], list(array_types(op.type))
    if target == "AllocateBuffer":
        require(not operands)
        return results[0]
    x, *others = operands
    if target == "TopK":
        k = results[0].shape[-1]
        require(k <= x.shape[-1] and not others)
        return bundle([ArrayType(dtype, (*x.shape[:-1], k)) for dtype in (x.dtype, DTYPES["S32"])])
    if target == "PartialReduce":
        arrays = (x, *others)[: len(results)]
        require(len(others) + 1 == 2 * len(results) and all(each.shape == x.shape for each in arrays))
        require_signature(op.called[0], [scalar(each) for each in arrays for _ in range(2)], ArrayType(_PRED, ()))
        changed = [b for a, b in zip(x.shape, results[0].shape, strict=True) if a != b]
        require(len(changed) <= 1 and math.prod(results[0].shape) <= x.size)
        return TupleType(tuple(ArrayType(each.dtype, results[0].shape) for each in arrays))
    *batch, rows, columns = x.shape
    require(kind(x.dtype) in "fc")
    if target == "ProductOfElementaryHouseholderReflectors":
        (scales,) = others
        require(scales == ArrayType(x.dtype, (*batch, scales.shape[-1])) and scales.shape[-1] <= columns <= rows)
        return x
    require(not others and (target != "Eigh" or rows == columns))
    diagonal = (*batch, min(rows, columns))
    if target == "LuDecomposition":
        return TupleType((x, ArrayType(DTYPES["S32"], diagonal), ArrayType(DTYPES["S32"], (*batch, rows))))
    return TupleType(
        (x, _real_part(op, ArrayType(x.dtype, diagonal)) if target == "Eigh" else ArrayType(x.dtype, diagonal))
    )


_RULES: Mapping[str, Callable[..., Any]] = {
    **ARRAY_RULES,
    **dict.fromkeys((*UNARY, *BINARY), _uniform),
    **dict.fromkeys(("abs", "imag", "real"), _real_part),
    **dict.fromkeys(("all-gather", "all-reduce", "all-to-all", "reduce-scatter"), _collective),
    **dict.fromkeys(("collective-broadcast", "collective-permute"), _collective),
    **dict.fromkeys(("batch-norm-grad", "batch-norm-inference", "batch-norm-training"), _batch_norm),
    **dict.fromkeys(("constant", "parameter"), lambda op: op.type),
    **dict.fromkeys(("copy", "opt-barrier"), lambda _, x: x),
    **dict.fromkeys(("partition-id", "replica-id"), lambda _: ArrayType(DTYPES["U32"], ())),
    "add-dependency": lambda _, x, token: x,
    "after-all": lambda _, *operands: TOKEN,
    "bitcast-convert": _bitcast_convert,
    "call": _call,
    "cholesky": _square,
    "clamp": _clamp,
    "compare": _compare,
    "complex": lambda _, x, y: _retyped(x, "f", np.result_type(x.dtype, np.complex64), y),
    "conditional": _conditional,
    "convert": lambda op, x: ArrayType(op.type.dtype, x.shape),
    "custom-call": _custom_call,
    "fft": _fft,
    "get-tuple-element": _element,
    "infeed": lambda op, token: _after_tokens(TupleType((op.type.elements[0], TOKEN)), token),
    "is-finite": lambda _, x: _retyped(x, "f", _PRED),
    "map": _map,
    "outfeed": lambda _, data, token: _after_tokens(TOKEN, token),
    "recv": lambda op, token: _after_tokens(_in_flight(op.type.elements[0]), token),
    "recv-done": lambda _, started: TupleType((started.elements[0], started.elements[2])),
    "reduce-precision": _reduce_precision,
    "rng": _random,
    "rng-bit-generator": _random_bits,
    "rng-get-and-update-state": lambda _: ArrayType(DTYPES["U64"], (2,)),
    "select": _select,
    "send": lambda _, data, token: _after_tokens(_in_flight(data), token),
    "send-done": lambda _, started: _after_tokens(TOKEN, started.elements[2]),
    "stochastic-convert": _stochastic_convert,
    "triangular-solve": _triangular_solve,
    "tuple": lambda _, *operands: TupleType(operands),
    "while": _while,
}
