"""Keeping convolutions off XLA:CPU's slow paths. Each path sums in an order of its own."""

import math
from dataclasses import replace
from typing import Any

from tpusim.devices.executors.numpy.products import channels_last_orders
from tpusim.devices.hlo.ir import Computation, Instruction
from tpusim.devices.hlo.rewrite import Emitter, rewrite
from tpusim.devices.hlo.types import ArrayType


def has_filter_gradient(computation: Computation) -> bool:
    """Whether a window is larger than its result. XLA's library takes up to nine times as long for that as Eigen."""
    for called in computation.reachable():
        for each in called.instructions:
            if each.opcode == "convolution" and isinstance(each.type, ArrayType):
                axes = each.attrs["convolution_dimension_numbers"]["output_spatial_dimensions"]
                window = math.prod(dimension["size"] for dimension in each.attrs["window"]["dimensions"])
                if window > math.prod(each.type.shape[axis] for axis in axes):
                    return True
    return False


def order_axes(computation: Computation) -> Computation:
    """XLA has fast kernels for one order of axes, and transposes to it only outside loops and branches."""

    def rule(emitter: Emitter, instruction: Instruction) -> int:
        return _add_ordered(emitter, instruction) if instruction.opcode == "convolution" else emitter.add(instruction)

    return rewrite(computation, rule) if {"conditional", "while"} & computation.opcodes else computation


def _add_ordered(emitter: Emitter, convolution: Instruction) -> int:
    images, kernel, result = channels_last_orders(convolution.attrs["convolution_dimension_numbers"])

    def reordered(type_: Any, order: tuple[int, ...]) -> ArrayType:
        return ArrayType(type_.dtype, tuple(type_.shape[axis] for axis in order))

    def transposed(x: int, order: tuple[int, ...]) -> int:
        return emitter.derive(convolution, "transpose", reordered(emitter.type_of(x), order), x, dimensions=order)

    operands = tuple(map(transposed, convolution.operands, (images, kernel)))
    attrs = {**convolution.attrs, "convolution_dimension_numbers": _channels_last(len(result))}
    ordered = emitter.add(
        replace(convolution, type=reordered(convolution.type, result), operands=operands, attrs=attrs)
    )
    return transposed(ordered, tuple(map(result.index, range(len(result)))))


def _channels_last(rank: int) -> dict[str, Any]:
    return {
        **{f"{side}_batch_dimension": 0 for side in ("input", "output")},
        **{f"{side}_spatial_dimensions": tuple(range(1, rank - 1)) for side in ("input", "output")},
        **{f"{side}_feature_dimension": rank - 1 for side in ("input", "output")},
        "kernel_spatial_dimensions": tuple(range(rank - 2)),
        "kernel_input_feature_dimension": rank - 2,
        "kernel_output_feature_dimension": rank - 1,
    }
