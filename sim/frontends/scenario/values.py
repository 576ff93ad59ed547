"""How Python and NumPy values become a step's values: 32 bits by default, and Python's numbers weakly typed."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from tpusim.channels.faults import InputError
from tpusim.devices.hlo.casting import DoesNotFit, cast_faithfully, huge_integer
from tpusim.devices.hlo.types import Array, ArrayType

BOOL, INTEGER, REAL, COMPLEX = range(4)
_DEFAULTS = (np.dtype(bool), np.dtype(np.int32), np.dtype(np.float32), np.dtype(np.complex64))
_PYTHON_NUMBERS = (bool, int, float, complex)
_WIDE = (np.dtype(np.int64), np.dtype(np.uint64), np.dtype(np.float64), np.dtype(np.complex128))


@dataclass(frozen=True)
class TensorSpec:
    """Describes a tensor by shape and dtype, wherever an example of one would do."""

    shape: tuple[int, ...]
    dtype: DTypeLike = np.float32


def category(dtype: np.dtype[Any]) -> int:
    """BOOL, INTEGER, REAL or COMPLEX. In a mixture, the later one wins."""
    if dtype == ml_dtypes.bfloat16:
        return REAL
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise InputError(f"a step computes on booleans and numbers, not on {dtype}")
    return {"b": BOOL, "i": INTEGER, "u": INTEGER, "f": REAL, "c": COMPLEX}[dtype.kind]


def narrow(dtype: np.dtype[Any]) -> np.dtype[Any]:
    dtype = dtype.newbyteorder("=") if not dtype.isnative else dtype
    return np.dtype(f"{dtype.kind}{dtype.itemsize // 2}") if dtype in _WIDE else dtype


def is_weak(value: object) -> bool:
    return type(value) in _PYTHON_NUMBERS


def promote(dtypes: Sequence[np.dtype[Any]], weak: Sequence[object] = ()) -> np.dtype[Any]:
    """The type of a mixture. It is never 64 bits wide unless an operand is."""
    top = max([*map(category, dtypes), *(_PYTHON_NUMBERS.index(type(number)) for number in weak)])
    leading = list(dict.fromkeys(dtype for dtype in dtypes if category(dtype) == top))
    if len(leading) <= 1:
        return leading[0] if leading else _DEFAULTS[top]
    promoted = np.result_type(*(np.float32 if dtype == ml_dtypes.bfloat16 else dtype for dtype in leading))
    return promoted if any(dtype in _WIDE for dtype in leading) else narrow(promoted)


def to_array(value: Any, dtype: np.dtype[Any] | None = None) -> Array:
    """A read-only copy, as `dtype` or else narrowed. It refuses to drop a fraction or to overflow."""
    given = np.asarray(value)
    if (huge := huge_integer(given)) is not None:
        raise InputError(f"{huge} does not fit in 64 bits")
    if given.dtype.kind in "OSU":
        raise InputError(f"a step computes on booleans and numbers, not on {type(value).__name__} values")
    dtype = narrow(given.dtype) if dtype is None else dtype
    if category(given.dtype) > category(dtype):
        raise InputError(f"{narrow(given.dtype)} values cannot be used as {dtype} without a cast")
    try:
        array = cast_faithfully(given, dtype)
    except DoesNotFit as error:
        raise InputError(str(error)) from None
    array.flags.writeable = False
    return array


def to_constant(value: Any, dtype: np.dtype[Any] | None = None) -> Array:
    """As `to_array`, but any float32 number may meet a 16-bit float, as -1e9 does in a mask. NumPy makes that -inf."""
    if dtype is not None and category(dtype) == REAL and dtype.itemsize == 2:
        to_array(value, np.dtype(np.float32))
        with np.errstate(over="ignore"):
            value = np.asarray(value).astype(dtype)
    return to_array(value, dtype)


def described_type(like: Any) -> ArrayType:
    """The type that an example or a TensorSpec describes. A NumPy example is narrowed, as its values would be."""
    if isinstance(like, np.ndarray | np.generic) or not hasattr(like, "shape"):
        return ArrayType.of(to_array(like))
    shape = tuple(map(operator.index, np.ravel(like.shape)))
    if any(size < 0 for size in shape):
        raise InputError(f"a core needs every size in advance, so {shape} is not a shape")
    category(np.dtype(like.dtype))
    return ArrayType(np.dtype(like.dtype), shape)
