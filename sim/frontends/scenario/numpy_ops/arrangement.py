"""Functions that make tensors or move their elements. NumPy works out the shapes, on arrays that hold nothing."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tpusim.devices.hlo.types import Array
from tpusim.frontends.scenario.numpy_ops.reductions import axes_of
from tpusim.frontends.scenario.tensor import Operand, Tensor, apply, as_tensor, cast, integers, promoted, to_dtype
from tpusim.frontends.scenario.values import is_weak
from tpusim.tf.graph.dtypes import DType


def hollow(shape: Sequence[int]) -> Array:
    """An array of that shape whose elements take no memory."""
    return np.empty(shape, np.dtype([]))


def _inspect(function: Callable[..., Any], a: Operand, /, *args: Any, **kwargs: Any) -> Any:
    return function(hollow(a.shape), *args, **kwargs)


def _reshape(function: Callable[..., Array], a: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    if any(isinstance(argument, str) and argument != "C" for argument in (*args, *kwargs.values())):
        raise ValueError("only order='C' can be traced. Transpose first")
    tensor = as_tensor(a)
    shape = _inspect(function, tensor, *args, **kwargs).shape
    return tensor if shape == tensor.shape else apply("Reshape", tensor, integers(shape))


def _permute(function: Callable[..., Array], a: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    tensor = as_tensor(a)
    unmoved = tuple(range(tensor.ndim))
    order = function(hollow(unmoved), *args, **kwargs).shape
    return tensor if order == unmoved else apply("Transpose", tensor, integers(order))


def _broadcast_to(array: Any, shape: Any) -> Tensor:
    tensor = as_tensor(array)
    shape = np.broadcast_to(hollow(tensor.shape), shape).shape
    return tensor if shape == tensor.shape else apply("BroadcastTo", tensor, integers(shape))


def _concatenate(arrays: Any, axis: int | None = 0) -> Tensor:
    tensors = [tensor.ravel() if axis is None else tensor for tensor in promoted(*arrays)]
    np.concatenate([hollow(tensor.shape) for tensor in tensors], axis)
    if len(tensors) == 1:
        return tensors[0]
    return apply("ConcatV2", *tensors, integers(normalize_axis_index(axis or 0, tensors[0].ndim)), N=len(tensors))


def _stack(arrays: Any, axis: int = 0) -> Tensor:
    tensors = promoted(*arrays)
    rank = np.stack([hollow(tensor.shape) for tensor in tensors], axis).ndim
    return apply("Pack", *tensors, axis=normalize_axis_index(axis, rank), N=len(tensors))


def _along(tensor: Tensor, axis: int, part: slice) -> Tensor:
    return tensor[(slice(None),) * normalize_axis_index(axis, tensor.ndim) + (part,)]


def _split(function: Callable[..., list[Array]], ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    tensor = as_tensor(ary)
    parts = function(np.arange(tensor.shape[normalize_axis_index(axis, tensor.ndim)]), indices_or_sections)
    return [_along(tensor, axis, slice(part[0], part[-1] + 1) if part.size else slice(0)) for part in parts]


def _flip(m: Any, axis: Any = None) -> Tensor:
    tensor = as_tensor(m)
    axes = axes_of(tensor, axis)
    return tensor[tuple(slice(None, None, -1 if each in axes else 1) for each in range(tensor.ndim))]


def _roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    tensor = as_tensor(a)
    if axis is None:
        return _roll(tensor.ravel(), shift, 0).reshape(tensor.shape)
    for steps, each in np.broadcast(shift, axis):
        cut = -int(steps) % max(tensor.shape[each], 1)
        tensor = _concatenate([_along(tensor, each, slice(cut, None)), _along(tensor, each, slice(cut))], each)
    return tensor


def _tile(A: Any, reps: Any) -> Tensor:
    counts = np.atleast_1d(reps).tolist()
    if min(counts, default=0) < 0:
        raise ValueError(f"{reps} has a negative count")
    tensor = as_tensor(A)[(None,) * (len(counts) - A.ndim)]
    return apply("Tile", tensor, integers([*itertools.repeat(1, tensor.ndim - len(counts)), *counts]))


def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    tensor = as_tensor(array)
    widths = np.broadcast_to(pad_width, (tensor.ndim, 2))
    if mode != "constant" or np.ndim(constant_values) or (widths < 0).any():
        raise ValueError("only padding with one constant, by widths that are not negative, can be traced")
    return apply("PadV2", tensor, integers(widths), _asarray(constant_values, tensor.dtype))


def _asarray(a: Any, dtype: Any = None) -> Tensor:
    if dtype is None:
        return as_tensor(a)
    return cast(as_tensor(a, to_dtype(dtype) if is_weak(a) else None), to_dtype(dtype))


def _full_like(a: Operand, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    value = _asarray(fill_value, a.dtype if dtype is None else dtype)
    shape = hollow(a.shape if shape is None else shape).shape
    return _broadcast_to(value, shape) if value.ndim else apply("Fill", integers(shape), value, T=DType.of(value.dtype))


IMPLEMENTATIONS: Mapping[Any, Callable[..., Any]] = MappingProxyType(
    {
        **{function: partial(_inspect, function) for function in (np.ndim, np.shape, np.size)},
        **{function: partial(_reshape, function) for function in (np.expand_dims, np.ravel, np.reshape, np.squeeze)},
        **{function: partial(_permute, function) for function in (np.moveaxis, np.swapaxes, np.transpose)},
        **{function: partial(_split, function) for function in (np.array_split, np.split)},
        **dict.fromkeys((np.array, np.asarray, np.astype), _asarray),
        np.broadcast_to: _broadcast_to,
        np.concatenate: _concatenate,
        np.flip: _flip,
        np.full_like: _full_like,
        np.ones_like: lambda a, dtype=None, *, shape=None: _full_like(a, True, dtype, shape=shape),
        np.pad: _pad,
        np.roll: _roll,
        np.stack: _stack,
        np.tile: _tile,
        np.zeros_like: lambda a, dtype=None, *, shape=None: _full_like(a, False, dtype, shape=shape),
    }
)
