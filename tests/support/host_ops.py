"""Runs one op on our host kernels, with attributes spelled as `tf.raw_ops` spells them."""

import numpy as np

from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Ref
from tpusim.tf.graph.ops import make_node
from tpusim.tf.kernels import find_kernel


def text(*nested):
    return np.array(nested[0] if len(nested) == 1 else nested, object)


def host_node(op, inputs, **attrs):
    types = tuple(DType.of(array.dtype) for array in inputs)
    derived = {
        "Assert": {"T": types[1:]},
        "Bincount": {"T": types[-1]},
        "Print": {"T": types[0], "U": types[1:]},
        "SegmentSum": {"T": types[0], "Tindices": types[-1]},
        "StringFormat": {"T": types},
        "StringJoin": {"N": len(types)},
        "Substr": {"T": types[-1]},
    }.get(op, {"T": types[0]})
    spelled = {name: value.encode() if isinstance(value, str) else value for name, value in attrs.items()}
    refs = [Ref(f"input{index}") for index in range(len(inputs))]
    return make_node("the_node", op, refs, derived | spelled, source="model.py:7")


def run_host_op(op, *inputs, **attrs):
    node = host_node(op, inputs, **attrs)
    return find_kernel(op, node.dtypes)(node, inputs)
