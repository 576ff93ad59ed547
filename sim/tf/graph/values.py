"""Attribute values and tensors, to and from their protos."""

import math
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpusim.channels.faults import InputError
from tpusim.devices.common.protos import load_messages
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import FunctionRef, Shape

# A protobuf holds no more than this, so only a tensor that is filled out from a few values can be larger.
MAX_EXPANDED_BYTES = 1 << 31

_FIELDS = {
    DType.FLOAT: "float_val",
    DType.DOUBLE: "double_val",
    DType.STRING: "string_val",
    DType.COMPLEX64: "scomplex_val",
    DType.COMPLEX128: "dcomplex_val",
    DType.INT64: "int64_val",
    DType.BOOL: "bool_val",
    DType.HALF: "half_val",
    DType.BFLOAT16: "half_val",
    DType.UINT32: "uint32_val",
    DType.UINT64: "uint64_val",
    DType.RESOURCE: "resource_handle_val",
    DType.VARIANT: "variant_val",
}
_LIST_FIELDS = ("s", "i", "f", "b", "type", "shape", "tensor", "func")


def messages() -> SimpleNamespace:
    return load_messages(Path(__file__).with_name("graph.binpb"))


def _field(dtype: DType) -> str:
    return "float8_val" if dtype.name.startswith(("FLOAT8", "FLOAT4")) else _FIELDS.get(dtype, "int_val")


def decode_dtype(number: int) -> DType:
    try:
        return DType(number - 100 if number > 100 else number)  # A reference type is its base type plus 100.
    except ValueError:
        raise InputError(f"element type {number} is unknown") from None


def decode_shape(proto: Any) -> Shape:
    return Shape(None if proto.unknown_rank else tuple(max(dim.size, -1) for dim in proto.dim))


def decode_tensor(proto: Any) -> NDArray[Any]:
    """A read-only array. One repeated value takes no memory, whatever the shape."""
    dtype, shape = decode_dtype(proto.dtype), decode_shape(proto.tensor_shape)
    if shape.dims is None or not shape.is_known or dtype is DType.INVALID:
        raise InputError(f"a tensor cannot have the type {dtype}{shape}")
    size = math.prod(shape.dims)
    values = _packed_values(proto.tensor_content, dtype, size) if proto.tensor_content else _listed_values(proto, dtype)
    if len(values) > max(size, 1):
        raise InputError(f"a tensor of shape {shape} holds {len(values)} values")
    if len(values) == 0:
        values = np.full(1, b"", object) if dtype.numpy.hasobject else np.zeros(1, dtype.numpy)
    if 1 < len(values) < size:  # The last value fills the rest.
        if size * values.itemsize > MAX_EXPANDED_BYTES:
            raise InputError(f"a tensor of shape {shape} is above the limit of {MAX_EXPANDED_BYTES >> 30} GiB")
        values = np.concatenate([values, np.broadcast_to(values[-1:], size - len(values))])
    try:
        array = values.reshape(shape.dims) if len(values) == size else np.broadcast_to(values.reshape(()), shape.dims)
    except ValueError:
        raise InputError(f"a tensor of shape {shape} is too large for any array") from None
    array.flags.writeable = False
    return array


def _packed_values(content: bytes, dtype: DType, size: int) -> NDArray[Any]:
    if dtype is DType.STRING:
        return np.array(_packed_strings(content, size), object)
    if dtype.numpy.hasobject or len(content) != size * dtype.numpy.itemsize:
        raise InputError(f"a tensor of {size} {dtype} values holds {len(content)} bytes")
    return np.frombuffer(content, dtype.numpy)


def _packed_strings(content: bytes, size: int) -> list[bytes]:
    """Every length as a varint, then every string."""
    lengths: list[int] = []
    length = shift = position = 0
    while len(lengths) < size and position < len(content):
        byte = content[position]
        position += 1
        length, shift = length | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            lengths.append(length)
            length = shift = 0
    if len(lengths) < size or position + sum(lengths) != len(content):
        raise InputError(f"the bytes of a tensor do not make {size} strings")
    return [content[position : (position := position + length)] for length in lengths]


def _listed_values(proto: Any, dtype: DType) -> NDArray[Any]:
    field = _field(dtype)
    listed = getattr(proto, field)
    if dtype in (DType.RESOURCE, DType.VARIANT):
        return np.array([each.SerializeToString() for each in listed], object)
    if field == "float8_val":
        return np.frombuffer(listed, dtype.numpy)
    if field == "half_val":
        return np.array(listed, np.int64).astype(np.uint16).view(dtype.numpy)
    if field == "int_val":
        return np.array(listed, np.int64).astype(dtype.numpy)
    if dtype.numpy.kind == "c":
        if len(listed) % 2:
            raise InputError("a complex tensor holds an odd number of parts")
        return np.array(listed, np.finfo(dtype.numpy).dtype).view(dtype.numpy)
    return np.array(list(listed), dtype.numpy)


def decode_attrs(protos: Mapping[str, Any], bindings: Mapping[str, Any]) -> dict[str, Any]:
    """In the order of their names. `bindings` has the values of a polymorphic function's `$T` placeholders."""
    attrs = {}
    for name in sorted(protos):
        try:
            attrs[name] = decode_attr(protos[name], bindings)
        except InputError as error:
            raise InputError(f"in attribute '{name}', {error}") from None
    return attrs


def decode_attr(proto: Any, bindings: Mapping[str, Any]) -> Any:
    field = proto.WhichOneof("value") or "list"
    if field == "list":
        return tuple(_decode(name, each, bindings) for name in _LIST_FIELDS for each in getattr(proto.list, name))
    return _decode(field, getattr(proto, field), bindings)


def _decode(field: str, value: Any, bindings: Mapping[str, Any]) -> Any:
    match field:
        case "type":
            return decode_dtype(value)
        case "shape":
            return decode_shape(value)
        case "tensor":
            return decode_tensor(value)
        case "func":
            return FunctionRef(value.name, decode_attrs(value.attr, bindings))
        case "placeholder":
            if value not in bindings:
                raise InputError(f"${value} has no value")
            return bindings[value]
    return value


def encode_shape(shape: Shape, proto: Any) -> None:
    proto.SetInParent()
    proto.unknown_rank = shape.dims is None
    for size in shape.dims or ():
        proto.dim.add(size=size)


def encode_tensor(array: NDArray[Any], proto: Any, dtype: DType | None = None) -> None:
    """`dtype` tells apart the types that share a NumPy type, such as qint8 and int8."""
    dtype = dtype or DType.of(array.dtype)
    proto.dtype = dtype.value
    encode_shape(Shape(array.shape), proto.tensor_shape)
    is_splat = array.size > 0 and all(
        step == 0 or size == 1 for step, size in zip(array.strides, array.shape, strict=True)
    )
    values = np.ascontiguousarray(array[(slice(1),) * array.ndim + (None,)] if is_splat else array).reshape(-1)
    field = _field(dtype)
    if dtype in (DType.RESOURCE, DType.VARIANT):
        for each in values:
            getattr(proto, field).add().MergeFromString(each)
    elif dtype is not DType.STRING and not is_splat:
        proto.tensor_content = values.tobytes()
    elif field == "float8_val":
        proto.float8_val = values.tobytes()
    elif field == "half_val":
        proto.half_val.extend(values.view(np.uint16).tolist())
    else:
        getattr(proto, field).extend((values.view(values.real.dtype) if values.dtype.kind == "c" else values).tolist())


def encode_attrs(attrs: Mapping[str, Any], protos: Any) -> None:
    for name, value in attrs.items():
        encode_attr(value, protos[name])


def encode_attr(value: Any, proto: Any) -> None:
    is_list = isinstance(value, tuple)
    if is_list:
        proto.list.SetInParent()
    for each in value if is_list else (value,):
        if isinstance(each, Shape):
            encode_shape(each, proto.list.shape.add() if is_list else proto.shape)
        elif isinstance(each, np.ndarray):
            encode_tensor(each, proto.list.tensor.add() if is_list else proto.tensor)
        elif isinstance(each, FunctionRef):
            function = proto.list.func.add() if is_list else proto.func
            function.SetInParent()
            function.name = each.name
            encode_attrs(each.attrs, function.attr)
        elif is_list:
            field, scalar = _scalar(each)
            getattr(proto.list, field).append(scalar)
        else:
            setattr(proto, *_scalar(each))


def _scalar(value: Any) -> tuple[str, Any]:
    if isinstance(value, DType):
        return "type", value.value
    if isinstance(value, bytes):
        return "s", value
    if isinstance(value, bool | np.bool_):
        return "b", bool(value)
    return ("i", int(value)) if isinstance(value, int | np.integer) else ("f", float(value))
