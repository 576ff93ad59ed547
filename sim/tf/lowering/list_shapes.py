"""Shape inference for tensor lists, which on the host may grow and hold elements of several shapes."""

from collections.abc import Sequence
from dataclasses import replace

from tpusim.tf.graph.ir import Node, Shape
from tpusim.tf.lowering.known import Items, Known, common_shape, refined

_SCALAR = Shape(())


def infer_list_op(node: Node, inputs: Sequence[Known]) -> list[Known] | None:
    first, last = inputs[0], inputs[-1]
    items = first.items or Items()
    match node.op:
        case "TensorListReserve":
            return [_list(Items(_count(last), first.as_shape(), None))]
        case "EmptyTensorList":
            return [_list(Items(0, first.as_shape(), None))]
        case "TensorListFromTensor":
            return [_list(Items(_rows(first.shape), last.as_shape(), _row(first.shape)))]
        case "TensorListScatter" | "TensorListScatterV2":
            return [_list(Items(-1, inputs[2].as_shape(), _row(first.shape)))]
        case "TensorListSetItem":
            return [_with(items, last.shape, -1 if node.attrs["resize_if_index_out_of_bounds"] else items.length)]
        case "TensorListScatterIntoExistingList":
            # The indices of a TensorArray that cannot grow are within its size.
            return [_with(items, _row(inputs[1].shape), items.length or -1)]
        case "TensorListPushBack":
            return [_with(items, last.shape, items.length + (items.length >= 0))]
        case "TensorListResize":
            return [_list(replace(items, length=_count(last)))]
        case "TensorListPopBack":
            return [_list(replace(items, length=max(items.length - 1, -1))), Known(_element(items, last))]
        case "TensorListGetItem":
            return [Known(_element(items, last))]
        case "TensorListStack":
            stated = node.attrs["num_elements"]
            return [_stacked(stated if stated >= 0 else items.length, _element(items, last))]
        case "TensorListGather":
            return [_stacked(_rows(inputs[1].shape), _element(items, last))]
        case "TensorListConcatV2":
            element = _element(items, inputs[1])
            rows = -1 if min(items.length, _rows(element)) < 0 else items.length * _rows(element)
            return [_stacked(rows, _row(element)), Known(Shape((items.length,)))]
        case "TensorListLength":
            return [Known(_SCALAR)]
    return None


def _list(items: Items) -> Known:
    return Known(_SCALAR, items=items)


def _with(items: Items, element: Shape, length: int) -> Known:
    return _list(Items(length, items.declared, common_shape(items.written or element, element)))


def _count(size: Known) -> int:
    return -1 if size.value is None or size.value.size != 1 else max(int(size.value.item()), -1)


def _rows(shape: Shape) -> int:
    return shape.dims[0] if shape.dims else -1


def _row(shape: Shape) -> Shape:
    return Shape(shape.dims[1:] if shape.dims else None)


def _element(items: Items, stated: Known) -> Shape:
    return refined(refined(items.written or Shape(), items.declared), stated.as_shape())


def _stacked(rows: int, element: Shape) -> Known:
    return Known(Shape(None if element.dims is None else (rows, *element.dims)))
