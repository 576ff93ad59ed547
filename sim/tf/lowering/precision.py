"""Which ops use the matrix unit, and what turning TensorFloat-32 off does to them."""

from dataclasses import replace

from tpusim.devices.hlo.ir import Instruction
from tpusim.devices.hlo.rewrite import Emitter, rewrite
from tpusim.tf.lowering.function import Lowered

_PRODUCTS = frozenset({"convolution", "dot"})
_HIGHEST = {"operand_precision": ("HIGHEST", "HIGHEST"), "algorithm": "ALG_UNSET"}
_PRODUCT_OPS = (
    *("BatchMatMul", "Einsum", "MatMul", "SparseMatMul", "XlaDot", "XlaEinsum"),
    *("Conv2D", "Conv3D", "DepthwiseConv2dNative", "XlaConv"),
)


def is_product(op: str) -> bool:
    """Whether a core rounds the op's operands, so that it gives other values there than on the host."""
    return op == "Conv" or op.startswith(_PRODUCT_OPS)


def at_full_precision(lowered: Lowered) -> Lowered:
    """As in TensorFlow's compiler, it overrides a precision that an op such as XlaDot states for itself."""

    def raised(emitter: Emitter, each: Instruction) -> int:
        is_raised = each.opcode in _PRODUCTS
        return emitter.add(replace(each, attrs={**each.attrs, "precision_config": _HIGHEST}) if is_raised else each)

    return replace(lowered, module=replace(lowered.module, entry=rewrite(lowered.module.entry, raised)))
