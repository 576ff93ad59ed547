"""TensorFlow's shape functions."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tpusim.devices.hlo.types import Array
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Graph, Node, Shape
from tpusim.tf.private.excerpts import Excerpt, import_excerpt


def infer_shapes(node: Node, graph: Graph, inputs: Sequence[tuple[DType, Shape, Array | None]]) -> list[Shape] | None:
    """None if the op does not suit its inputs, which its kernel or its lowering will report."""
    if node.op == "LookupTableFindV2" and inputs[2][1] == Shape(()):  # TensorFlow would ask the table's handle.
        return [inputs[1][1]]
    excerpt = Excerpt(graph)
    refs = [
        excerpt.constant(dtype, value)
        if value is not None
        else excerpt.placeholder(dtype, Shape() if dtype is DType.RESOURCE else shape)
        for dtype, shape, value in inputs
    ]
    excerpt.add(node, refs)
    try:
        with tf.Graph().as_default():
            return [shape_of(output.shape) for output in import_excerpt(excerpt.serialize(), {}).outputs]
    except ValueError:
        return None


def shape_of(shape: Any) -> Shape:
    """From a TensorShape."""
    return Shape(None if shape.rank is None else tuple(-1 if size is None else size for size in shape.as_list()))
