"""What one operation asks of a core's matrix and vector units."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tpusim.devices.cost.layout import LANES, SUBLANES, round_up
from tpusim.devices.cost.node import MATMULS, REARRANGING, Node
from tpusim.devices.hardware.chips import Chip

# Vector instructions for one element. An opcode that is not listed takes one.
_VECTOR_COST: Mapping[str, float] = {
    **dict.fromkeys((*REARRANGING, "bitcast-convert", "broadcast", "dynamic-slice", "dynamic-update-slice"), 0),
    **dict.fromkeys(("concatenate", "iota", "pad", "relayout", "reverse", "slice"), 0),
    "convert": 0.5,
    **dict.fromkeys(("divide", "exponential", "log", "rsqrt", "sqrt", "tanh"), 3),
    **dict.fromkeys(("erf", "exponential-minus-one", "log-plus-one", "logistic"), 8),
    **dict.fromkeys(("batch-norm-grad", "batch-norm-inference", "batch-norm-training"), 8),
    **dict.fromkeys(("atan2", "cbrt", "cosine", "power", "remainder", "sine", "tan"), 24),
    **dict.fromkeys(("rng", "rng-bit-generator"), 24),
}
# The hardware has only 32-bit words, and builds these types from several operations on them.
_EMULATION: Mapping[str, int] = {"complex64": 4, "int64": 4, "uint64": 4, "float64": 16, "complex128": 64}
_PASSES: Mapping[str, int] = {"HIGH": 3, "HIGHEST": 6, "X3": 3, "X6": 6, "X9": 9, "ALG_DOT_F32_F32_F32": 6}
# Rows that a gather or scatter moves are addressed one at a time. Both figures are assumed.
_CYCLES_PER_ROW: Mapping[str, int] = {"gather": 16, "scatter": 64}
_FACTORISATIONS = frozenset({"cholesky", "custom-call", "triangular-solve"})
_CYCLES_PER_PIVOT = 500


class Work(NamedTuple):
    flops: int
    matrix_seconds: float = 0.0
    vector_operations: float = 0.0
    serial_cycles: float = 0.0  # Nothing else overlaps these.


def work_of(node: Node, chip: Chip) -> Work:
    opcode = node.opcode
    if opcode in MATMULS:
        return _matmul(node, chip)
    if opcode in _CYCLES_PER_ROW:
        return _indexed(node, chip)
    if opcode in _FACTORISATIONS:
        return _factorisation(node, chip)
    result = node.parts[-1] if opcode == "rng-bit-generator" else node.parts[0] if node.parts else node
    cost = _VECTOR_COST.get(opcode, 1)
    if not cost or result.type is None:
        return Work(0)
    operations = _operations(node, result)
    if result.type.dtype.itemsize >= 8:
        cost *= _EMULATION.get(result.type.dtype.name, 1)
    return Work(operations, 0.0, operations * cost)


def is_matrix_vector(node: Node) -> bool:
    """The compiler makes a multiply and a sum of such a product, since it would leave the matrix unit idle."""
    return node.opcode == "dot" and 1 in _dot_sizes(node)[1:]


def _operations(node: Node, result: Node) -> int:
    attrs = node.instruction.attrs
    match node.opcode:
        case "reduce":
            return sum(each.size for each in node.inputs[: len(node.inputs) // 2])
        case "reduce-window" | "select-and-scatter":
            windows = (node.inputs[1] if node.opcode == "select-and-scatter" else result).size
            # A long window, as in a cumulative sum, is done as a tree.
            sides = (axis["size"] for axis in attrs["window"]["dimensions"])
            return windows * math.prod(min(side, 2 * side.bit_length()) for side in sides)
        case "sort" | "topk":
            keys = node.inputs[0]
            length = keys.array.shape[attrs["dimensions"][0] if node.opcode == "sort" else -1]
            stages = (length - 1).bit_length()  # Of a bitonic network, which compares, then selects twice an operand.
            return keys.size * stages * (stages + 1) // 2 * (1 + 2 * len(node.inputs))
        case "fft":
            return 5 * result.size * math.prod(attrs["fft_length"]).bit_length()
    return result.size


def _dot_sizes(node: Node) -> tuple[int, int, int, int]:
    """The number of products, and the rows, depth and columns of each."""
    numbers = node.instruction.attrs["dot_dimension_numbers"]
    left, right = node.inputs[:2]
    batch = math.prod(left.array.shape[axis] for axis in numbers["lhs_batch_dimensions"])
    depth = math.prod(left.array.shape[axis] for axis in numbers["lhs_contracting_dimensions"])
    return batch, left.size // max(batch * depth, 1), depth, right.size // max(batch * depth, 1)


def _convolution_sizes(node: Node) -> tuple[int, int, int, int]:
    attrs, kernel = node.instruction.attrs, node.inputs[1]
    groups = max(attrs.get("feature_group_count", 1), attrs.get("batch_group_count", 1), 1)
    features = max(kernel.array.shape[attrs["convolution_dimension_numbers"]["kernel_output_feature_dimension"]], 1)
    # The holes of a dilated input, as in the gradient of a strided convolution, are skipped.
    dilation = math.prod(max(axis["base_dilation"], 1) for axis in attrs["window"]["dimensions"])
    return groups, node.size // features, -(-kernel.size // (features * dilation)), features // groups


def _matmul(node: Node, chip: Chip) -> Work:
    count, rows, depth, columns = _dot_sizes(node) if node.opcode == "dot" else _convolution_sizes(node)
    flops = 2 * count * rows * depth * columns
    if 1 in (rows, depth, columns):
        return Work(flops, 0.0, flops)
    # Either operand can be the one that is held in the unit, in whole tiles, while the other streams past it.
    side = chip.matrix_size
    area = min(round_up(rows, SUBLANES) * round_up(columns, side), round_up(columns, SUBLANES) * round_up(rows, side))
    padded_flops = 2 * count * area * round_up(depth, side)
    return Work(flops, padded_flops * _passes(node, chip) / (chip.matrix_flops * chip.matrix_efficiency))


def _passes(node: Node, chip: Chip) -> float:
    """The time of a product, as a multiple of the same in bfloat16."""
    dtype = max((each.array.dtype for each in node.inputs[:2]), key=lambda dtype: dtype.itemsize)
    if dtype.itemsize == 1:
        return 1 / (chip.float8_speedup if dtype.name.startswith("float") else chip.int8_speedup)
    emulation = _EMULATION.get(dtype.name, 1)
    if dtype.kind in "iu":
        return _PASSES["HIGHEST"] * emulation
    if dtype.itemsize == 2:
        return 1
    config: Mapping[str, Any] = node.instruction.attrs.get("precision_config", {})
    algorithm = config.get("algorithm", "")
    settings = (*config.get("operand_precision", ()), algorithm, algorithm[-2:])
    return max(_PASSES.get(setting, 1) for setting in settings) * emulation


def _indexed(node: Node, chip: Chip) -> Work:
    is_gather = node.opcode == "gather"
    indices = node.inputs[len(node.inputs) // 2].array
    vector_axis = node.instruction.attrs[f"{node.opcode}_dimension_numbers"]["index_vector_dim"]
    rows = math.prod(side for axis, side in enumerate(indices.shape) if axis != vector_axis)
    flops = 0 if is_gather else node.inputs[-1].size
    return Work(flops, 0.0, flops, rows * _CYCLES_PER_ROW[node.opcode] / chip.cores_per_device)


def _factorisation(node: Node, chip: Chip) -> Work:
    """Blocked, at the highest precision, with the columns of each block taken in turn."""
    if not node.inputs or node.inputs[0].array.rank < 2:
        return Work(0)
    *batch, rows, columns = node.inputs[0].array.shape
    pivots = min(rows, columns)
    flops = max(each.size for each in node.inputs) * pivots
    seconds = flops * _PASSES["HIGHEST"] / (chip.matrix_flops * chip.matrix_efficiency)
    return Work(flops, seconds, 0.0, pivots * _CYCLES_PER_PIVOT * -(-math.prod(batch) // LANES))
