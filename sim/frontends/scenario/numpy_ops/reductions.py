"""Functions that combine the elements along axes."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tpusim.frontends.scenario.numpy_ops.elementwise import at_least
from tpusim.frontends.scenario.tensor import Tensor, apply, as_tensor, cast, integers, to_dtype
from tpusim.frontends.scenario.values import INTEGER, REAL, category
from tpusim.tf.graph.dtypes import DType


def axes_of(tensor: Tensor, axis: Any) -> tuple[int, ...]:
    return normalize_axis_tuple(range(tensor.ndim) if axis is None else axis, tensor.ndim)


def _reduce(op: str, tensor: Tensor, axis: Any, keepdims: bool, **attrs: Any) -> Tensor:
    return apply(op, tensor, integers(axes_of(tensor, axis)), keep_dims=bool(keepdims), **attrs)


def _accumulator(a: Any, dtype: Any) -> Tensor:
    """As in NumPy, small integers are widened before they are added up."""
    tensor = as_tensor(a)
    if dtype is None and category(tensor.dtype) < REAL and tensor.dtype.itemsize < 4:
        dtype = np.uint32 if tensor.dtype.kind == "u" else np.int32
    return tensor if dtype is None else cast(tensor, to_dtype(dtype))


def _total(op: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(op, _accumulator(a, dtype), axis, keepdims)


def _running(op: str, a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    tensor = _accumulator(a.ravel() if axis is None else a, dtype)
    return apply(op, tensor, integers(normalize_axis_index(axis or 0, tensor.ndim)))


def _truth(op: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(op, a.astype(bool), axis, keepdims, T=None)


def _comparable(a: Any, axis: Any) -> Tensor:
    tensor = as_tensor(a)
    if any(tensor.shape[each] == 0 for each in axes_of(tensor, axis)):
        raise ValueError(f"there are no elements to choose from in shape {tensor.shape}")
    return at_least(INTEGER, tensor)


def _extreme(op: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return cast(_reduce(op, _comparable(a, axis), axis, keepdims), a.dtype)


def _position(op: str, a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    tensor = _comparable(a.ravel() if axis is None else a, axis)
    found = apply(op, tensor, integers(normalize_axis_index(axis or 0, tensor.ndim)), output_type=DType.INT32)
    reduced = axes_of(a, axis)
    return found.reshape([1 if each in reduced else size for each, size in enumerate(a.shape)]) if keepdims else found


def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("Mean", at_least(REAL, as_tensor(a)) if dtype is None else a.astype(dtype), axis, keepdims)


def _variance(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    tensor = as_tensor(a)
    count = math.prod(tensor.shape[each] for each in axes_of(tensor, axis))
    squares = abs(tensor - _mean(tensor, axis, keepdims=True)) ** 2
    return squares.sum(axis, keepdims=keepdims) / max(count - ddof, 0)


def _deviation(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return np.sqrt(_variance(a, axis, ddof=ddof, keepdims=keepdims))


def _norm(x: Any, ord: None = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None:
        raise ValueError("only the default norm can be traced. Write others with np.abs, np.sum and np.max")
    return np.sqrt((abs(at_least(REAL, as_tensor(x))) ** 2).sum(axis, keepdims=keepdims))


IMPLEMENTATIONS: Mapping[Any, Callable[..., Any]] = MappingProxyType(
    {
        **dict.fromkeys((np.max, np.amax), partial(_extreme, "Max")),
        **dict.fromkeys((np.min, np.amin), partial(_extreme, "Min")),
        np.all: partial(_truth, "All"),
        np.any: partial(_truth, "Any"),
        np.argmax: partial(_position, "ArgMax"),
        np.argmin: partial(_position, "ArgMin"),
        np.cumprod: partial(_running, "Cumprod"),
        np.cumsum: partial(_running, "Cumsum"),
        np.linalg.norm: _norm,
        np.mean: _mean,
        np.prod: partial(_total, "Prod"),
        np.std: _deviation,
        np.sum: partial(_total, "Sum"),
        np.var: _variance,
    }
)
