"""Fitting the user's arrays to what a program declares."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tpusim.devices.faults import InputError
from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.graph.ir import Shape


def conform(name: str, value: ArrayLike, dtype: np.dtype[Any], shape: Shape) -> Array:
    """A private copy in the declared type. Floats may be rounded; any other change of value is refused."""
    array = np.asarray(value)
    if not shape.admits(array.shape):
        raise InputError(f"The input '{name}' has the shape {Shape(array.shape)}, but the program takes {shape}.")
    if array.dtype == dtype and not dtype.hasobject:
        return array.copy()
    refusal = InputError(
        f"The input '{name}' is {ArrayType.of(array)}, but the program takes {ArrayType(dtype, array.shape)}."
    )
    if array.dtype.kind in "mM" or array.dtype.names:
        raise refusal
    if dtype.hasobject != (array.dtype.kind in "OSU") or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise refusal
    if dtype.hasobject:
        texts = [each.encode() if isinstance(each, str) else each for each in array.ravel().tolist()]
        if not all(isinstance(each, bytes) for each in texts):
            raise refusal
        return np.array(texts, object).reshape(array.shape)
    if array.dtype.type is np.void:  # How numpy.savez stores bfloat16 and its like.
        if array.itemsize != dtype.itemsize or dtype.type.__module__ == "numpy":
            raise refusal
        array = array.view(dtype)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if "float" not in dtype.name and dtype.kind != "c" and not np.array_equal(converted, array):
        raise refusal
    return converted
