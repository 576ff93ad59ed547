"""Fitting the user's arrays to what a program declares."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tpusim.devices.faults import InputError
from tpusim.devices.hlo.casting import DoesNotFit, cast_faithfully, huge_integer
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
    if not dtype.hasobject and (huge := huge_integer(array)) is not None:
        raise InputError(f"The input '{name}' holds {huge}, which does not fit in 64 bits.")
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
    try:
        return cast_faithfully(array, dtype)
    except DoesNotFit as error:
        raise InputError(f"{str(refusal).rstrip('.')}, and {error}.") from None
